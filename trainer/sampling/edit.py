"""What a user asks of a model besides a plain sample, checked against what the model can do."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trainer.config.run import Config
from trainer.data.ranges import described
from trainer.errors import UserError
from trainer.sampling.canvas import Canvas, extents, read_input
from trainer.sampling.inputs import Given, Input, inputs_in, masks_for, without
from trainer.sampling.reading import input_options
from trainer.sampling.steering import NEEDS_INPUT
from trainer.text import listed

if TYPE_CHECKING:
    from trainer.sampling.pipeline import Labels, Pipeline

logger = logging.getLogger(__name__)
VARIATION_STRENGTH = 0.5


@dataclass(frozen=True)
class Edit:
    """Samples take the inputs in turn. It is false if it asks for nothing."""

    inputs: list[Input] = field(default_factory=list)
    masks: list[Input] = field(default_factory=list)
    """One for each input, or none."""
    strength: float = 1
    tile: bool = False

    @classmethod
    def of(
        cls,
        config: Config,
        input: Given | None = None,
        mask: Given | None = None,
        strength: float | None = None,
        tile: bool = False,
    ) -> "Edit":
        options = config.condition
        redrawing = "mask" if mask is not None else "strength" if strength is not None else None
        if input is None:
            if redrawing:
                raise UserError(f"--{redrawing} needs --input, or `input=` in Python")
            return cls(tile=tile)
        if redrawing and (options.image or options.upscale):
            raise UserError(f"this model makes a whole new image from its input, so it takes no --{redrawing}")
        if options.inpaint and mask is None:
            raise UserError("this model fills holes, so it needs --mask, or `mask=` in Python")
        if strength is None:
            strength = 1 if mask is not None or options.takes_image else VARIATION_STRENGTH
        if not 0 <= strength <= 1:
            raise UserError(f"--strength runs from 0 to 1, so it cannot be {strength:g}")
        inputs = inputs_in(input, "input")
        if mask is None:
            return cls(inputs, [], strength, tile)
        masks = inputs_in(mask, "mask")
        inputs = without(inputs, masks)
        return cls(inputs, masks_for(inputs, without(masks, inputs)), strength, tile)

    def __bool__(self) -> bool:
        return bool(self.inputs or self.tile)

    def files(self) -> Iterator[Path]:
        """The inputs' and masks' files, and the folders that were searched for them."""
        for each in self.inputs + self.masks:
            if isinstance(each.content, Path):
                yield from [each.content, each.content.parent] if each.is_in_folder else [each.content]

    def sources(self, index: int) -> tuple[Input, Input | None]:
        place = index % len(self.inputs)
        return self.inputs[place], self.masks[place] if self.masks else None

    def canvas(self, model: "Pipeline", index: int) -> Canvas:
        return Canvas.of(model, *self.sources(index), self.strength, self.tile)

    def check(self, model: "Pipeline", count: int) -> None:
        """Reads all that so many samples need, so that a bad file ends the work before it has begun."""
        if model.config.condition.takes_image and not (self.inputs or model.steering.cases):
            raise UserError(NEEDS_INPUT)
        empty, flat, pairs = set(), set(), input_options(model.config).range
        for source, mask in map(self.sources, range(min(count, len(self.inputs)))):
            original, holes = read_input(model, source, mask)
            extents(model, source, original.levels.shape, self.tile)
            if mask and holes is not None and not holes.any():
                empty.add(mask.title)
            if pairs and np.ptp(original.levels, axis=(0, 1)).max() < 1:
                flat.add(source.title)
        if pairs and flat:
            message = "In the model's range, %s, there is next to no contrast in %s. Are the units the same?"
            logger.warning(message, described(pairs), listed(sorted(flat), 3))
        if empty:
            logger.warning("There is no white in %s, so nothing is redrawn there.", listed(sorted(empty), 3))
        if count < len(self.inputs):
            logger.warning("The count leaves out all but the first %d of the %d inputs.", count, len(self.inputs))

    def suited(self, model: "Pipeline", label: "Labels", attributes: object) -> "Pipeline":
        """The model for these inputs: it is told no class or attributes unless some were asked for.

        An input has its own, and others that were taken by chance would pull the sample away from it.
        """
        if not self.inputs:
            return model
        is_untold = label is None and model.config.diffusion.label_dropout > 0
        steering = replace(model.steering, cases=None, draws_attributes=bool(attributes) or not is_untold)
        return replace(model, steering=steering, label_cycle=[-1] if is_untold else model.label_cycle)
