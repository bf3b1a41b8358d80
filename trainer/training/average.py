"""The average of the weights that samples come from."""

from copy import deepcopy

import torch
from ema_pytorch import KarrasEMA
from torch import nn


class WeightAverage(KarrasEMA):
    """The power-function average of Karras et al. 2024. `length` is its width, as a share of the steps so far."""

    def __init__(self, model: nn.Module, length: float) -> None:
        # Left to copy the model itself, KarrasEMA answers a failure with exit(0).
        super().__init__(model, sigma_rel=length, ema_model=deepcopy(model).eval(), update_every=1)
        self.buffer_names -= {name for name, buffer in model.named_buffers() if buffer.isinf().any()}  # attention masks

    @torch.no_grad()
    def update_moving_average(self, average: nn.Module, model: nn.Module) -> None:
        """In one launch, where KarrasEMA takes one for each tensor."""
        averaged, current = (
            [tensor.data for _, tensor in (*self.get_params_iter(each), *self.get_buffers_iter(each))]
            for each in (average, model)
        )
        torch._foreach_lerp_(averaged, current, 1 - self.beta)

    def resume_after(self, updates: int) -> None:
        self.step.fill_(updates)
        self.initted.fill_(updates > 0)
