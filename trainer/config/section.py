"""The base of every group of options, and the value types that they share."""

import re
from enum import Enum, auto
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PositiveInt


class Mark(Enum):
    """What a resume, a fine-tune and the help do with an option. A section's marks hold for all its options.

    Without a mark, a resume refuses another value, and a fine-tune chooses its own.
    """

    BUDGET = auto()
    """A resume takes it as the new total."""
    LOCATES = auto()
    """A resume compares the input that it names by content."""
    EXECUTION = auto()
    """A resume takes it: it says how the steps are computed, and not what they compute."""
    WATCHING = auto()
    """A resume takes it, and a finished run measures and draws its end again."""
    UNRECORDED = auto()
    """It holds for one launch, and is not stored."""
    INHERITED = auto()
    """A fine-tune takes its source's value, unless it is given another."""
    BINDING = auto()
    """A fine-tune refuses another value than its source's, under which the weights would mean nothing."""
    FOUND = auto()
    """A new run finds it in its inputs. It is stored with the model, but has no flag."""
    PATH = auto()
    """If it names a local path, that is stored absolute, so that the run continues from any folder."""
    EVERYDAY = auto()
    """The help of `imago train` shows it first."""


class Section(BaseModel):
    """Each field's docstring is its help text."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )


def _height_and_width(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if not (match := re.fullmatch(r"(\d+)(?:\s*[xX×]\s*(\d+))?", str(value).strip())):
        raise ValueError("expected a side such as 64, or height x width such as 48x80")
    return match[1], match[2] or match[1]


def comma_separated(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else str(value).strip("[]()").replace(",", " ").split()


def format_size(size: tuple[int, int]) -> str:
    height, width = size
    return str(height) if height == width else f"{height}x{width}"


Size = Annotated[
    tuple[PositiveInt, PositiveInt], BeforeValidator(_height_and_width), PlainSerializer(format_size, when_used="json")
]
Counts = Annotated[tuple[PositiveInt, ...], BeforeValidator(comma_separated)]
Probability = Annotated[float, Field(ge=0, lt=1)]
