"""Sample quality and copying after few and after very many passes over a small data set, through the commands.

python -m benchmarks.memorising --data FOLDER --images 100 --out RESULTS [--passes 100 1000 10000] [--regularize off]
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import contenders
from trainer.storage.run_folder import RunFolder

REFERENCE_IMAGES, SAMPLES, COPY_SAMPLES = 400, 400, 2000


def split(data: Path, images: int, out: Path) -> tuple[Path, Path]:
    """Two folders without classes: the images to train on, and others to score against."""
    files = sorted(path for path in data.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    random.Random(0).shuffle(files)
    for name, part in (("few", files[:images]), ("others", files[images : images + REFERENCE_IMAGES])):
        (out / name).mkdir()
        for index, file in enumerate(part):
            shutil.copyfile(file, out / name / f"{index}{file.suffix}")
    return out / "few", out / "others"


def scores(run: Path, others: Path, *choice: str) -> dict:
    def evaluate(*options: object) -> dict:
        command = sys.executable, "-m", "trainer.cli", "evaluate", run, "--json", *choice, *options
        return json.loads(subprocess.check_output([*map(str, command)], cwd=contenders.ROOT))

    quality, copying = (
        evaluate("--data", others, "--count", SAMPLES),
        evaluate("--copies-only", "--count", COPY_SAMPLES),
    )
    return {name: quality[name] for name in ("step", "kid", "kid_std")} | {"copy_rate": copying["copy_rate"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=contenders.path, required=True)
    parser.add_argument("--images", type=int, required=True)
    parser.add_argument("--out", type=contenders.path, required=True)
    parser.add_argument("--passes", type=int, nargs="+", default=[100, 1000, 10_000])
    arguments, options = parser.parse_known_args()
    results = contenders.Results(arguments.out)
    few, others = split(arguments.data, arguments.images, arguments.out)
    for passes in arguments.passes:
        run = arguments.out / f"{passes}-passes"
        contenders.imago(run, "--data", few, "--size", 16, "--model.patch", 2, "--epochs", passes, *options)
        last, default = RunFolder(run).metrics()[-1], scores(run, others)
        results.record(f"{passes} passes", default | {"regularization": last["regularization"]})
        if default["step"] != last["step"]:
            results.record(f"{passes} passes, --newest", scores(run, others, "--newest"))


if __name__ == "__main__":
    main()
