"""Time and peak memory of preparing each kind of source, at a usual size and at multiples of it.

python benchmarks/data_scale.py
python benchmarks/data_scale.py --kinds folder --times 100
"""

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import psutil
import tifffile
from PIL import Image

USUAL, PER_FOLDER = 10_000, 10_000
PREPARE = """
import json, sys
from trainer.config.dataset import DatasetConfig
from trainer.data.prepare import prepare
options = json.loads(sys.argv[2])
images = prepare(sys.argv[1], (options.pop("side", 32),) * 2, DatasetConfig(**options))
images.summary()
assert images.objection() is None
print(len(images))
"""
random = np.random.default_rng(0)


def jpegs(count: int) -> Iterator[tuple[str, bytes]]:
    """32×32, in class folders. A number after the end marker makes each file unique at no cost."""
    pictures = []
    for pixels in random.integers(0, 256, (256, 8, 8, 3), np.uint8):
        Image.fromarray(pixels).resize((32, 32)).save(stream := io.BytesIO(), "JPEG")
        pictures.append(stream.getvalue())
    for index in range(count):
        yield f"{index // PER_FOLDER}/{index}.jpg", pictures[index % len(pictures)] + b"%d" % index


def folder(place: Path, times: int) -> dict:
    for index, (name, content) in enumerate(jpegs(times * USUAL)):
        if index % PER_FOLDER == 0:
            (place / name).parent.mkdir()
        (place / name).write_bytes(content)
    return {}


def zip_with_table(place: Path, times: int) -> dict:
    with zipfile.ZipFile(place / "set.zip", "w") as archive:
        for name, content in jpegs(times * USUAL):
            archive.writestr(name, content)
    (place / "labels.csv").write_text("id,breed\n" + "".join(f"{at},{at % 7}\n" for at in range(times * USUAL)))
    return {"label_column": "breed"}


def webdataset(place: Path, times: int) -> dict:
    for shard, files in groupby(jpegs(times * USUAL), lambda file: file[0].partition("/")[0]):
        with tarfile.open(place / f"shard-{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for name, content in files:
                for suffix, field in (("jpg", content), ("cls", b"%d" % (len(content) % 7))):
                    member = tarfile.TarInfo(f"{Path(name).stem}.{suffix}")
                    member.size = len(field)
                    archive.addfile(member, io.BytesIO(field))
    return {}


def array(place: Path, times: int) -> dict:
    """Five float channels of 32×32."""
    values = np.lib.format.open_memmap(place / "set.npy", "w+", np.float32, (times * USUAL // 2, 32, 32, 5))
    for part in np.split(values, 10 * times):
        part[:] = random.random(part.shape, np.float32)
    return {}


def scenes(place: Path, times: int) -> dict:
    """12-bit TIFFs of 2,000×2,000."""
    for index in range(10 * times):
        tifffile.imwrite(place / f"{index}.tif", random.integers(0, 4096, (2000, 2000), np.uint16))
    return {"fit": "patches", "side": 64}


def slide(place: Path, times: int) -> dict:
    """One TIFF of JPEG tiles, with 67 megapixels."""
    tiles, side = round(32 * times**0.5), 256
    tile = np.asarray(Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8)).resize((side, side)))
    layout = {"shape": (tiles * side, tiles * side, 3), "dtype": np.uint8, "tile": (side, side), "compression": "jpeg"}
    tifffile.imwrite(place / "slide.svs", (tile for _ in range(tiles**2)), **layout)
    return {"fit": "patches", "side": 256}


KINDS = {make.__name__: make for make in (folder, zip_with_table, webdataset, array, scenes, slide)}


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(place: str, options: dict, cache: str) -> str:
    """Of the process and its workers together. Memory is their resident size, sampled 20 times a second."""
    started, before, peak = time.perf_counter(), processor_seconds(), 0
    command = [sys.executable, "-c", PREPARE, place, json.dumps(options)]
    job = subprocess.Popen(command, env=os.environ | {"IMAGO_CACHE": cache}, stdout=subprocess.PIPE)
    parent, family, samples = psutil.Process(job.pid), [], 0
    while job.poll() is None:
        with suppress(psutil.NoSuchProcess):
            if (samples := samples + 1) % 10 == 1:  # finding children reads all of /proc
                family = [parent, *parent.children()]
            peak = max(peak, sum(process.memory_info().rss for process in family if process.is_running()))
        time.sleep(0.05)
    if job.returncode:
        sys.exit("preparation failed")
    seconds = f"{time.perf_counter() - started:.1f} s, {processor_seconds() - before:.1f} core-seconds"
    return f"{int(job.stdout.read()):,} rows, {seconds}, {peak / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10])
    arguments = parser.parse_args()
    for kind in arguments.kinds:
        for times in arguments.times:
            with tempfile.TemporaryDirectory() as place, tempfile.TemporaryDirectory() as cache:
                options = KINDS[kind](Path(place), times)
                for attempt in ("first", "cached"):
                    print(f"{kind} ×{times}, {attempt}: {measure(place, options, cache)}", flush=True)


if __name__ == "__main__":
    main()
