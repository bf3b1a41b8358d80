"""The endless sequence of training examples and their random draws, read ahead and sent to the device in blocks."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.augmentation import draw_augmentations
from trainer.data.batches import Examples
from trainer.data.neighbours import chunks
from trainer.data.order import Purpose, generator, images_at

MOST_BYTES_ON_DEVICE, MOST_SHARE_OF_DEVICE = 2**30, 1 / 32
BLOCK_BYTES, MOST_BLOCK_STEPS = 2**23, 16
# A cold memory map stalls at each image, so many must be asked for at once. They are threads, as TERM kills processes.
READERS = 8
Block = tuple[dict[str, Tensor], list[Tensor]]
"""Some steps' columns and draws, each (steps, B, ...)."""


class Draws(NamedTuple):
    """A step's examples as they are stored, and what chance has chosen for each."""

    columns: dict[str, Tensor]
    """Also `index`: each example's place in the set."""
    hides_label: Tensor
    flip: Tensor
    quantile: Tensor
    """Of the noise level."""
    amounts: Tensor
    amount_draws: Tensor
    """An augmentation applies where this is under its chance, which is not known so far ahead of the step."""
    dropout_key: Tensor


def for_upload(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU does not wait for it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


@dataclass
class Stream:
    """Step s takes the positions from s·batch to (s+1)·batch, and this rank its `share` of those."""

    examples: Examples
    batch: int
    device: torch.device
    share: slice
    seed: int = 0
    flip: bool = True
    label_dropout: float = 0.0
    uniforms: Mapping[str, int] = field(default_factory=dict)
    """Further columns, each of so many uniform draws."""

    @cached_property
    def resident(self) -> Tensor | None:
        """All the images, if they are few enough to stay on a GPU."""
        examples, first = self.examples, self.examples.gather(slice(1))
        memory = torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else 0
        is_plain = not (examples.neighbours or examples.captions) and examples.paired is None
        if not is_plain or len(examples) * first.nbytes > min(MOST_BYTES_ON_DEVICE, MOST_SHARE_OF_DEVICE * memory):
            return None
        images = torch.empty(len(examples), *first.shape[1:], dtype=first.dtype, device=self.device)
        for part in chunks(examples):
            images[part].copy_(examples.gather(part))
        return images

    def draws(self, step: int) -> list[np.ndarray]:
        """They are made for the whole batch, and so do not depend on how it is split."""
        random, size = generator(self.seed, Purpose.DRAWS, step), self.batch
        # One noise level from each equal share of the distribution: the same expected loss, with less variance.
        quantile = ((random.permutation(size) + random.random(size)) / size).astype(np.float32)
        flip = (random.random(size) < 0.5) & self.flip
        hidden = random.random(size) < self.label_dropout
        draws = hidden, flip, quantile, *draw_augmentations(random, size), random.integers(2**31, size=size)
        return [each[self.share] for each in draws]

    def images(self, examples: Examples, indices: np.ndarray, steps: range) -> np.ndarray:
        """For (steps, B) indices. Of patches, a crop near each."""
        if not (neighbours := examples.neighbours):
            return examples.gather(indices).numpy()
        slides = [generator(self.seed, Purpose.DRAWS, step, 1).uniform(-1, 1, (self.batch, 2)) for step in steps]
        crops = neighbours[indices.ravel()].crops(examples.array, np.vstack([each[self.share] for each in slides]))
        return crops.reshape(*indices.shape, *crops.shape[1:])

    def block(self, steps: range) -> Block:
        examples, positions = self.examples, np.add.outer(np.array(steps) * self.batch, range(self.batch)[self.share])
        indices = images_at(self.seed, positions, len(examples))
        columns = examples.descriptions(indices) | {"index": indices}
        if self.resident is None:
            columns |= {name: self.images(each, indices, steps) for name, each in examples.image_columns.items()}
        for place, (name, width) in enumerate(self.uniforms.items(), 2):
            randoms = (generator(self.seed, Purpose.DRAWS, step, place) for step in steps)
            columns[name] = np.stack([each.random((self.batch, width), np.float32)[self.share] for each in randoms])
        draws = map(np.stack, zip(*map(self.draws, steps), strict=True))
        tensors = {name: for_upload(each, self.device) for name, each in columns.items()}
        return tensors, [for_upload(each, self.device) for each in draws]

    def steps_of(self, block: Block) -> Iterator[Draws]:
        is_pinned = self.device.type == "cuda"
        columns = {name: each.to(self.device, non_blocking=is_pinned) for name, each in block[0].items()}
        draws = [each.to(self.device, non_blocking=is_pinned) for each in block[1]]
        if self.resident is not None:
            columns["image"] = self.resident[columns["index"]]
        for values in zip(*(each.unbind() for each in (*columns.values(), *draws)), strict=True):
            yield Draws(dict(zip(columns, values, strict=False)), *values[len(columns) :])

    def from_step(self, first: int) -> Generator[Draws, None, None]:
        example = self.examples.columns(np.arange(1))
        step_bytes = len(range(self.batch)[self.share]) * sum(column.nbytes for column in example.values())
        length = min(MOST_BLOCK_STEPS, max(1, BLOCK_BYTES // step_bytes))
        length, readers = (length, READERS) if self.resident is None else (MOST_BLOCK_STEPS, 1)
        ahead: deque[Future[Block]] = deque()
        threads = ThreadPoolExecutor(readers, "imago-reader")
        try:
            for start in count(first, length):
                ahead.append(threads.submit(self.block, range(start, start + length)))
                if len(ahead) > readers:
                    yield from self.steps_of(ahead.popleft().result())
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
