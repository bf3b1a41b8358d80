"""diffusers' UNet2DModel behind the call that every network here has."""

from typing import Any

from diffusers import UNet2DModel
from torch import Tensor, nn

from trainer.models.layers import ConditionEmbedding


class DiffusersUNet(nn.Module):
    def __init__(self, arguments: dict[str, Any], conditions: int, dropout: float) -> None:
        super().__init__()
        # With "identity", UNet2DModel adds its class_labels to its time embedding as they are.
        self.unet = UNet2DModel(**arguments, dropout=dropout, class_embed_type="identity")
        self.condition = ConditionEmbedding(conditions, self.unet.time_embedding.linear_2.out_features)

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        return self.unet(x, time, class_labels=self.condition(x.new_zeros(()), condition)).sample
