"""Columns of categories and numbers, as positions along each column's values.

A number lies between two of its column's values, and the network is told its weights on those two (after Gorishniy et
al. 2022). So a skewed column needs no scaling, and a category is just a position that is whole.
"""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.config.condition import Attributes
from trainer.errors import UserError
from trainer.text import composed, listed, near_matches

MISSING = -2.0  # a position that weighs on no value
MOST_CATEGORIES, MOST_EXACT_NUMBERS, QUANTILES = 1000, 32, 9
NO_NUMBER = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
Cells = Sequence[str | None]


def number_in(cell: str) -> float | None:
    """With a decimal point or a decimal comma."""
    is_number = re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", cell)
    return number if is_number and math.isfinite(number := float(cell.replace(",", "."))) else None


def values_of(name: str, cells: Cells) -> list[float] | list[str]:
    distinct = sorted({composed(cell) for cell in cells if cell})
    words = [cell for cell in distinct if number_in(cell) is None and cell.casefold() not in NO_NUMBER]
    numbers = [number for cell in cells if cell and (number := number_in(cell)) is not None]
    if not distinct:
        raise UserError(f"the column {name!r} is empty for every training image")
    if numbers and not words:
        if (commas := [cell for cell in distinct if "," in cell]) and all(cell[-4:-3] == "," for cell in commas):
            raise UserError(f"in the column {name!r}, the comma of {commas[0]} may or may not be a decimal one")
        exact = np.unique(numbers)
        if len(exact) > (QUANTILES if (exact % 1).any() else MOST_EXACT_NUMBERS):  # whole ones may be codes
            return np.unique(np.quantile(numbers, np.linspace(0, 1, QUANTILES), method="nearest")).tolist()
        return exact.tolist()
    if len(distinct) - len(words) > max(MOST_EXACT_NUMBERS, len(words)):
        raise UserError(f"the column {name!r} holds numbers, but also {listed([*map(repr, words)], 3)}; empty those")
    if len(distinct) > MOST_CATEGORIES:
        raise UserError(
            f"the column {name!r} has {len(distinct):,} different values, and --condition.columns takes "
            f"{MOST_CATEGORIES:,} at most. For captions, use --condition.text"
        )
    return distinct


def positions(values: Sequence[float | str], cells: Cells) -> np.ndarray:
    if isinstance(values[0], str):
        places = {value: place for place, value in enumerate(values)}
        return np.array([places.get(composed(cell or ""), MISSING) for cell in cells], np.float32)
    numbers = np.array([number_in(cell or "") for cell in cells], float)
    found = np.interp(numbers, np.array(values), np.arange(len(values)))
    return np.where(np.isnan(numbers), MISSING, found).astype(np.float32)


def asked_positions(attributes: Attributes, asked: Mapping[str, object]) -> np.ndarray:
    """(columns,), with NaN for those that are left open."""
    found = dict.fromkeys(attributes, math.nan)
    for name, value in asked.items():
        if (values := attributes.get(name)) is None:
            known = f"its attributes are {listed(attributes)}" if attributes else "it was trained with none"
            raise UserError(f"the model has no attribute {name!r}; {known}")
        text = str(value).strip()
        if text.lower() in ("true", "false") and text not in values:  # each tool that writes a table has its own case
            text = next((str(each) for each in values if str(each).lower() == text.lower()), text)
        found[name] = positions(values, [text])[0]
        if not isinstance(values[0], str):
            if found[name] == MISSING or not values[0] <= number_in(text) <= values[-1]:  # type: ignore[operator]
                raise UserError(f"{name} takes a number from {values[0]:.15g} to {values[-1]:.15g}, not {text!r}")
        elif found[name] == MISSING:
            choices = near_matches(text, [*map(str, values)]) or values
            raise UserError(f"{name} has no value {text!r}; try {listed([*map(repr, choices)], 12)}")
    return np.array([*found.values()], np.float32)


def coarse(rows: np.ndarray) -> np.ndarray:
    """A number only says which two quantiles it lies between, so that a shared model holds nobody's own."""
    return (np.floor(rows) + np.ceil(rows)) / 2


def likeliest_rows(rows: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Those that agree with the most of what is asked, with all of that filled in."""
    agreement = (np.abs(rows - asked) < 1).sum(axis=1)
    return np.where(np.isnan(asked), rows[agreement == agreement.max()], asked)


def as_cells(attributes: Attributes, row: np.ndarray) -> dict[str, str]:
    """The way back from `positions`."""

    def cell(values: Sequence[float | str], position: float) -> str:
        if isinstance(values[0], str):
            return str(values[round(position)])
        number = np.interp(position, np.arange(len(values)), np.array(values))
        # Between two values, further digits would only be the rounding of a float32 position.
        return f"{number:.15g}" if position.is_integer() else f"{number:.6g}"

    pairs = zip(attributes.items(), row.tolist(), strict=True)
    return {name: "" if position == MISSING else cell(values, position) for (name, values), position in pairs}


def entry_names(attributes: Attributes) -> list[tuple[str, float | str]]:
    return [(name, value) for name, values in attributes.items() for value in values]


def weights(attributes: Attributes, rows: Tensor) -> list[Tensor]:
    """For each column of `rows`, (B, its values)."""
    return [
        (1 - (rows[:, column, None] - torch.arange(len(values), device=rows.device)).abs()).clamp(min=0)
        for column, values in enumerate(attributes.values())
    ]
