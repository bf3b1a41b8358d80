"""Attributes as tokens, one for each column."""

import torch
from torch import Tensor, nn


class AttributeTokens(nn.Module):
    """Summed into one vector, attributes are learned as the combinations that the data has. As tokens they stay apart.

    `codes` has a fixed random row for each entry of the vector, and `columns` says which entries each column has.
    """

    codes: Tensor
    columns: Tensor

    def __init__(self, codes: Tensor, columns: Tensor) -> None:
        super().__init__()
        self.register_buffer("codes", codes)
        self.register_buffer("columns", columns, persistent=False)

    def forward(self, vector: Tensor, text: Tensor | None) -> tuple[Tensor, Tensor]:
        """The vector without the attributes, and their tokens before any of the text."""
        tokens = (vector[:, None] * self.columns) @ self.codes
        return vector * (1 - self.columns.sum(dim=0)), tokens if text is None else torch.cat([tokens, text], dim=1)
