"""The default network: a lean U-Net that spends its arithmetic on few, well-shaped convolutions."""

from collections.abc import Iterable, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.layers import CrossAttention, Embedding, SelfAttention, Text, TextEmbedding, normalised, zeroed
from trainer.models.network import Network, Options, Size, level_widths, levels_for

ATTENTION_HEAD_WIDTH = 32
# Widths, depth and levels with attention; then the images seen, and the different images, that earn them.
LADDER = (
    ((32, 48, 64, 64), 1, 1, 0, 0),
    ((48, 48, 64, 96), 1, 1, 1e4, 0),
    ((64, 96, 128, 128), 1, 2, 4e4, 0),
    ((96, 128, 192, 256), 1, 2, 2.5e5, 500),
    ((128, 192, 256, 384), 2, 2, 2e6, 3_000),
    ((192, 256, 384, 512), 2, 2, 1e7, 20_000),
    ((256, 384, 512, 768), 3, 2, 5e7, 100_000),
)


def pixel_norm(x: Tensor) -> Tensor:
    # In channels_last both permutations are views.
    return normalised(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Block(nn.Module):
    def __init__(self, width: int, embedding_width: int, dropout: float, attend: bool, reads: bool) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.modulation = zeroed(nn.Linear(embedding_width, 2 * width))
        self.dropout = nn.Dropout(dropout)
        self.second = zeroed(nn.Conv2d(width, width, 3, padding=1, bias=False))
        self.attention = SelfAttention(width, ATTENTION_HEAD_WIDTH) if attend else None
        self.reading = CrossAttention(width, embedding_width, ATTENTION_HEAD_WIDTH) if reads else None

    def forward(self, x: Tensor, embedding: Tensor, text: Text | None) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, dim=1)
        h = self.first(pixel_norm(x))
        x = x + self.second(self.dropout(F.silu(h * (1 + scale) + shift)))
        if self.attention is None and self.reading is None:
            return x
        pixels = x.permute(0, 2, 3, 1)
        if self.attention is not None:
            pixels = pixels + self.attention(normalised(pixels.flatten(1, 2))).view_as(pixels)
        if self.reading is not None:
            pixels = pixels + self.reading(normalised(pixels.flatten(1, 2)), text).view_as(pixels)
        return pixels.permute(0, 3, 1, 2)


class Level(nn.Module):
    """One resolution: blocks on the way down, the levels below, and blocks on the way up."""

    def __init__(
        self, widths: Sequence[int], depth: int, embedding_width: int, dropout: float, attended: int, has_text: bool
    ) -> None:
        super().__init__()
        width, *lower = widths
        count = 2 * depth if lower else depth  # the lowest level has no way up
        attends, reads = len(widths) <= attended, has_text and len(widths) <= max(1, attended)
        blocks = [Block(width, embedding_width, dropout, attends, reads) for _ in range(count)]
        self.down, self.up = nn.ModuleList(blocks[:depth]), nn.ModuleList(blocks[depth:])
        self.below = Level(lower, depth, embedding_width, dropout, attended, has_text) if lower else None
        if lower:
            self.shrink = nn.Conv2d(width, lower[0], 2, stride=2)
            self.grow = nn.ConvTranspose2d(lower[0], width, 2, stride=2)

    def forward(self, x: Tensor, embedding: Tensor, text: Text | None) -> Tensor:
        for block in self.down:
            x = block(x, embedding, text)
        if self.below is not None:
            x = x + self.grow(self.below(self.shrink(x), embedding, text))
        for block in self.up:
            x = block(x, embedding, text)
        return x


class UNet(Network):
    """Works on patches, with attention at the `attended` lowest levels. It pads, so it takes any size."""

    WEIGHTS_PER_LEVEL = 48  # four 3×3 convolutions, and a third more besides

    @classmethod
    def sizes(cls, height: int, width: int, options: Options) -> list[Size]:
        patch = options.get("patch", 2 if min(height, width) >= 24 else 1)
        levels = levels_for(min(height, width) // patch)
        return [
            Size(
                {"widths": level_widths(widths, levels), "depth": depth, "patch": patch, "attended": attended},
                seen,
                images,
            )
            for widths, depth, attended, seen, images in LADDER
        ]

    def adam_layers(self) -> Iterable[nn.Module]:
        modulations = [block.modulation for block in self.modules() if isinstance(block, Block)]
        return self.embedding, self.stem, self.head_gain, self.head, *modulations, *filter(None, [self.text])

    def __init__(
        self,
        inputs: int,
        outputs: int,
        conditions: int,
        widths: Sequence[int],
        depth: int,
        patch: int,
        dropout: float,
        attended: int,
        token_width: int | None = None,
    ) -> None:
        super().__init__()
        self.patch, self.stride = patch, patch * 2 ** (len(widths) - 1)
        self.embedding = Embedding(widths[-1], conditions)
        self.stem = nn.Conv2d(inputs, widths[0], patch + 2, stride=patch, padding=1)
        self.levels = Level(widths, depth, widths[-1], dropout, attended, has_text=bool(token_width))
        self.head_gain = zeroed(nn.Linear(widths[-1], widths[0]))
        self.head = zeroed(nn.Conv2d(widths[0], outputs * patch**2, 3, padding=1))
        self.text = TextEmbedding(token_width, widths[-1]) if token_width else None

    def forward(self, x: Tensor, time: Tensor, condition: Tensor, tokens: Tensor | None = None) -> Tensor:
        height, width = x.shape[-2:]
        text = self.text(tokens) if self.text else None
        embedding = self.embedding(time, condition, text and text.summary)
        h = self.levels(self.stem(F.pad(x, (0, -width % self.stride, 0, -height % self.stride))), embedding, text)
        h = h * (1 + self.head_gain(embedding)[:, :, None, None])
        return F.pixel_shuffle(self.head(h), self.patch)[..., :height, :width]
