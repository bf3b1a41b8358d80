"""Imago's preparation and batches beside the blog's `set_transform` loader.

python benchmarks/data_loading.py FOLDER             # the images of a folder
python benchmarks/data_loading.py FOLDER --large 96  # 12-megapixel JPEGs, tiled from them
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from trainer.config.dataset import DatasetConfig
from trainer.data.batches import Examples
from trainer.data.pool import usable_cores
from trainer.data.prepare import prepare
from trainer.data.stream import Stream

SIZE, BATCH, CACHED_BATCHES = (64, 64), 32, 500
AS_THE_BLOG = DatasetConfig(fit="squash", resample="bilinear")


def make_large(files: list[Path], count: int, folder: Path) -> list[Path]:
    """Mosaics, since an enlarged photo has no detail and would decode too quickly."""
    mosaic = Image.new("RGB", (4000, 3000))
    for index in range(20 * 15):
        mosaic.paste(Image.open(files[index % len(files)]).resize((200, 200)), (index % 20 * 200, index // 20 * 200))
    for index in range(count):
        mosaic.paste(Image.open(files[index % len(files)]))
        mosaic.save(folder / f"{index}.jpg", quality=90)
    return sorted(folder.iterdir())


def blog_epoch(files: list[Path], workers: int) -> None:
    steps = [transforms.Resize(SIZE), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize([0.5], [0.5])])
    dataset = datasets.Dataset.from_dict({"image": list(map(str, files))}).cast_column("image", datasets.Image())
    dataset.set_transform(lambda rows: {"pixels": [transform(image.convert("RGB")) for image in rows["image"]]})
    for _ in DataLoader(dataset, BATCH, shuffle=True, num_workers=workers):
        pass


def prepare_afresh(folder: Path, options: DatasetConfig) -> None:
    with tempfile.TemporaryDirectory() as os.environ["IMAGO_CACHE"]:
        prepare(str(folder), SIZE, options)


def cached_batches(examples: Examples, to_floats: bool) -> None:
    """Training flips and scales on the device. `to_floats` does that here, on the CPU, as the blog's loader does."""
    for batch in islice(Stream(examples, BATCH, torch.device("cpu"), slice(None)).from_step(0), CACHED_BATCHES):
        if to_floats:
            examples.clean(batch.columns["image"], batch.flip)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--large", type=int, metavar="COUNT")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    def median_seconds(work: Callable[[], None]) -> float:
        times = []
        for _ in range(arguments.repeats):
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    with tempfile.TemporaryDirectory() as large, tempfile.TemporaryDirectory() as cache:
        folder, files = arguments.folder, sorted(arguments.folder.rglob("*.jpg"))
        if arguments.large:
            folder, files = Path(large), make_large(files, arguments.large, Path(large))
        print(f"{len(files):,} images of {statistics.mean(file.stat().st_size for file in files) / 1e3:,.0f} kB")
        epochs = []
        for workers in sorted({0, usable_cores(), 2 * usable_cores()}):
            epochs.append(median_seconds(partial(blog_epoch, files, workers)))
            print(f"blog loader, {workers} workers: {epochs[-1]:.2f} s an epoch")
        for title, options in {"the blog's resize": AS_THE_BLOG, "the default resize": DatasetConfig()}.items():
            print(f"preparation with {title}: {median_seconds(partial(prepare_afresh, folder, options)):.2f} s")
        os.environ["IMAGO_CACHE"] = cache
        images = prepare(str(folder), SIZE, AS_THE_BLOG)
        examples = Examples(images.pixels, np.arange(len(images)), images.labels)
        theirs = len(files) / BATCH / min(epochs)
        print(f"blog loader at its best: {theirs:,.2f} batches a second")
        for title, to_floats in {"as loaded": False, "flipped and scaled on the CPU": True}.items():
            ours = CACHED_BATCHES / median_seconds(partial(cached_batches, examples, to_floats))
            print(f"cached, {title}: {ours:,.0f} batches a second ({ours / theirs:,.0f}x)")


if __name__ == "__main__":
    main()
