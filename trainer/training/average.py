"""The average of the weights that samples come from."""

from copy import deepcopy

import torch
from ema_pytorch import KarrasEMA
from torch import Tensor, nn


class WeightAverage(KarrasEMA):
    """The power-function average of Karras et al. 2024. `length` is its width, as a share of the steps so far."""

    def __init__(self, model: nn.Module, length: float) -> None:
        # Left to copy the model itself, KarrasEMA answers a failure with exit(0).
        super().__init__(model, sigma_rel=length, ema_model=deepcopy(model).eval(), update_every=1)
        self.step: Tensor = self.step.to(next(model.parameters()).device)
        # Attention masks hold infinities, which have no average.
        finite = [name for name, buffer in self.get_buffers_iter(model) if not buffer.isinf().any()]
        names = [name.rpartition(".") for name in (*dict(self.get_params_iter(model)), *finite)]
        # By owner and name, since a module may replace its buffer, and a walk at every step would be slow.
        self.places = [
            [(each.get_submodule(owner), name) for owner, _, name in names] for each in (self.ema_model, model)
        ]

    @torch.no_grad()
    def update(self, is_updated: Tensor) -> None:
        """KarrasEMA's own takes a launch for each tensor, and reads its count from the device."""
        self.step += is_updated
        share = -((1 + self.gamma) * (-1 / (self.step + 1)).log1p()).expm1()  # 1 − β, without cancellation
        averaged, current = ([getattr(owner, name) for owner, name in places] for places in self.places)
        changes = torch._foreach_sub(current, averaged)
        torch._foreach_mul_(changes, torch.where(self.step > 1, share, 1) * is_updated)
        torch._foreach_add_(averaged, changes)
