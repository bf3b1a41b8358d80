"""Batches: one gather from a memory-mapped array, and the step's random draws."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from trainer.data.augmentation import draw_augmentations
from trainer.data.order import Purpose, evenly_spaced, generator, images_at


def to_signed(pixels: Tensor) -> Tensor:
    """(B, H, W, C) bytes as (B, C, H, W) in [-1, 1], which leaves them in channels_last."""
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1


def to_pixels(images: Tensor) -> np.ndarray:
    return ((images.float() + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()


@dataclass(frozen=True)
class Examples:
    """Named columns: `image`, which is some rows of an array of prepared pixels, `label`, and any others."""

    array: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    others: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Each with one entry for each example."""

    def __len__(self) -> int:
        return len(self.rows)

    def spread(self, most: int) -> "Examples":
        """At most so many, from all over the set, since sources are often sorted by class."""
        return self.subset(evenly_spaced(len(self), most))

    def subset(self, indices: np.ndarray) -> "Examples":
        others = {name: column[indices] for name, column in self.others.items()}
        return replace(self, rows=self.rows[indices], labels=self.labels[indices], others=others)

    def columns(self, indices: np.ndarray) -> dict[str, Tensor]:
        """Also `index`: each example's place in the set."""
        arrays = {name: column[indices] for name, column in {"label": self.labels, **self.others}.items()}
        arrays |= {"index": indices}
        return {"image": self.gather(indices)} | {name: torch.from_numpy(array) for name, array in arrays.items()}

    def gather(self, indices: np.ndarray | slice = slice(None)) -> Tensor:
        return torch.from_numpy(np.asarray(self.array[self.rows[indices]]))

    def clean(self, gathered: Tensor, flip: Tensor | None = None) -> Tensor:
        """What the model diffuses, on whichever device `gathered` has been moved to."""
        upright, mirrored = self.views(gathered)
        return upright if flip is None else torch.where(flip.view(-1, 1, 1, 1), mirrored, upright)

    def views(self, gathered: Tensor) -> tuple[Tensor, Tensor]:
        images = to_signed(gathered)
        return images, images.flip(3)


class LatentExamples(Examples):
    """The array is (N, 2, C, H, W): a mirrored image has a latent of its own, not a mirrored latent."""

    def views(self, gathered: Tensor) -> tuple[Tensor, Tensor]:
        return gathered[:, 0].float(), gathered[:, 1].float()


class Draws(NamedTuple):
    """A step's examples as they are stored, and what chance has chosen for each."""

    columns: dict[str, Tensor]
    hides_label: Tensor
    flip: Tensor
    quantile: Tensor
    """Of the noise level."""
    amounts: Tensor
    amount_draws: Tensor
    dropout_key: Tensor

    def augmentation(self, chance: float) -> Tensor:
        """Zero where one is not applied. The chance comes this late because batches are drawn ahead of their step."""
        return self.amounts * (self.amount_draws < chance)


@dataclass
class Stream(Dataset):
    """The endless sequence of training examples. Step s takes the positions from s·batch to (s+1)·batch."""

    examples: Examples
    batch: int
    seed: int = 0
    flip: bool = True
    label_dropout: float = 0.0

    def __getitems__(self, positions: Sequence[int]) -> Draws:
        """Any part of one step's batch. The draws are made for the whole of it, and so do not depend on the split."""
        step, size = positions[0] // self.batch, self.batch
        random = generator(self.seed, Purpose.DRAWS, step)
        # One noise level from each equal share of the distribution: the same expected loss, with less variance.
        quantile = ((random.permutation(size) + random.random(size)) / size).astype(np.float32)
        flip = (random.random(size) < 0.5) & self.flip
        hidden = random.random(size) < self.label_dropout
        draws = hidden, flip, quantile, *draw_augmentations(random, size), random.integers(2**31, size=size)

        wanted = np.asarray(positions)
        images, mine = images_at(self.seed, wanted, len(self.examples)), wanted % size
        return Draws(self.examples.columns(images), *(torch.from_numpy(each[mine]) for each in draws))

    def loader(self, first_step: int = 0) -> DataLoader:
        """It has no workers: there is nothing left to decode, and TERM would kill them."""
        return DataLoader(self, batch_sampler=StepPositions(self.batch, first_step), collate_fn=lambda batch: batch)


@dataclass
class StepPositions:
    batch_size: int
    first_step: int

    def __iter__(self) -> Iterator[list[int]]:
        for step in count(self.first_step):
            yield list(range(step * self.batch_size, (step + 1) * self.batch_size))
