"""How a source of images is read and prepared."""

from typing import Annotated, Literal

from PIL import ImageColor
from pydantic import AfterValidator, BeforeValidator, PositiveInt

from trainer.config.section import Mark, Section, comma_separated


def _known_colour(colour: str) -> str:
    try:
        ImageColor.getrgb(colour)
    except ValueError:
        raise ValueError("expected a CSS colour name such as black, or #rrggbb") from None
    return colour


def _rising_pairs(values: tuple[float, ...]) -> tuple[float, ...]:
    if not values or len(values) % 2 or any(low >= high for low, high in zip(values[::2], values[1::2], strict=True)):
        raise ValueError("expected LOW,HIGH with LOW under HIGH, or such a pair for each channel")
    return values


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
    channels: Annotated[PositiveInt | None, Mark.BINDING] = None
    """For pictures 1, 3 or 4: grey, colour (the default), or with transparency. Arrays and bands bring their own."""
    range: Annotated[tuple[float, ...], BeforeValidator(comma_separated), AfterValidator(_rising_pairs)] | None = None
    """LOW,HIGH of the values, or a pair for each channel. By default the data's own, except for 8-bit pictures."""
    dtype: Literal["uint8", "uint16", "int16", "int32", "float32"] | None = None
    """Number type of samples in TIFF or npy; by default the data's own. `uint8` reduces deep images to pictures."""
    fit: Annotated[Literal["crop", "pad", "squash", "patches"], Mark.INHERITED] = "crop"
    """How an image of another shape is brought to the size. `patches` takes random crops, and resizes nothing."""
    resample: Literal["lanczos", "bicubic", "bilinear", "box", "nearest"] = "lanczos"
    """Resizing filter. `nearest` makes no new colours, and `box` averages whole pixels: both keep pixel art exact."""
    background: Annotated[str, AfterValidator(_known_colour)] = "white"
    """Colour under transparency and in padding: a CSS name or #rrggbb."""
    flip: Annotated[bool, Mark.INHERITED] = True
    """Train on mirrored images too. Turn it off for text and digits."""
    balance: bool = False
    """Show the images of rare classes more often, so that every class is trained about equally."""

    @property
    def keeps_depth(self) -> bool | None:
        """Whether the images keep their own values, or are read as 8-bit pictures. None leaves it to the data."""
        return True if self.range else self.dtype and self.dtype != "uint8"

    def as_trained(self) -> "DatasetConfig":
        """For reading images as a model's own were read, whatever they would be taken for now."""
        return self.model_copy(update={"channels": self.channels or 3, "dtype": self.dtype if self.range else "uint8"})
