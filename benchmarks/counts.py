"""What a step of the default 64 px network asks of a GPU's host, counted without a GPU.

python -m benchmarks.counts [--gpu T4] [--build] [waits] [launches] [host]

--build also has Triton and ptxas compile every kernel. The figures are printed as JSON.
"""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from itertools import pairwise
from tempfile import TemporaryDirectory
from unittest import mock

import torch

from benchmarks import kernels
from benchmarks.fake_cuda import fake_cuda
from trainer import hardware
from trainer.cli import main as imago
from trainer.training.trainer import Trainer

# What an H100 gets for 500 to 3,000 images.
DEFAULT = "--model.widths 96,128,192,256 --model.depth 1 --model.patch 2 --model.attended 2 --batch 128 --accumulate 1"
QUIET = "--compile --wandb.mode disabled --sampling.steps 2 --preview.final 2 --eval.count 2"


class EnoughError(BaseException):
    """Ends a run that is only looked at, and without a save."""


@contextmanager
def before_each_step(look: Callable[[Trainer], None]):
    advance = Trainer.advance

    def watched(trainer: Trainer, draws) -> None:
        look(trainer)
        advance(trainer, draws)

    with mock.patch.object(Trainer, "advance", watched), suppress(EnoughError):
        yield


def train(*options: str) -> None:
    with TemporaryDirectory() as out:
        imago(["train", "--out", out, *QUIET.split(), *options])


def waits(gpu: str, *options: str) -> dict:
    """A whole short run on fake CUDA tensors. The counts are the worst of any step and its callbacks but the first."""
    totals, precisions = [], set()

    def look(trainer: Trainer) -> None:
        totals.append((counting.waits.total(), counting.eager.total()))
        precisions.add(trainer.plan.precision)

    # Short blocks, so that the upload of one is among the steps.
    with fake_cuda(gpu) as counting, before_each_step(look), mock.patch("trainer.data.stream.MOST_BLOCK_STEPS", 2):
        train("--steps", "4", *options)
    steps = [(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(totals[1:])]
    waits, operators = map(max, zip(*steps, strict=True))
    return {"waits": waits, "eager_operators": operators, "precision": precisions.pop()}


@contextmanager
def recorded(gpu: str):
    """Compiles as for that GPU, on the CPU, and computes nothing."""
    with fake_cuda(gpu):
        precision = hardware.resolved_precision("auto", kernels.CUDA)
        launch_flops = hardware.launch_flops(kernels.CUDA, precision)
    recorder = kernels.Recorder()
    with (
        mock.patch("torch.compile", recorder.compile),
        mock.patch("torch.autograd.backward", recorder.timed(torch.autograd.backward)),
        mock.patch.object(hardware, "launch_flops", return_value=launch_flops),
        mock.patch.object(hardware, "resolved_precision", return_value=precision),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield recorder


def launches(gpu: str, builds: bool = False) -> dict:
    def look(trainer: Trainer) -> None:
        if trainer.step:
            raise EnoughError

    started = time.monotonic()
    with recorded(gpu) as recorder, before_each_step(look):
        train(*DEFAULT.split(), "--size", "64", "--steps", "10000")
    with kernels.targeting(gpu):
        codes = [kernels.code_of(*graph) for graph in recorder.graphs]
        built = {"kernels_built": sum(map(kernels.build, codes))} if builds else {}
    by_graph = dict(zip(("batch", "forward", "backward", "update"), map(kernels.launches_in, codes), strict=True))
    return (
        by_graph | {"compiled_launches": sum(by_graph.values()), "seconds": round(time.monotonic() - started)} | built
    )


def host(gpu: str, first: int = 100, last: int = 1100) -> dict:
    """The processor time of all threads. The images are tiny, so that the eager operators cost about a launch each."""
    seconds = {}

    def look(trainer: Trainer) -> None:
        if trainer.step in (first, last):
            seconds[trainer.step] = time.process_time() - recorder.seconds, recorder.seconds_in_calls - recorder.seconds
        if trainer.step == last:
            raise EnoughError

    torch.set_num_threads(1)
    with (
        recorded(gpu) as recorder,
        before_each_step(look),
        mock.patch("trainer.planning.pacing.FIRST_CHECK_STEP", 10**6),
    ):
        train(*DEFAULT.split(), "--size", "4", "--steps", "1000000")
    whole, calls = (1000 * (end - start) / (last - first) for start, end in zip(*seconds.values(), strict=True))
    return {"host_ms": round(whole - calls, 3), "entering_graphs_ms": round(calls, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["waits", "launches", "host"])
    parser.add_argument("--gpu", choices=["H100", "T4"], default="H100")
    parser.add_argument("--build", action="store_true")
    arguments = parser.parse_args()
    measures = {
        "waits": lambda: waits(arguments.gpu, *DEFAULT.split(), "--size", "64"),
        "launches": lambda: launches(arguments.gpu, arguments.build),
        "host": lambda: host(arguments.gpu),
    }
    for part in arguments.parts:
        torch.compiler.reset()
        print(json.dumps(measures[part]()), flush=True)


if __name__ == "__main__":
    main()
