"""From a step's draws to what the objective is given, on the device."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from trainer import hardware
from trainer.config.run import Plan
from trainer.data.augmentation import augmented, whole_shifts
from trainer.data.batches import Examples
from trainer.data.order import Purpose, derived_seed
from trainer.data.stream import Draws
from trainer.sampling.pipeline import condition_of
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

    def prepared(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """The clean images and their conditions."""
        plan, amounts = self.plan, None
        clean = self.examples.clean(draws.columns["image"], draws.flip)
        # Compiled, it changes nothing at a chance of 0, and so needs no second graph when the chance rises.
        if plan.diffusion.augment and (torch.compiler.is_compiling() or self.is_augmenting):
            amounts = draws.amounts * (draws.amount_draws < self.chance)
            if plan.model.autoencoder and plan.diffusion.is_steered:
                amounts = whole_shifts(amounts, *clean.shape[2:])
            clean = augmented(clean, amounts)
        labels = draws.columns["label"].masked_fill(draws.hides_label, -1)
        return clean, condition_of(plan, self.classes, labels, amounts)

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
