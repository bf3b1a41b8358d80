"""The list of images that a model's `sample` and `interpolate` return."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL.Image import Image

from trainer.data.pictures import grid
from trainer.data.sheets import class_sheet
from trainer.sampling.files import at_one_size, save_animation


class Samples(list[Image]):
    """A list of images that shows itself in a notebook, as a grid."""

    labels: Sequence[str | None] = ()
    """The class that each was drawn as."""

    def grid(self, columns: int = 8) -> Image:
        """At their own size, with nothing added."""
        return grid(self.array(), columns)

    def sheet(self, columns: int = 8) -> Image:
        """Enlarged enough to see, with the names of their classes."""
        names = list(dict.fromkeys(filter(None, self.labels))) if len(self.labels) == len(self) else []
        return class_sheet(
            self.array(), columns, [names.index(name) if name in names else -1 for name in self.labels], names
        )

    def array(self) -> np.ndarray:
        """(N, H, W, C). Those that are smaller than the largest get a margin."""
        return at_one_size([np.atleast_3d(np.asarray(image)) for image in self])

    def animate(self, path: str | os.PathLike[str]) -> None:
        """Saves them as the frames of a loop, at their own size: a .gif, .webp or .png."""
        save_animation(self, Path(path))

    def _repr_png_(self) -> bytes | None:
        if not self:
            return None
        self.sheet().save(file := io.BytesIO(), "png")
        return file.getvalue()
