"""The U-Net of "Intro to Diffusion Model" (DZ, 2023): 35,705,347 parameters at widths 64, 128, 256, 512."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import UserError
from trainer.models.layers import ConditionEmbedding, sinusoids
from trainer.models.network import Network, Options, Size

GROUPS, HEADS, HEAD_WIDTH = 4, 4, 32
MULTIPLIERS = (1, 2, 4, 8)


class StandardisedConv(nn.Conv2d):
    """Weight standardisation (Qiao et al. 2019)."""

    def forward(self, x: Tensor) -> Tensor:
        filters = self.weight.permute(0, 2, 3, 1)  # a view in channels_last
        weight = F.layer_norm(filters, filters.shape[1:]).permute(0, 3, 1, 2)
        return F.conv2d(x, weight, self.bias, padding=1)


def unit(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(StandardisedConv(inputs, outputs, 3), nn.GroupNorm(GROUPS, outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, embedding_width: int, dropout: float) -> None:
        super().__init__()
        self.modulation = nn.Linear(embedding_width, 2 * outputs)
        self.first, self.second = unit(inputs, outputs), unit(outputs, outputs)
        self.dropout = nn.Dropout(dropout)
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, dim=1)
        h = self.dropout(F.silu(self.first(x) * (1 + scale) + shift))
        return F.silu(self.second(h)) + self.shortcut(x)


class Attention(nn.Module):
    """Residual attention: full, or linear in the number of pixels (Shen et al. 2018)."""

    def __init__(self, width: int, linear: bool) -> None:
        super().__init__()
        self.linear = linear
        self.norm = nn.GroupNorm(1, width)
        self.qkv = nn.Linear(width, 3 * HEADS * HEAD_WIDTH, bias=False)  # on channels_last, a 1×1 convolution
        self.out = nn.Linear(HEADS * HEAD_WIDTH, width)
        self.out_norm = nn.GroupNorm(1, width) if linear else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(x).permute(0, 2, 3, 1)
        q, k, v = (
            self.qkv(pixels.flatten(1, 2)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )  # (B, heads, N, D)
        if self.linear:
            attended = q.softmax(-1) @ (k.softmax(-2).mT @ v * HEAD_WIDTH**-0.5)
        else:
            attended = F.scaled_dot_product_attention(q, k, v)
        return x + self.out_norm(self.out(attended.transpose(1, 2).flatten(2)).view_as(pixels).permute(0, 3, 1, 2))


class Level(nn.Module):
    def __init__(self, inputs: int, width: int, embedding_width: int, dropout: float, resample: nn.Module) -> None:
        super().__init__()
        self.first = Block(inputs, width, embedding_width, dropout)
        self.second = Block(inputs, width, embedding_width, dropout)
        self.attention = Attention(width, linear=True)
        self.resample = resample


class Down(Level):
    def forward(self, x: Tensor, embedding: Tensor, skips: list[Tensor]) -> Tensor:
        skips.append(self.first(x, embedding))
        skips.append(self.attention(self.second(skips[-1], embedding)))
        return self.resample(skips[-1])


class Up(Level):
    def forward(self, x: Tensor, embedding: Tensor, skips: list[Tensor]) -> Tensor:
        x = self.first(torch.cat([x, skips.pop()], dim=1), embedding)
        x = self.second(torch.cat([x, skips.pop()], dim=1), embedding)
        return self.resample(self.attention(x))


class BlogUNet(Network):
    @classmethod
    def sizes(cls, height: int, width: int, options: Options) -> list[Size]:
        return [Size({"widths": [min(height, width) * multiplier for multiplier in MULTIPLIERS]})]

    @classmethod
    def side_multiple(cls, options: Options) -> int:
        return 2 ** (len(options.get("widths", MULTIPLIERS)) - 1)

    @classmethod
    def check(cls, options: Options) -> None:
        if any(width % GROUPS for width in options.get("widths", ())):
            raise UserError(f"each of --model.widths must be a multiple of {GROUPS} for the blog network")

    def adam_layers(self) -> Iterable[nn.Module]:
        return self.stem, self.head, *(block.modulation for block in self.modules() if isinstance(block, Block))

    def __init__(self, inputs: int, outputs: int, conditions: int, widths: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.dim, bottom = widths[0], widths[-1]
        embedding_width = 4 * self.dim
        shared = embedding_width, dropout
        self.time = nn.Sequential(
            nn.Linear(self.dim, embedding_width), nn.GELU(), nn.Linear(embedding_width, embedding_width)
        )
        self.condition = ConditionEmbedding(conditions, embedding_width)
        self.stem = nn.Conv2d(inputs, self.dim, 1)
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for level, (narrow, wide) in enumerate(pairwise([self.dim, *widths])):
            # Space-to-depth and a 1×1 convolution are together a 2×2 convolution of stride 2.
            shrink = nn.Conv2d(narrow, wide, 2, 2) if level < len(widths) - 1 else nn.Conv2d(narrow, wide, 3, padding=1)
            enlarge = nn.Upsample(scale_factor=2) if level > 0 else nn.Identity()
            self.down.append(Down(narrow, narrow, *shared, shrink))
            self.up.insert(
                0, Up(wide + narrow, wide, *shared, nn.Sequential(enlarge, nn.Conv2d(wide, narrow, 3, 1, 1)))
            )
        self.middle_first, self.middle_second = Block(bottom, bottom, *shared), Block(bottom, bottom, *shared)
        self.middle_attention = Attention(bottom, linear=False)
        self.last = Block(2 * self.dim, self.dim, *shared)
        self.head = nn.Conv2d(self.dim, outputs, 1)

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        embedding = F.silu(self.condition(self.time(sinusoids(time, self.dim, highest=1, lowest=1e-4)), condition))
        x = stem = self.stem(x)
        skips: list[Tensor] = []
        for level in self.down:
            x = level(x, embedding, skips)
        x = self.middle_second(self.middle_attention(self.middle_first(x, embedding)), embedding)
        for level in self.up:
            x = level(x, embedding, skips)
        return self.head(self.last(torch.cat([x, stem], dim=1), embedding))
