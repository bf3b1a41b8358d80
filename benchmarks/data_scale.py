"""Time and peak memory of preparing many small images.

python benchmarks/data_scale.py 100000 1000000
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

PER_FOLDER = 10_000
PREPARE = """
import sys
from trainer.config.dataset import DatasetConfig
from trainer.data.prepare import prepare
images = prepare(sys.argv[1], (32, 32), DatasetConfig())
images.summary()
assert len(images) == int(sys.argv[2])
"""


def make_images(folder: Path, count: int) -> None:
    """32×32 JPEGs in class folders. A number after the end marker makes each file unique at no cost."""
    pictures = []
    for pixels in np.random.default_rng(0).integers(0, 256, (256, 8, 8, 3), np.uint8):
        Image.fromarray(pixels).resize((32, 32)).save(stream := io.BytesIO(), "JPEG")
        pictures.append(stream.getvalue())
    for index in range(count):
        if index % PER_FOLDER == 0:
            (subfolder := folder / str(index // PER_FOLDER)).mkdir()
        (subfolder / f"{index}.jpg").write_bytes(pictures[index % len(pictures)] + b"%d" % index)


def measure(folder: Path, count: int, cache: str) -> str:
    """Memory is the resident size of the process and its workers together, sampled 20 times a second."""
    started, peak = time.perf_counter(), 0
    job = subprocess.Popen([sys.executable, "-c", PREPARE, folder, str(count)], env=os.environ | {"IMAGO_CACHE": cache})
    parent, family, samples = psutil.Process(job.pid), [], 0
    while job.poll() is None:
        with suppress(psutil.NoSuchProcess):
            if (samples := samples + 1) % 20 == 1:  # finding children reads all of /proc
                family = [parent, *parent.children()]
            peak = max(peak, sum(process.memory_info().rss for process in family if process.is_running()))
        time.sleep(0.05)
    if job.returncode:
        sys.exit("preparation failed")
    return f"{time.perf_counter() - started:.1f} s, {peak / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("counts", type=int, nargs="+")
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
            make_images(Path(folder), count)
            for attempt in ("first", "cached"):
                print(f"{count:,} images, {attempt}: {measure(Path(folder), count, cache)}", flush=True)


if __name__ == "__main__":
    main()
