"""What each sample is told: what the user asks for, and otherwise what the data has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from trainer.data.attributes import asked_positions, likeliest_rows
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
    fixed = asked_positions(model.config.condition.attributes, asked or {})
    rows = model.denoiser.attribute_rows.cpu().numpy()  # with the label first
    by_label = {label: likeliest_rows(rows, np.append(np.float32(label), fixed)) for label in set(labels)}
    return np.stack([one_of(by_label[label], seed, index)[1:] for index, label in zip(indices, labels, strict=True)])


@dataclass
class Steering:
    encoder: TextEncoder | None = None
    cases: Examples | None = None
    """While a model is measured: examples, as pixels, whose conditions stand in for those that are not asked for."""
    takes_turns: bool = False
    """Samples take the cases in turn, with their classes. With images they always do."""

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

    def tells_anything(self, model: "Pipeline", prompt: Prompts) -> bool:
        """Besides an image."""
        options = model.config.condition
        return bool(model.classes or options.columns or (options.text and (prompt or self.cases)))

    def condition(
        self,
        model: "Pipeline",
        indices: Sequence[int],
        seed: int,
        label: "Labels" = None,
        prompt: Prompts = None,
        attributes: Mapping[str, object] | None = None,
        pixels: Tensor | None = None,
        masks: Tensor | None = None,
    ) -> Condition:
        """`pixels`, in [-1, 1], and `masks`, of 0 and 1, have a row for each sample of a model that takes an image."""
        config, device, labels = model.config, model.device, model.labels_of(indices, label)
        options, columns = config.condition, {"label": torch.tensor(labels, device=device)}
        if self.cases:
            takes_input = options.takes_image and pixels is None
            in_turn = takes_input or self.takes_turns
            chosen = np.array(indices) % len(self.cases) if in_turn else self.chosen_cases(indices, seed, labels)
            own = fixed_columns(config, self.cases, chosen, device)
            columns = own if in_turn and label is None else own | columns
            if takes_input:
                pixels, masks = inputs_of(config, model.codec.stride, self.cases, own)
        asked_positions(options.attributes, attributes or {})  # which refuses them for a model that has none
        if options.columns and (attributes or "attributes" not in columns):
            columns["attributes"] = torch.from_numpy(attributes_of(model, indices, seed, labels, attributes)).to(device)
        if prompt is not None and not (options.text and self.encoder):
            raise UserError("this model was trained without --condition.text, so it takes no prompt")
        if prompt and self.encoder:
            columns["tokens"] = self.encoder.encoded(prompts_of(indices, prompt)).to(device)
        elif options.token_width and "tokens" not in columns:
            columns["tokens"] = torch.zeros(len(indices), 1, options.token_width, device=device)
        if not options.takes_image:
            return condition_of(config, model.classes, columns)
        if pixels is None:
            raise UserError("this model works on an image, so it needs --input, or `input=` in Python")
        if options.inpaint and masks is None:
            raise UserError("this model fills holes, so it needs --mask, or `mask=` in Python")
        image = sampling_image(config, model.codec, pixels, masks if options.inpaint else None)
        return condition_of(config, model.classes, columns, image)
