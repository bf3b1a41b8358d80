"""A diffusion transformer with adaLN-Zero blocks (Peebles and Xie 2023)."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.errors import UserError
from trainer.models.layers import (
    CrossAttention,
    Embedding,
    SelfAttention,
    Text,
    TextEmbedding,
    normalised,
    sinusoids,
    zeroed,
)
from trainer.models.network import Network, Options, Size

ATTENTION_HEAD_WIDTH = 64


class Block(nn.Module):
    def __init__(self, width: int, dropout: float, has_text: bool) -> None:
        super().__init__()
        self.modulation = zeroed(nn.Linear(width, 6 * width))
        self.attention = SelfAttention(width, ATTENTION_HEAD_WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(dropout), zeroed(nn.Linear(4 * width, width))
        )
        self.reading = CrossAttention(width, width, ATTENTION_HEAD_WIDTH) if has_text else None

    def forward(self, tokens: Tensor, embedding: Tensor, text: Text | None) -> Tensor:
        if self.reading is not None:
            tokens = tokens + self.reading(normalised(tokens), text)
        # The branches start at zero here, not their gates: Muon takes full-sized steps even behind a closed gate.
        modulations = self.modulation(embedding)[:, None].chunk(2, dim=-1)
        for branch, modulation in zip((self.attention, self.mlp), modulations, strict=True):
            scale, shift, gate = modulation.chunk(3, dim=-1)
            tokens = tokens + (1 + gate) * branch(normalised(tokens) * (1 + scale) + shift)
        return tokens


def positions(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """Fixed, so that one set of weights serves any image size."""
    row, column = torch.cartesian_prod(torch.arange(rows, device=device), torch.arange(columns, device=device)).T
    table = torch.cat([sinusoids(index.float(), width // 2, highest=1.5, lowest=0.01) for index in (row, column)], 1)
    return F.pad(table, (0, width - table.shape[1]))


class Transformer(Network):
    WEIGHTS_PER_LEVEL = 12

    @classmethod
    def sizes(cls, height: int, width: int, options: Options) -> list[Size]:
        patch = math.gcd(height, width, max(2, min(height, width) // 16))
        return [Size({"widths": [384], "depth": 12, "patch": patch})]

    @classmethod
    def side_multiple(cls, options: Options) -> int:
        return options.get("patch", 1)

    @classmethod
    def check(cls, options: Options) -> None:
        if len(options.get("widths", ())) > 1:
            raise UserError("a transformer has one width, so --model.widths takes one number")

    def adam_layers(self) -> Iterable[nn.Module]:
        modulations = [block.modulation for block in self.modules() if isinstance(block, Block)]
        return self.embedding, self.stem, self.head_modulation, self.head, *modulations, *filter(None, [self.text])

    def __init__(
        self,
        inputs: int,
        outputs: int,
        conditions: int,
        widths: Sequence[int],
        depth: int,
        patch: int,
        dropout: float,
        checkpointing: bool,
        token_width: int | None = None,
    ) -> None:
        super().__init__()
        self.patch, self.checkpointing, (width,) = patch, checkpointing, widths
        self.embedding = Embedding(width, conditions)
        self.stem = nn.Conv2d(inputs, width, patch, stride=patch)
        self.blocks = nn.ModuleList(Block(width, dropout, bool(token_width)) for _ in range(depth))
        self.head_modulation = zeroed(nn.Linear(width, 2 * width))
        self.head = zeroed(nn.Linear(width, outputs * patch**2))
        self.text = TextEmbedding(token_width, width) if token_width else None

    def forward(self, x: Tensor, time: Tensor, condition: Tensor, tokens: Tensor | None = None) -> Tensor:
        text = self.text(tokens) if self.text else None
        embedding = self.embedding(time, condition, text and text.summary)
        patches = self.stem(x)
        _, width, rows, columns = patches.shape
        h = patches.flatten(2).mT + positions(rows, columns, width, x.device)  # (B, N, width)
        for block in self.blocks:
            if self.checkpointing and self.training:
                h = checkpoint(block, h, embedding, text, use_reentrant=False)
            else:
                h = block(h, embedding, text)
        scale, shift = self.head_modulation(embedding)[:, None].chunk(2, dim=-1)
        output = self.head(normalised(h) * (1 + scale) + shift)
        return F.pixel_shuffle(output.mT.unflatten(2, (rows, columns)), self.patch)
