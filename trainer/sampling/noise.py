"""The noise that samples are drawn from. Each has a generator of its own, so no batch, rank or device changes it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from trainer.data.order import Purpose, generator
from trainer.data.pool import usable_cores

MOST_THREADS = 16


def sampling_noise(seed: int, indices: Sequence[int], shape: tuple[int, ...], device: torch.device) -> Iterator[Tensor]:
    """One core cannot keep up with a GPU, so all of them draw the next step's noise while this one's is used."""
    generators = [generator(seed, Purpose.SAMPLE, index) for index in indices]
    count = 1 if device.type == "cpu" else min(MOST_THREADS, usable_cores())

    def fill(noise: np.ndarray, first: int) -> None:
        for row in range(first, len(noise), count):
            generators[row].standard_normal(dtype=np.float32, out=noise[row])

    with ThreadPoolExecutor(count, "imago-noise") as threads:

        def begin() -> tuple[Tensor, list[Future[None]]]:
            noise = torch.empty(len(indices), *shape, dtype=torch.float32, pin_memory=device.type == "cuda")
            return noise, [threads.submit(fill, noise.numpy(), first) for first in range(count)]

        coming = begin()
        while True:
            noise, parts = coming
            for part in parts:
                part.result()
            coming = begin()
            yield noise.to(device, non_blocking=device.type == "cuda")
