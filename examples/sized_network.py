"""A network with its own sizes, checks and optimizer groups: python examples/sized_network.py photos/

From the command: imago train --model.target examples.sized_network:Flat
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import trainer


class Flat(trainer.Network):
    """Dilated convolutions on 2×2 patches, at one resolution."""

    @classmethod
    def sizes(cls, height, width, options):
        small, large = {"widths": [48], "depth": 3, "patch": 2}, {"widths": [128], "depth": 6, "patch": 2}
        return [trainer.Size(small), trainer.Size(large, images_seen=200_000, distinct_images=1000)]

    @classmethod
    def side_multiple(cls, options):
        return options.get("patch", 2)

    @classmethod
    def check(cls, options):
        if len(options.get("widths", [])) > 1:
            raise trainer.UserError("Flat has one width")

    def __init__(self, inputs, outputs, conditions, widths, depth, patch, dropout):
        super().__init__()
        (width,), dilations = widths, [2 ** (index % 3) for index in range(depth)]
        self.first = nn.Conv2d(inputs, width, patch, stride=patch)
        self.context = nn.Linear(1 + conditions, width)
        self.hidden = nn.ModuleList(nn.Conv2d(width, width, 3, padding=each, dilation=each) for each in dilations)
        self.dropout = nn.Dropout(dropout)
        self.last = nn.ConvTranspose2d(width, outputs, patch, stride=patch)

    def adam_layers(self):
        return self.first, self.context, self.last

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        context = self.context(torch.cat([time[:, None] / 300, condition], dim=1))[:, :, None, None]
        h = self.first(x)
        for layer in self.hidden:
            h = h + layer(self.dropout(F.silu(h + context)))
        return self.last(h)


if __name__ == "__main__":
    model = trainer.fit(sys.argv[1], network=Flat, size=32, minutes=2, out="runs/flat")
    model.sample(16).grid().save("flat.png")
