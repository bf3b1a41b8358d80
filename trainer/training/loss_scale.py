"""Keeps fp16 gradients within range, by the rule of torch's GradScaler, inside the compiled update."""

from typing import Any

import torch
from torch import Tensor, nn

FIRST_SCALE, STEPS_TO_DOUBLE = 2.0**16, 2000


class LossScale(nn.Module):
    """What the loss is multiplied by before the backward pass. Unless it is `dynamic`, that is 1."""

    scale: Tensor
    finite_in_a_row: Tensor

    def __init__(self, dynamic: bool) -> None:
        super().__init__()
        self.dynamic = dynamic
        self.register_buffer("scale", torch.tensor(FIRST_SCALE if dynamic else 1.0))
        self.register_buffer("finite_in_a_row", torch.tensor(0))

    def update(self, is_finite: Tensor) -> None:
        if self.dynamic:
            count = (self.finite_in_a_row + 1) * is_finite
            self.scale *= torch.where(is_finite, torch.where(count >= STEPS_TO_DOUBLE, 2.0, 1.0), 0.5)
            self.finite_in_a_row.copy_(count % STEPS_TO_DOUBLE)

    def stored(self) -> dict[str, Any] | None:
        return {"scale": self.scale.item(), "_growth_tracker": self.finite_in_a_row.item()} if self.dynamic else None

    def load(self, stored: dict[str, Any] | None) -> None:
        if self.dynamic and stored:
            self.scale.fill_(stored["scale"])
            self.finite_in_a_row.fill_(stored["_growth_tracker"])
