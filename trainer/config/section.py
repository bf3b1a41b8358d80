"""The base of every group of options, and the value types that they share."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PositiveInt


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


def _comma_separated(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else str(value).strip("[]()").replace(",", " ").split()


def format_size(size: tuple[int, int]) -> str:
    height, width = size
    return str(height) if height == width else f"{height}x{width}"


Size = Annotated[
    tuple[PositiveInt, PositiveInt], BeforeValidator(_height_and_width), PlainSerializer(format_size, when_used="json")
]
Counts = Annotated[tuple[PositiveInt, ...], BeforeValidator(_comma_separated)]
Probability = Annotated[float, Field(ge=0, lt=1)]
