"""What each sample is told: what the user asks for, and otherwise what the data has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from trainer.config.run import Config
from trainer.data.attributes import MISSING, asked_positions, likeliest_rows
from trainer.data.batches import Examples
from trainer.data.classes import members
from trainer.data.order import Purpose, generator
from trainer.diffusion.condition import Condition
from trainer.errors import UserError
from trainer.sampling.conditions import condition_of, fixed_columns, inputs_of, sampling_image
from trainer.sampling.text_encoder import TextEncoder

if TYPE_CHECKING:
    from trainer.sampling.pipeline import Labels, Pipeline

Prompts = str | Sequence[str] | None
ATTRIBUTE_ROWS = 1024
NEEDS_INPUT = "this model works on an image, so it needs --input, or `input=` in Python"
TAKES_NO_PROMPT = "this model was trained without --condition.text, so it takes no prompt"


def as_list(value: object) -> list[object]:
    return np.atleast_1d(np.asarray(value, object)).tolist()


def turn_lengths(label: "Labels", prompt: Prompts, attributes: Mapping[str, object] | None) -> list[int]:
    """How many labels, prompts and values of each attribute there are for samples to take in turn."""
    return [max(1, len(as_list(each))) for each in (label, prompt, *(attributes or {}).values())]


def values_in_turn(attributes: Mapping[str, object] | None, index: int) -> dict[str, object]:
    """Samples take a list's values in turn."""
    cycles = {name: as_list(value) or [""] for name, value in (attributes or {}).items()}
    return {name: cycle[index % len(cycle)] for name, cycle in cycles.items()}


def check_told(config: Config, prompt: Prompts, attributes: Mapping[str, object] | None) -> None:
    if prompt is not None and not config.condition.text:
        raise UserError(TAKES_NO_PROMPT)
    for name, values in (attributes or {}).items():
        for value in as_list(values) or [""]:
            asked_positions(config.condition.attributes, {name: value})


def prompts_of(indices: Sequence[int], prompt: Prompts) -> list[str]:
    """Samples take a list's prompts in turn."""
    cycle = [prompt] if isinstance(prompt, str) else list(prompt or [""])
    return [cycle[index % len(cycle)] for index in indices]


def one_of(choices: np.ndarray, seed: int, index: int) -> np.ndarray:
    return choices[generator(seed, Purpose.SAMPLE, index, 1).integers(len(choices))]


def attributes_of(
    model: "Pipeline", indices: Sequence[int], seed: int, labels: Sequence[int], asked: Mapping[str, object] | None
) -> np.ndarray:
    """(N, columns). What is not asked for comes from a row of the data that agrees with the rest and the class."""
    known = model.config.condition.attributes
    if not model.steering.draws_attributes:
        return np.full((len(indices), len(known)), MISSING, np.float32)
    rows = model.denoiser.attribute_rows.cpu().numpy()  # with the label first

    def drawn(index: int, label: int) -> np.ndarray:
        fixed = np.append(np.float32(label), asked_positions(known, values_in_turn(asked, index)))
        return one_of(likeliest_rows(rows, fixed), seed, index)[1:]

    return np.stack([drawn(index, label) for index, label in zip(indices, labels, strict=True)])


@dataclass
class Steering:
    encoder: TextEncoder | None = None
    cases: Examples | None = None
    """While a model is measured: examples, as pixels, whose conditions stand in for those that are not asked for."""
    takes_turns: bool = False
    """Samples take the cases in turn, with their classes. With images they always do."""
    draws_attributes: bool = True
    """If false, samples are told no attributes."""

    @cached_property
    def cases_by_label(self) -> dict[int, np.ndarray]:
        assert self.cases
        return members(self.cases.labels)

    def chosen_cases(self, indices: Sequence[int], seed: int, labels: Sequence[int]) -> np.ndarray:
        """For each sample, an example of its class."""
        assert self.cases
        every = np.arange(len(self.cases))
        groups = (self.cases_by_label.get(label, every) for label in labels)
        return np.array([one_of(group, seed, index) for index, group in zip(indices, groups, strict=True)])

    def columns(
        self,
        model: "Pipeline",
        indices: Sequence[int],
        seed: int,
        label: "Labels" = None,
        prompt: Prompts = None,
        attributes: Mapping[str, object] | None = None,
    ) -> dict[str, Tensor]:
        """With a row for each sample."""
        config, device, labels = model.config, model.device, model.labels_of(indices, label)
        options, columns = config.condition, {"label": torch.tensor(labels, device=device)}
        if self.cases:
            in_turn = options.takes_image or self.takes_turns
            chosen = np.array(indices) % len(self.cases) if in_turn else self.chosen_cases(indices, seed, labels)
            own = fixed_columns(config, self.cases, chosen, device)
            columns = own if in_turn and label is None else own | columns
        check_told(config, prompt, attributes)
        if options.columns and (attributes or "attributes" not in columns):
            columns["attributes"] = torch.from_numpy(attributes_of(model, indices, seed, labels, attributes)).to(device)
        if prompt is not None and not self.encoder:
            raise UserError(TAKES_NO_PROMPT)
        if prompt and self.encoder:
            columns["tokens"] = self.encoder.encoded(prompts_of(indices, prompt)).to(device)
        elif options.token_width and "tokens" not in columns:
            columns["tokens"] = torch.zeros(len(indices), 1, options.token_width, device=device)
        return columns

    def condition(
        self,
        model: "Pipeline",
        indices: Sequence[int],
        seed: int,
        label: "Labels" = None,
        prompt: Prompts = None,
        attributes: Mapping[str, object] | None = None,
        image: Tensor | None = None,
    ) -> Condition:
        """`image` is a `sampling_image`, with a row for each sample. Without it, the cases give theirs."""
        config, columns = model.config, self.columns(model, indices, seed, label, prompt, attributes)
        if config.condition.takes_image and image is None:
            if not self.cases:
                raise UserError(NEEDS_INPUT)
            image = sampling_image(config, model.codec, *inputs_of(config, model.codec.stride, self.cases, columns))
        return condition_of(config, model.classes, columns, image)
