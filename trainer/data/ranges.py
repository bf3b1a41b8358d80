"""Between a deep image's own units and levels, which run from 0 to 255 like a picture's but are not rounded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.text import counted, listed

Range = Sequence[float]
"""A low and a high value: one pair for all channels, or a pair for each."""
SHARES = np.array([0, 1e-4, 1e-3, *np.arange(1, 100) / 100, 1 - 1e-3, 1 - 1e-4, 1])
SAMPLED_VALUES = 2**21
NARROW = 1 / 16
FILL_GAP = 1 / 2  # the spread of the other values, as a share of their distance from a fill value


class Quantiles:
    """Of each channel, at SHARES. The extremes are exact, and the rest are of a sample whose size is bounded."""

    def __init__(self, channels: int) -> None:
        self.lowest, self.highest = np.full((2, channels), np.nan, np.float32)
        self.sample: list[np.ndarray] = []
        self.size, self.rate, self.random = 0, 1.0, np.random.default_rng(0)

    def add(self, values: np.ndarray) -> None:
        planes = np.ascontiguousarray(values.reshape(-1, len(self.lowest)).T)
        self.lowest = np.fmin(self.lowest, np.fmin.reduce(planes, axis=1))
        self.highest = np.fmax(self.highest, np.fmax.reduce(planes, axis=1))
        if count := self.random.binomial(planes.shape[1], self.rate):
            self.sample.append(
                planes[:, self.random.integers(planes.shape[1], size=count)] if self.rate < 1 else planes
            )
            self.size += self.sample[-1].size
        if self.size > 2 * SAMPLED_VALUES or len(self.sample) > 2**14:
            self.sample = [np.hstack(self.sample)]
        if self.size > 2 * SAMPLED_VALUES:
            self.sample = [self.sample[0][:, self.random.random(self.sample[0].shape[1]) < 0.5]]
            self.size, self.rate = self.sample[0].size, self.rate / 2

    def table(self) -> list[list[float]]:
        """A channel without any value has zeros."""
        rows = np.zeros((len(self.lowest), len(SHARES)))
        for row, plane in zip(rows, np.hstack(self.sample) if self.sample else (), strict=False):
            row[:] = np.quantile(known, SHARES) if (known := plane[~np.isnan(plane)]).size else 0
        rows[:, 0], rows[:, -1] = np.nan_to_num([self.lowest, self.highest])
        return rows.tolist()


def natural_range(quantiles: np.ndarray) -> tuple[float, ...]:
    """Each channel's extremes, but for a few values so far out, like a hot pixel's, that they would darken the rest."""
    pairs = []
    for lowest, low, *_, high, highest in quantiles.tolist():
        if high > low:
            lowest, highest = max(lowest, low - (high - low)), min(highest, high + (high - low))
        highest = highest if highest > lowest else lowest + max(1, abs(lowest) / 1000)
        digits = 3 - math.floor(math.log10(highest - lowest))
        pairs += [
            round(rounded(value * 10**digits) / 10**digits, digits)
            for rounded, value in ((math.floor, lowest), (math.ceil, highest))
        ]
    return tuple(pairs)


def bounds(pairs: Range, channels: int) -> np.ndarray:
    """(2, C): the lows and the highs."""
    if len(pairs) not in (2, 2 * channels):
        raise UserError(
            f"--dataset.range has {len(pairs) // 2} pairs, but the images have {counted(channels, 'channel')}. "
            "Give one pair, or one for each"
        )
    return np.broadcast_to(np.reshape(pairs, (-1, 2)).T, (2, channels))


@dataclass(frozen=True)
class Levels:
    """Stands in for an array of levels, and works out those that are asked for. A missing value is the lowest."""

    values: np.ndarray
    range: Range

    def __getitem__(self, rows: Any) -> np.ndarray:
        low, high = bounds(self.range, self.shape[-1])
        # Along whole lines of an image, as NumPy is slow along a few channels.
        shift, scale = (np.tile(each, (self.shape[-2], 1)).astype(np.float32) for each in (low, 255 / (high - low)))
        levels = np.asarray(self.values[rows]) - shift
        levels *= scale
        return np.minimum(np.fmax(levels, 0, out=levels), 255, out=levels)

    def __len__(self) -> int:
        return len(self.values)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "dtype", "nbytes", "size"):
            return getattr(self.values, name)
        raise AttributeError(name)


def in_own_units(levels: np.ndarray, pairs: Range | None, dtype: str | None) -> np.ndarray:
    """From (..., C). Without a range, they are a picture's bytes already."""
    if not pairs:
        return levels
    low, high = bounds(pairs, levels.shape[-1])
    values = low + levels * ((high - low) / 255)
    if dtype in (None, "float32"):
        return values.astype(np.float32)
    return values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def require_room(pairs: Range, dtype: str) -> None:
    """A range that was taken from the data is rounded outwards, and so may pass the type's limits a little."""
    low, high = min(pairs), max(pairs)
    if dtype != "float32" and max(np.iinfo(dtype).min - low, high - np.iinfo(dtype).max) > (high - low) / 100:
        raise UserError(
            f"the range runs from {low:g} to {high:g}, which samples of --dataset.dtype {dtype} cannot hold. "
            "Leave that option out, or give float32"
        )


def as_bytes(levels: np.ndarray) -> np.ndarray:
    """For the eye, from (..., C). One channel is grey. Others spread from red to blue, so that each of them shows."""
    if levels.dtype == np.uint8:
        return levels
    if (channels := levels.shape[-1]) not in (1, 3):
        distances = np.abs(np.linspace(0, 2, channels)[:, None] - np.arange(3))
        weights = (max(1, 3 / channels) - distances).clip(min=0)
        levels = levels @ (weights / weights.sum(axis=0)).astype(np.float32)
    return levels.round().clip(0, 255).astype(np.uint8)


def described(pairs: Range) -> str:
    return listed([f"{low:g} to {high:g}" for low, high in zip(pairs[::2], pairs[1::2], strict=True)], 8)


def range_notes(quantiles: np.ndarray, pairs: Range) -> Iterator[str]:
    """What this range does to the values."""
    clipped, narrow, flat, filled = [], [], [], []
    for channel, (values, low, high) in enumerate(zip(quantiles, *bounds(pairs, len(quantiles)), strict=True), 1):
        slack = 1e-6 * max(abs(low), abs(high))  # float32's rounding
        if values[0] < low - slack or values[-1] > high + slack:
            below, above = np.interp([low - slack, high + slack], values, SHARES)
            share = f"about {outside:.2%}" if (outside := below + 1 - above) > 2e-4 else "a few"
            clipped.append(f"{share} of channel {channel}, which runs from {values[0]:g} to {values[-1]:g}")
        dark, bright = np.interp([0.01, 0.99], SHARES, values)
        rest = values[values > dark][1:]  # the first may lie in the gap above a fill value
        if values[0] == values[-1]:
            flat.append(f"channel {channel} is {values[0]:g}")
        elif bright - dark < NARROW * (high - low):
            narrow.append(f"channel {channel} from {dark:g} to {bright:g}")
        elif low <= values[0] == dark and len(rest) and 0 < rest[-1] - rest[0] < FILL_GAP * (rest[0] - dark):
            filled.append(f"channel {channel} is often {dark:g}, and else about {rest[0]:g} to {rest[-1]:g}")
    if clipped:
        yield f"Values outside the range are clipped: {listed(clipped, 5)}. --dataset.range can widen it"
    if narrow:
        yield (
            f"Nearly black or flat, with 98% of the values in under 1/16 of the range: {listed(narrow, 5)}. "
            "--dataset.range can narrow it"
        )
    if filled:
        yield (
            f"One value lies far below the rest, which leaves them little contrast: {listed(filled, 5)}. "
            "If it marks missing data, leave it outside --dataset.range"
        )
    if flat:
        yield f"The same in every image: {listed(flat, 5)}"
