"""How a source of images is read and prepared."""

from typing import Annotated, Literal

from PIL import ImageColor
from pydantic import AfterValidator, BeforeValidator

from trainer.config.section import Mark, Section


def _known_colour(colour: str) -> str:
    try:
        ImageColor.getrgb(colour)
    except ValueError:
        raise ValueError("expected a CSS colour name such as black, or #rrggbb") from None
    return colour


class DatasetConfig(Section):
    """How the images are read and prepared."""

    name: Annotated[str | None, Mark.LOCATES] = None
    """Configuration of a Hub data set."""
    split: Annotated[str | None, Mark.LOCATES] = None
    """Split to read; by default `train`, or the only one."""
    revision: Annotated[str | None, Mark.LOCATES] = None
    """Branch, tag or commit of a Hub data set."""
    folder: Annotated[str | None, Mark.LOCATES] = None
    """Read only the images in this folder of the data, such as `images`; it may lie in an archive or on the Hub."""
    layout: Literal["auto", "folders"] = "auto"
    """`folders` reads every image and takes the folders for classes, even those named like splits or masks."""
    table: Annotated[str | None, Mark.LOCATES, Mark.PATH] = None
    """A table with a row for each image, on disk or inside the data; by default `metadata.csv` or its kin."""
    image_column: str | None = None
    """Column that holds the images or their names; by default found by its type or name."""
    label_column: str | None = None
    """Column that holds the classes; by default found by its type."""
    labels: bool = True
    """Use the classes, if the data has any, for a class-conditional model."""
    channels: Annotated[Literal[1, 3, 4], BeforeValidator(lambda value: int(str(value))), Mark.BINDING] = 3
    """Grey, colour, or colour with transparency."""
    fit: Literal["crop", "pad", "squash"] = "crop"
    """How an image of another shape is brought to the size."""
    resample: Literal["lanczos", "bicubic", "bilinear", "box", "nearest"] = "lanczos"
    """Resizing filter. `nearest` makes no new colours, and `box` averages whole pixels: both keep pixel art exact."""
    background: Annotated[str, AfterValidator(_known_colour)] = "white"
    """Colour under transparency and in padding: a CSS name or #rrggbb."""
    flip: bool = True
    """Train on mirrored images too. Turn it off for text and digits."""
    balance: bool = False
    """Show the images of rare classes more often, so that every class is trained about equally."""
