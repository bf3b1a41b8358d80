"""A smooth loop through several samples, its stops, which may differ in noise, class, prompt and attributes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainer.data.attributes import MISSING
from trainer.diffusion.denoiser import per_image
from trainer.diffusion.samplers import Denoise
from trainer.errors import UserError
from trainer.sampling.conditions import condition_of
from trainer.sampling.edit import Edit
from trainer.sampling.files import Pixels
from trainer.sampling.noise import sampling_noise
from trainer.sampling.painting import Painting, samples_at_once, windows_for
from trainer.sampling.steering import Prompts, prompts_of, turn_lengths, values_in_turn

if TYPE_CHECKING:
    from trainer.sampling.pipeline import Labels, Pipeline

STOPS, FRAMES = 4, 24


@dataclass(frozen=True)
class Stop:
    index: int
    """Of its noise."""
    columns: dict[str, Tensor]
    """What it is told, in one row."""


def stops_of(
    model: "Pipeline",
    count: int | None,
    seed: int,
    label: "Labels",
    prompt: Prompts,
    attributes: Mapping[str, object] | None,
) -> list[Stop]:
    """The first samples of the seed. Without a count, lists are gone through with one noise, so nothing else moves."""
    columns = partial(model.steering.columns, model, seed=seed)
    if count is not None or (longest := max(turn_lengths(label, prompt, attributes))) < 2:
        if count is not None and count < 2:
            raise UserError("a walk needs a count of 2 or more, which are the samples that it passes through")
        told = partial(columns, label=label, prompt=prompt, attributes=attributes)
        return [Stop(index, told([index])) for index in range(count or STOPS)]
    stops: list[Stop] = []
    for turn in range(longest):
        (index,), (text,) = model.labels_of([turn], label), prompts_of([turn], prompt)
        name, values = None if label is None or index < 0 else model.classes[index], values_in_turn(attributes, turn)
        own = columns([0], label=name, prompt=None if prompt is None else text, attributes=values)
        if stops and "attributes" in own and torch.equal(own["label"], stops[0].columns["label"]):
            drawn = [column not in values for column in model.config.condition.attributes]
            own["attributes"][:, drawn] = stops[0].columns["attributes"][:, drawn]
        stops.append(Stop(0, own))
    return stops


def noise_between(
    model: "Pipeline", seed: int, ends: list[Stop], shape: tuple[int, ...], shares: Tensor
) -> Iterator[Tensor]:
    """Every step's noise turns from one stop's to the other's, along a circle, on which it keeps its variance."""
    angles = per_image(shares) * (math.pi / 2 if ends[0].index != ends[1].index else 0)
    for first, second in sampling_noise(seed, [end.index for end in ends], shape, model.device):
        yield angles.cos() * first + angles.sin() * second


def estimate_between(painting: Painting, ends: list[Stop], shares: Tensor) -> Denoise:
    """A number passes through the values between. Of all else the estimates are mixed, as no model saw half a word."""
    model = painting.model
    first, second = (
        {name: row.expand(len(shares), *row.shape[1:]) for name, row in end.columns.items()} for end in ends
    )
    if attributes := model.config.condition.attributes:
        here, there = first["attributes"], second["attributes"]
        is_number = torch.tensor([not isinstance(values[0], str) for values in attributes.values()], device=here.device)
        slides, between = is_number & (here != MISSING) & (there != MISSING), here.lerp(there, shares[:, None])
        first["attributes"], second["attributes"] = between.where(slides, here), between.where(slides, there)
    leaving, coming = (
        painting.guided(condition_of(model.config, model.classes, each, painting.image)) for each in (first, second)
    )
    if all(torch.equal(first[name], second[name]) for name in first):
        return leaving
    return lambda x, sigma: leaving(x, sigma).lerp(coming(x, sigma), per_image(shares))


@torch.no_grad()
def walked(
    model: "Pipeline", edit: Edit, stops: list[Stop], seed: int, frames: int, batch: int | None = None, **sampling: Any
) -> Iterator[Pixels]:
    """So many frames from each stop to the next, and from the last to the first."""
    if len(edit.inputs) > 1:
        raise UserError(f"a walk takes one input, not {len(edit.inputs):,}")
    if frames < 1:
        raise UserError(f"a walk needs 1 frame or more for each stop, not {frames}")
    settings, canvas = model.settings(sampling), edit.canvas(model, 0) if edit.inputs else None
    windows = windows_for(model, canvas, edit.tile, batch or model.batch_size)

    def between(ends: list[Stop], count: int) -> Iterator[Pixels]:
        every = torch.arange(count, device=model.device) / frames
        for shares in every.split(samples_at_once(windows)):
            painting = Painting(model, edit, [canvas] * len(shares) if canvas else [], windows, settings)
            noises = noise_between(model, seed, ends, painting.shape, shares)
            yield from painting.drawn(estimate_between(painting, ends, shares), partial(next, noises))

    if len(stops) > 2:
        for here, there in pairwise([*stops, stops[0]]):
            yield from between([here, there], frames)
        return
    way_there = []
    for frame in between(stops, frames + 1):
        way_there.append(frame)
        yield frame
    yield from way_there[-2:0:-1]  # between two stops, the way back is the same
