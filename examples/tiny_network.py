"""Your own network: imago train --model.target examples.tiny_network:Tiny --model.options '{"width": 64}'"""

import torch
from torch import Tensor, nn


class Tiny(nn.Module):
    def __init__(self, inputs: int, outputs: int, conditions: int, width: int = 32) -> None:
        super().__init__()
        self.first = nn.Conv2d(inputs, width, 5, padding=2)
        self.context = nn.Linear(1 + conditions, width)
        self.rest = nn.Sequential(nn.SiLU(), nn.Dropout(0.1), nn.Conv2d(width, outputs, 5, padding=2))

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        context = self.context(torch.cat([time[:, None] / 1000, condition], dim=1))
        return self.rest(self.first(x) + context[:, :, None, None])
