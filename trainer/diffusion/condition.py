"""What a denoiser is told besides the noise level."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map


class Parts(NamedTuple):
    vector: Tensor
    """(B, K): the class, the attributes and the augmentation. All zero for none."""
    image: Tensor | None = None
    """(B, C, H, W), aligned with what is diffused. For inpainting, its last channel is 1 in the holes."""
    tokens: Tensor | None = None
    """(B, T, D): a caption's features. Zeros are padding, and all zeros is no caption."""


Condition = Tensor | Parts
"""Without an image or text, it is the vector alone."""


def parts_of(condition: Condition) -> Parts:
    return condition if isinstance(condition, Parts) else Parts(condition)


def joined(vector: Tensor, image: Tensor | None = None, tokens: Tensor | None = None) -> Condition:
    return vector if image is None and tokens is None else Parts(vector, image, tokens)


def emptied(condition: Condition) -> Condition:
    """What guidance pushes away from. The image stays, since training never hides it."""
    vector, image, tokens = parts_of(condition)
    return joined(torch.zeros_like(vector), image, None if tokens is None else torch.zeros_like(tokens))


def is_empty(condition: Condition) -> bool:
    """Whether `emptied` would change nothing."""
    vector, _, tokens = parts_of(condition)
    return not (vector.any() or (tokens is not None and tokens.any()))


def concatenated(*conditions: Condition) -> Condition:
    return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts), *conditions)
