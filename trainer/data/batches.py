"""Examples: named columns, with one gather from a memory-mapped array."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from trainer.data.captions import Captions
from trainer.data.order import Purpose, evenly_spaced, generator
from trainer.data.patches import Neighbours


def to_signed(pixels: Tensor) -> Tensor:
    """(B, H, W, C) from 0 to 255 as (B, C, H, W) in [-1, 1], which leaves them in channels_last."""
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1


def levels_of(images: Tensor) -> Tensor:
    """The way back from `to_signed`."""
    return ((images + 1) * 127.5).clamp(0, 255).permute(0, 2, 3, 1)


def to_pixels(images: Tensor, keeps_depth: bool = False) -> np.ndarray:
    levels = levels_of(images.float())
    return (levels if keeps_depth else levels.round().byte()).cpu().numpy()


@dataclass(frozen=True)
class Examples:
    """Named columns: `image`, which is some rows of an array of prepared pixels, `label`, and any others."""

    array: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    others: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Each with one entry for each example."""
    neighbours: Neighbours | None = None
    """If the examples are patches, between which training takes its crops."""
    paired: "Examples | None" = None
    """The image that each is made from, in the same order."""
    captions: Captions | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def spread(self, most: int) -> "Examples":
        """At most so many, from all over the set, since sources are often sorted by class."""
        return self.subset(evenly_spaced(len(self), most))

    def subset(self, indices: np.ndarray) -> "Examples":
        others = {name: column[indices] for name, column in self.others.items()}
        return replace(
            self,
            rows=self.rows[indices],
            labels=self.labels[indices],
            others=others,
            neighbours=self.neighbours and self.neighbours[indices],
            paired=None if self.paired is None else self.paired.subset(indices),
            captions=self.captions and self.captions.subset(indices),
        )

    def descriptions(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """The columns that are no images."""
        columns = {name: column[indices] for name, column in {"label": self.labels, **self.others}.items()}
        return columns | ({"tokens": self.captions.gather(indices)} if self.captions else {})

    @property
    def image_columns(self) -> dict[str, "Examples"]:
        return {"image": self} if self.paired is None else {"image": self, "paired": self.paired}

    def columns(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        images = {name: each.gather(indices).numpy() for name, each in self.image_columns.items()}
        return self.descriptions(indices) | images

    def gather(self, indices: np.ndarray | slice = slice(None)) -> Tensor:
        return torch.from_numpy(np.asarray(self.array[self.rows[indices]]))

    def as_shown(self) -> Tensor:
        """All of them. Of patches, a crop near each, since their grid may line up with a pattern in the images."""
        if not self.neighbours:
            return self.gather()
        slides = generator(0, Purpose.EVALUATION).uniform(-1, 1, (len(self), 2))
        return torch.from_numpy(self.neighbours.crops(self.array, slides))

    def clean(self, gathered: Tensor, flip: Tensor | None = None) -> Tensor:
        """What the model diffuses, on whichever device `gathered` has been moved to."""
        upright, mirrored = self.views(gathered)
        return upright if flip is None else torch.where(flip.view(-1, 1, 1, 1), mirrored, upright)

    def clean_pair(self, columns: Mapping[str, Tensor], flip: Tensor | None = None) -> Tensor | None:
        return None if self.paired is None else self.paired.clean(columns["paired"], flip)

    def views(self, gathered: Tensor) -> tuple[Tensor, Tensor]:
        images = to_signed(gathered)
        return images, images.flip(3)


class LatentExamples(Examples):
    """The array is (N, 2, C, H, W): a mirrored image has a latent of its own, not a mirrored latent."""

    def views(self, gathered: Tensor) -> tuple[Tensor, Tensor]:
        return gathered[:, 0].float(), gathered[:, 1].float()
