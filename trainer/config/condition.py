"""What a model is told of each image, besides its class."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from trainer.config.section import Mark, Section

DEFAULT_ENCODER = "google/flan-t5-small"
Attributes = dict[str, list[float] | list[str]]
"""By column: its categories, or the rising numbers between which its values are interpolated."""


def _names(value: object) -> object:
    """Unlike a number, a column's name may hold a space."""
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


class ConditionConfig(Section):
    image: Annotated[Annotated[str, Field(min_length=1)] | None, Mark.LOCATES, Mark.PATH] = None
    """Learn to turn these images into the data's: a source whose files have the same names, or a column of the data."""
    upscale: Annotated[Annotated[int, Field(ge=2)] | None, Mark.INHERITED] = None
    """Learn to enlarge images by this factor."""
    inpaint: Annotated[bool, Mark.INHERITED] = False
    """Learn to fill holes in images."""
    columns: Annotated[tuple[str, ...], BeforeValidator(_names), Mark.INHERITED] = ()
    """Columns of categories or numbers to steer the samples by, with commas between."""
    text: Annotated[str | None, Mark.INHERITED] = None
    """The column of captions to steer the samples by. Caption files beside the images are the column `caption`."""
    encoder: Annotated[str | None, Mark.INHERITED, Mark.LOCATES, Mark.PATH] = None
    """The frozen text encoder, a Hub id or a folder. By default google/flan-t5-small."""

    attributes: Annotated[Attributes, Mark.FOUND] = Field(default={})
    token_width: Annotated[PositiveInt | None, Mark.FOUND] = None
    pairing: Annotated[Literal["name", "column", "cell"] | None, Mark.FOUND] = None
    """By the names in another source, with a column of images, or by a cell that names a file of the data."""
    channels: Annotated[PositiveInt | None, Mark.FOUND] = None
    range: Annotated[tuple[float, ...] | None, Mark.FOUND] = None
    dtype: Annotated[str | None, Mark.FOUND] = None
    """These three are to the paired images what the `dataset` options are to the data."""

    @model_validator(mode="after")
    def _has_one_image(self) -> Self:
        if sum(map(bool, (self.image, self.upscale, self.inpaint))) > 1:
            raise ValueError("give only one of --condition.image, --condition.upscale and --condition.inpaint")
        return self

    @property
    def takes_image(self) -> bool:
        return bool(self.image or self.upscale or self.inpaint)

    @property
    def image_kind(self) -> tuple[bool, int | None, bool]:
        """Equal for models that are given the same sort of image."""
        return bool(self.image), self.upscale, self.inpaint

    @property
    def cell_columns(self) -> tuple[str, ...]:
        """The columns whose cells the model is told."""
        return tuple(dict.fromkeys((*self.columns, self.text) if self.text else self.columns))
