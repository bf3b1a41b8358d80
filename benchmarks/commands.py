"""The wall time of each command and of the Python API, from an empty cache, on a small and a large input.

python -m benchmarks.commands --small FOLDER --large FOLDER --out RESULTS
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path

import trainer
from benchmarks import contenders

imago = partial(contenders.run, "trainer.cli")


def timings(data: Path, size: int, count: int, out: Path) -> dict[str, float]:
    run, sized = out / "run", ("--size", size)
    seconds = {
        "inspect": imago("inspect", data, *sized),
        "inspect, cached": imago("inspect", data, *sized),
        "train, launch to first step": contenders.seconds_to_first_step(run, "--data", data, *sized, "--steps", 10),
        "train --dry-run": imago("train", "--data", data, *sized, "--out", out / "dry", "--dry-run"),
        "sample": imago("sample", run, "--count", count, "--out", out / "samples"),
        "evaluate": imago("evaluate", run, "--count", count),
        "status": imago("status", "--out", run),
        "export": imago("export", run, "--out", out / "export"),
    }
    load, started = trainer.load, time.perf_counter()  # torch is imported before the clock starts
    model = load(out / "export")
    loaded = time.perf_counter()
    model.sample(count)
    sampled = time.perf_counter()
    seconds |= {"trainer.load": loaded - started, "model.sample": sampled - loaded}
    trainer.fit(data, size=size, steps=10, out=out / "fit", wandb={"mode": "disabled"})
    return seconds | {"trainer.fit, 10 steps": time.perf_counter() - sampled}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("small", "large", "out"):
        parser.add_argument(f"--{name}", type=contenders.path, required=True)
    arguments = parser.parse_args()
    results = contenders.Results(arguments.out)
    os.environ["IMAGO_CACHE"] = str(arguments.out / "cache")
    results.record("help", {"imago": imago("--help"), "imago train": imago("train", "--help")})
    results.record("small, 32 px, 16 samples", timings(arguments.small, 32, 16, arguments.out / "small"))
    results.record("large, 128 px, 64 samples", timings(arguments.large, 128, 64, arguments.out / "large"))


if __name__ == "__main__":
    main()
