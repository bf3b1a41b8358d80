"""Checks of the paths that only a GPU takes. Each trains a small run, whose losses must follow those of eager fp32."""

import multiprocessing
import os
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import trainer
from trainer.ranks import disband
from trainer.run.self_test import check_ranks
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
COMPILED, GRAPHS = {"compile": True}, {"cuda_graphs": True}
# Each check's options, and the share by which its losses may differ.
CHECKS = {
    "compiled CUDA graphs, in a group": (COMPILED | GRAPHS | {"ranks": 1}, 0.005),
    "compiled, under DDP": (COMPILED | {"ranks": 1}, 0.005),
    "CUDA graphs, two ranks": (GRAPHS | {"ranks": 2}, 0.005),
    "CUDA graphs, two ranks, compressed": (GRAPHS | {"ranks": 2, "compress_gradients": True}, 0.03),
    "CUDA graphs, accumulation": (GRAPHS | {"accumulate": 2}, 0.005),
    "CUDA graphs, bf16": (GRAPHS | {"precision": "bf16"}, 0.03),
    "CUDA graphs, fp16": (GRAPHS | {"precision": "fp16"}, 0.05),
    "compiled": (COMPILED, 0.005),
    "accumulation": ({"accumulate": 2}, 0.005),
    "bf16": ({"precision": "bf16"}, 0.03),
    "fp16": ({"precision": "fp16"}, 0.05),
}
PARTS_OF_A_STEP = 3  # the batch, the loss and the update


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

        check_ranks(trainer)
        loss = trainer.learner.exchange.loss
        # DDP rebuilds its buckets only once gradients have passed through them.
        is_reduced = isinstance(loss, torch.nn.parallel.DistributedDataParallel) and loss._has_rebuilt_buckets
        self.seen = {
            "ddp_over": str(dist.get_backend(loss.process_group)) if is_reduced else None,
            "compiled_graphs": counters["stats"]["unique_graphs"] if trainer.compiler.is_on else 0,
            "graph_breaks": sum(counters["graph_break"].values()),
            "replays_a_step": self.calls["replay"] / self.every,
            "late_captures": self.calls["capture_begin"],
        }
        self.calls.clear()


def join_group(rank: int, ranks: int, out: str) -> str:
    """Accelerate wraps a model in DDP whenever LOCAL_RANK is set, even in a group of one. NCCL cannot share a GPU."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    backend = "nccl" if torch.cuda.device_count() >= ranks else "gloo"
    Path(out).mkdir(parents=True, exist_ok=True)
    dist.init_process_group(backend, store=dist.FileStore(f"{out}/store", ranks), rank=rank, world_size=ranks)
    return backend


def fit(data: str, out: Path, **options: object) -> list[float]:
    torch.backends.cudnn.allow_tf32 = False  # whose rounding would be most of what the tolerances allow
    trainer.fit(data, out=out, **TRAINING | options)
    return [row["loss"] for row in RunFolder(out).metrics() if "loss" in row]


def exact_resume(data: str, out: str) -> dict:
    """Resumed as it ran, and as CUDA graphs. Its losses are those that the other checks must follow."""
    losses, ends = fit(data, whole := Path(out) / "whole", deterministic=True), []
    for cuda_graphs in (False, True):
        resumed = Path(out) / f"resumed-{len(ends)}"
        shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns(f"step_{STEPS:08d}"))
        resumed_from = newest_good(RunFolder(resumed).checkpoints).step
        fit(data, resumed, deterministic=True, cuda_graphs=cuda_graphs)
        ends.append(newest_good(RunFolder(resumed).checkpoints).manifest["shards"])
    eager, replayed = (end == newest_good(RunFolder(whole).checkpoints).manifest["shards"] for end in ends)
    figures = {"resumed_from": resumed_from, "eager": eager, "replayed": replayed, "losses": losses}
    return {"passed": eager and replayed and resumed_from < STEPS} | figures


def witnessed(data: str, out: str, options: dict, rank: int = 0) -> dict:
    """Needs a process of its own, for torch's counters and the group."""
    ranks = options.get("ranks", 0)
    for other in range(1, 0 if rank else ranks):
        multiprocessing.get_context("spawn").Process(target=witnessed, args=(data, out, options, other)).start()
    witness, backend = Witness(), join_group(rank, ranks, out) if ranks else None
    options = {name: value for name, value in options.items() if name != "ranks"}
    with ExitStack() as stack:
        for method in ("replay", "capture_begin"):
            stack.enter_context(witness.counting(method))
        losses = fit(data, Path(out) / "run", callbacks=[witness], **options)
    disband()
    seen, expected = witness.seen, {}
    if options.get("compile"):
        expected["compiled_graphs"] = seen["compiled_graphs"] == PARTS_OF_A_STEP
        expected["graph_breaks"] = not seen["graph_breaks"]
    if options.get("cuda_graphs"):
        expected["replays_a_step"] = seen["replays_a_step"] == PARTS_OF_A_STEP
        expected["late_captures"] = not seen["late_captures"]
    elif backend:
        expected["ddp_over"] = seen["ddp_over"] == backend
    return {"passed": all(expected.values()), "losses": losses} | {name: seen[name] for name in expected}


def judged(figures: dict, reference: list[float], tolerance: float) -> dict:
    losses = figures.pop("losses")
    differences = [abs(ours / theirs - 1) for ours, theirs in zip(losses, reference, strict=True)]
    learned = losses[-1] < 0.95 * losses[0]
    passed = figures["passed"] and learned and all(each < tolerance for each in differences)
    return figures | {"passed": passed, "learned": learned, "loss_difference": max(differences), "allowed": tolerance}
