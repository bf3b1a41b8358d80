"""Checks of the paths that only a GPU takes. Each trains a small run, whose losses must follow those of eager fp32."""

import os
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import trainer
from trainer.storage.checkpoint import newest_good
from trainer.storage.run_folder import RunFolder

STEPS = 100
TRAINING = {
    "size": 16,
    "batch": 16,
    "steps": STEPS,
    "compile": False,
    "precision": "fp32",
    # Over DDP's first bucket of 1 MB, so that the graph is cut there.
    "model": {"widths": [32, 96], "dropout": 0.1},
    "diffusion": {"augment": 0.1},
    "log": {"every": 10},
    "checkpoint": {"every": STEPS // 2},
    "preview": {"final": 4},
    "eval": {"count": 4},
    "wandb": {"mode": "disabled"},
}
COMPILED, GRAPHS = {"compile": True}, {"compile": True, "cuda_graphs": True}
# Each check's options, and the share by which its losses may differ.
CHECKS = {
    "DDP, CUDA graphs": (GRAPHS | {"ddp": True}, 0.005),
    "DDP, compiled": (COMPILED | {"ddp": True}, 0.005),
    "CUDA graphs": (GRAPHS, 0.005),
    "fp16, CUDA graphs": (GRAPHS | {"precision": "fp16"}, 0.05),
    "compiled": (COMPILED, 0.005),
    "accumulation": ({"accumulate": 2}, 0.005),
    "bf16": ({"precision": "bf16"}, 0.03),
    "fp16": ({"precision": "fp16"}, 0.05),
}
COMPILED_FUNCTIONS = 3  # the batch, the loss and the update
FEWEST_REPLAYS = COMPILED_FUNCTIONS + 1  # and the backward pass


def needs_gpu(options: dict) -> bool:
    return options.get("cuda_graphs", False) or options.get("precision") == "fp16"


class Witness(trainer.Callback):
    """Sees what a run really did, since Imago and torch both carry on in a slower way where a faster one fails."""

    every = STEPS // 2

    def __init__(self) -> None:
        self.calls, self.seen = Counter(), {}

    def counting(self, method: str) -> object:
        real = getattr(torch.cuda.CUDAGraph, method)

        def counted(*arguments: object, **keywords: object) -> object:
            self.calls[method] += 1
            return real(*arguments, **keywords)

        return mock.patch.object(torch.cuda.CUDAGraph, method, counted)

    def run(self, trainer: trainer.Trainer) -> None:
        """What it sees last is the run's second half, by when every graph should have been captured."""
        from torch._dynamo.utils import counters

        loss = trainer.learner.loss
        # DDP rebuilds its buckets only once gradients have passed through them.
        is_reduced = isinstance(loss, torch.nn.parallel.DistributedDataParallel) and loss._has_rebuilt_buckets
        self.seen = {
            "ddp_over": str(dist.get_backend(loss.process_group)) if is_reduced else None,
            "compiled_graphs": counters["stats"]["unique_graphs"] if trainer.compiler.is_on else 0,
            "graph_breaks": sum(counters["graph_break"].values()),
            "skipped_graphs": counters["inductor"]["cudagraph_skips"],
            "replays_a_step": self.calls["replay"] / self.every,
            "late_captures": self.calls["capture_begin"],
        }
        self.calls.clear()


def join_group_of_one() -> str:
    """Accelerate wraps a model in DDP whenever LOCAL_RANK is set, whatever the size of the group."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return backend


def fit(data: str, out: Path, **options: object) -> list[float]:
    torch.backends.cudnn.allow_tf32 = False  # whose rounding would be most of what the tolerances allow
    trainer.fit(data, out=out, **TRAINING | options)
    return [row["loss"] for row in RunFolder(out).metrics() if "loss" in row]


def exact_resume(data: str, out: str) -> dict:
    """Its losses are those that the other checks must follow."""
    whole, resumed = Path(out) / "whole", Path(out) / "resumed"
    losses = fit(data, whole, deterministic=True)
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns(f"step_{STEPS:08d}"))
    resumed_from = newest_good(RunFolder(resumed).checkpoints).step
    fit(data, resumed, deterministic=True)
    first, second = (newest_good(RunFolder(run).checkpoints).manifest["shards"] for run in (whole, resumed))
    return {"passed": first == second and resumed_from < STEPS, "resumed_from": resumed_from, "losses": losses}


def witnessed(data: str, out: str, options: dict) -> dict:
    """Needs a process of its own, for torch's counters and the group."""
    witness, backend = Witness(), join_group_of_one() if options.pop("ddp", False) else None
    with ExitStack() as stack:
        for method in ("replay", "capture_begin"):
            stack.enter_context(witness.counting(method))
        losses = fit(data, Path(out), callbacks=[witness], **options)
    seen, expected = witness.seen, {}
    if backend:
        expected["ddp_over"] = seen["ddp_over"] == backend
    if options.get("compile"):
        expected["compiled_graphs"] = seen["compiled_graphs"] == COMPILED_FUNCTIONS
        expected["graph_breaks"] = not seen["graph_breaks"]
    if options.get("cuda_graphs"):
        expected["skipped_graphs"] = not seen["skipped_graphs"]
        expected["replays_a_step"] = seen["replays_a_step"] >= FEWEST_REPLAYS
        expected["late_captures"] = not seen["late_captures"]
    return {"passed": all(expected.values()), "losses": losses} | {name: seen[name] for name in expected}


def judged(figures: dict, reference: list[float], tolerance: float) -> dict:
    losses = figures.pop("losses")
    differences = [abs(ours / theirs - 1) for ours, theirs in zip(losses, reference, strict=True)]
    learned = losses[-1] < 0.95 * losses[0]
    passed = figures["passed"] and learned and all(each < tolerance for each in differences)
    return figures | {"passed": passed, "learned": learned, "loss_difference": max(differences), "allowed": tolerance}
