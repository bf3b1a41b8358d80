"""From a step's draws to what the objective is given, on the device."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from trainer import hardware
from trainer.config.run import Plan
from trainer.data.attributes import MISSING
from trainer.data.augmentation import augmented, whole_shifts
from trainer.data.batches import Examples
from trainer.data.degradation import MASK_DRAWS
from trainer.data.order import Purpose, derived_seed
from trainer.data.stream import Draws
from trainer.diffusion.condition import Condition
from trainer.sampling.conditions import Columns, condition_of, training_image
from trainer.training.compiler import Compiler
from trainer.training.cuda_graphs import CudaGraphs
from trainer.training.learner import Pass
from trainer.training.objective import Batch


class Passes:
    """Makes one rank's `share` of each batch, in `count` parts."""

    def __init__(
        self,
        examples: Examples,
        plan: Plan,
        classes: tuple[str, ...],
        share: slice,
        count: int,
        device: torch.device,
        compiler: Compiler,
        graphs: CudaGraphs,
    ) -> None:
        self.examples, self.plan, self.classes, self.share, self.count = examples, plan, classes, share, count
        self.chance, self.is_augmenting = torch.zeros((), device=device), False
        self.prepare = graphs.replayed(compiler.function(self.prepared))

    def set_augmentation(self, chance: float) -> None:
        self.is_augmenting = chance > 0
        self.chance.fill_(chance)

    @property
    def uniforms(self) -> dict[str, int]:
        """The draws that the conditions need for each example."""
        options = self.plan.condition
        needed = {"mask_draws": MASK_DRAWS} if options.inpaint else {}
        if bool(self.classes) + bool(options.text) + len(options.columns) > 1:
            needed["hiding_draws"] = 2 + len(options.columns)
        return needed

    def prepared(self, draws: Draws) -> tuple[Tensor, Condition]:
        """The clean images and their conditions."""
        plan, amounts = self.plan, None
        clean = self.examples.clean(draws.columns["image"], draws.flip)
        paired = self.examples.clean_pair(draws.columns, draws.flip)
        # Compiled, it changes nothing at a chance of 0, and so needs no second graph when the chance rises.
        if plan.diffusion.augment and (torch.compiler.is_compiling() or self.is_augmenting):
            amounts = draws.amounts * (draws.amount_draws < self.chance)
            if plan.model.autoencoder and plan.diffusion.is_steered:
                amounts = whole_shifts(amounts, *clean.shape[2:])
            clean, paired = augmented(clean, amounts), None if paired is None else augmented(paired, amounts)
        image = training_image(plan, clean, paired, draws.columns)
        return clean, condition_of(plan, self.classes, self.partly_hidden(draws), image, amounts)

    def partly_hidden(self, draws: Draws) -> Columns:
        """Guidance needs examples of which nothing is told. Parts are also hidden alone, so any may be left out."""
        columns = dict(draws.columns)
        hidden = draws.hides_label[:, None].expand(-1, 2 + len(self.plan.condition.columns))
        if "hiding_draws" in columns:
            hidden = hidden | (columns["hiding_draws"] < self.plan.diffusion.label_dropout)
        columns["label"] = columns["label"].masked_fill(hidden[:, 0], -1)
        if "tokens" in columns:
            columns["tokens"] = columns["tokens"].masked_fill(hidden[:, 1, None, None], 0)
        if "attributes" in columns:
            columns["attributes"] = columns["attributes"].masked_fill(hidden[:, 2:], MISSING)
        return columns

    def of(self, draws: Draws, step: int) -> list[Pass]:
        clean, condition = self.prepare(draws)
        # Every rank draws the whole batch's noise, which costs less than a generator per image would.
        hardware.global_generator(clean.device).manual_seed(derived_seed(self.plan.seed, Purpose.NOISE, step))
        noise = torch.randn(self.plan.batch, *clean.shape[1:], device=clean.device)[self.share]
        whole = Batch(clean, noise, draws.quantile, condition, draws.columns, step), draws.dropout_key
        if self.count == 1:
            return [whole]
        return [part_of(whole, index, self.count) for index in range(self.count)]


def part_of(whole: Pass, index: int, count: int) -> Pass:
    return tree_map(lambda each: each.chunk(count)[index] if torch.is_tensor(each) else each, whole)
