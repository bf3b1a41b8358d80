"""diffusers' UNet2DModel behind the call that every network here has."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from trainer.errors import UserError
from trainer.extras import import_diffusers
from trainer.models.layers import ConditionEmbedding
from trainer.models.network import Network, Options, Size, level_widths, levels_for

# Widths and depth, and the images seen and different images that earn them. The last is diffusers' training example.
LADDER = (
    ((32, 64, 64, 128), 1, 0, 0),
    ((64, 128, 128, 256), 2, 2e5, 0),
    ((128, 128, 256, 256, 512, 512), 2, 2e6, 3_000),
)


def unet_arguments(inputs: int, outputs: int, widths: Sequence[int], depth: int | None) -> dict[str, Any]:
    """The layout of diffusers' training example, with attention at the second-lowest level."""
    attention = ["Attn" if level == len(widths) - 2 else "" for level in range(len(widths))]
    return {
        "in_channels": inputs,
        "out_channels": outputs,
        "block_out_channels": list(widths),
        "layers_per_block": depth,
        "down_block_types": [f"{kind}DownBlock2D" for kind in attention],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(attention)],
    }


class DiffusersUNet(Network):
    @classmethod
    def sizes(cls, height: int, width: int, options: Options) -> list[Size]:
        levels = levels_for(min(height, width))
        while math.gcd(height, width) % 2 ** (levels - 1):  # UNet2DModel halves without padding
            levels -= 1
        return [
            Size({"widths": level_widths(widths, levels), "depth": depth}, seen, images)
            for widths, depth, seen, images in LADDER
        ]

    @classmethod
    def side_multiple(cls, options: Options) -> int:
        return 2 ** (len(options.get("widths", [0])) - 1)

    @classmethod
    def check(cls, options: Options) -> None:
        groups = options.get("norm_num_groups") or 32
        if any(width % groups for width in options.get("widths", ())):
            raise UserError(f"each of --model.widths must be a multiple of {groups} for the diffusers network")

    def adam_layers(self) -> Iterable[nn.Module]:
        return self.unet.time_embedding, self.unet.conv_in, self.unet.conv_out

    def __init__(
        self, inputs: int, outputs: int, conditions: int, widths: Sequence[int], depth: int, dropout: float, **more: Any
    ) -> None:
        super().__init__()
        arguments = unet_arguments(inputs, outputs, widths, depth) | more
        try:
            # With "identity", UNet2DModel adds its class_labels to its time embedding as they are.
            self.unet = import_diffusers().UNet2DModel(**arguments, dropout=dropout, class_embed_type="identity")
        except (TypeError, ValueError) as error:
            raise UserError(f"UNet2DModel refuses --model.options: {error}") from None
        self.condition = ConditionEmbedding(conditions, self.unet.time_embedding.linear_2.out_features)

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        return self.unet(x, time, class_labels=self.condition(x.new_zeros(()), condition)).sample
