"""Every GPU check and timing in one command, within 8 minutes: correctness, images per second, and a short race.

python -m benchmarks.gpu --data FIT --out RESULTS [--rehearse]

It prints each figure and writes results.json as it goes. The race's samples are saved for benchmarks.score, which
needs a download and so may run on another machine. --rehearse runs it all at a tiny size, for a CPU.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from benchmarks import contenders
from trainer import hardware

# The time by which each part must end, so that a slow compilation cannot starve the parts after it.
ENDS = {"correctness": 90, "throughput": 365, "race": 475}
NO_EXTRAS = "--preview.final 0 --preview.every 0 --eval.count 0 --checkpoint.epochs 0"


class Bench:
    def __init__(self, data: Path, out: Path, rehearse: bool) -> None:
        self.data, self.out, self.rehearse = data, out, rehearse
        self.results, self.started = contenders.Results(out), time.monotonic()
        self.common = "--data", data, "--size", 16 if rehearse else 64
        self.fast = () if rehearse else ("--bf16", "--compile")

    def attempt(self, part: str, name: str, work: Callable[..., dict]) -> None:
        """A failure is a result too, and the rest still run."""
        try:
            if (left := ENDS[part] - (time.monotonic() - self.started)) < 5 and not self.rehearse:
                raise RuntimeError("out of time")
            self.results.record(name, work(limit=None if self.rehearse else left))
        except RuntimeError as error:
            self.results.record(name, {"error": str(error)})

    def correctness(self) -> None:
        out = self.out / "correctness"

        def checks(limit: float | None) -> dict:
            return {"seconds": contenders.run("benchmarks.correctness", self.data, out, limit=limit)}

        self.attempt("correctness", "checks", checks)
        with suppress(FileNotFoundError):
            for name, figures in json.loads((out / "results.json").read_text()).items():
                self.results.record(name, figures)

    def throughput(self) -> None:
        """The blog's network. lucidrains' is nearly the same, and is the only peer that has it."""
        seconds, steps = (1, 4) if self.rehearse else (4, 80)
        for batch in (16,) if self.rehearse else (32, 256):
            sized = *self.common, "--batch", batch
            timed, ours = (*sized, "--seconds", seconds, "--samples", 0), f"--steps {steps} --log.every {steps // 4}"
            jobs = {
                "imago": partial(
                    contenders.imago,
                    self.out / f"imago-{batch}",
                    "--recipe",
                    "blog",
                    *sized,
                    *ours.split(),
                    *NO_EXTRAS.split(),
                ),
                "lucidrains": partial(
                    contenders.peer, "lucidrains", self.out / f"lucidrains-{batch}", *timed, *self.fast
                ),
            }
            if batch <= 32:
                jobs = {"blog as written": partial(contenders.peer, "blog", self.out / "blog", *timed)} | jobs
            for name, job in jobs.items():
                self.attempt("throughput", f"{name}, batch {batch}", job)
            rates = {name: self.results[f"{name}, batch {batch}"].get("images_per_second") for name in jobs}
            if our_rate := rates.pop("imago"):
                self.results.record(
                    f"speed-up, batch {batch}", {name: our_rate / rate for name, rate in rates.items() if rate}
                )

    def race(self) -> None:
        seconds, samples = (2, 8) if self.rehearse else (20, 256)

        def ours(limit: float | None) -> dict:
            started = time.monotonic()
            figures = contenders.imago(self.out / "race-imago", *self.common, "--minutes", seconds / 60, limit=limit)
            contenders.imago_samples(self.out / "race-imago", samples, limit and limit - (time.monotonic() - started))
            return figures

        options = *self.common, "--batch", 32, "--seconds", seconds, "--samples", samples, *self.fast[:1]
        self.attempt("race", "race: imago", ours)
        theirs = partial(contenders.peer, "k-diffusion-tuned", self.out / "race-k-diffusion-tuned", *options)
        self.attempt("race", "race: k-diffusion-tuned", theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "out"):
        parser.add_argument(f"--{name}", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() or arguments.rehearse):
        parser.error("there is no GPU; --rehearse runs on a CPU")
    bench = Bench(arguments.data, arguments.out, arguments.rehearse)
    bench.results.record(
        "machine", {"device": hardware.describe(hardware.default_device(), 1), "torch": torch.__version__}
    )
    bench.correctness()
    bench.throughput()
    bench.race()
    sys.exit(any("error" in figures or figures.get("passed") is False for figures in bench.results.values()))


if __name__ == "__main__":
    main()
