"""The inputs that an upscaler and an inpainting model make from their own images. All are (B, C, H, W)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPES = 4
MASK_DRAWS = 2 + 6 * SHAPES
INVERTED_SHARE = 0.15  # so that a model also learns to continue a picture outwards


def shrunk(images: Tensor, factor: int) -> Tensor:
    """As Pillow's bicubic filter does it."""
    size = [side // factor for side in images.shape[2:]]
    return F.interpolate(images, size, mode="bicubic", antialias=True).clamp(-1, 1)


def enlarged(images: Tensor, factor: int) -> Tensor:
    return F.interpolate(images, [side * factor for side in images.shape[2:]], mode="bicubic").clamp(-1, 1)


def random_masks(draws: Tensor, height: int, width: int) -> Tensor:
    """1 in the holes: up to four turned boxes and ellipses, from strokes to half the image. `draws` are uniform."""
    count, inverts = draws[:, 0, None, None, None], draws[:, 1, None, None, None] < INVERTED_SHARE
    top, left, length, breadth, turn, kind = draws[:, 2:].unflatten(1, (6, SHAPES, 1, 1)).unbind(1)
    y = (torch.arange(height, device=draws.device)[:, None] + 0.5) / height - top
    x = (torch.arange(width, device=draws.device) + 0.5) / width - left
    angle = math.pi * turn * (kind > 0.4)  # people mostly mark upright boxes
    along = (x * angle.cos() + y * angle.sin()).abs() / (0.1 + 0.45 * length)
    across = (y * angle.cos() - x * angle.sin()).abs() / (0.03 + 0.35 * breadth**2)
    distance = torch.where(kind > 0.7, torch.hypot(along, across), torch.maximum(along, across))
    is_used = torch.arange(SHAPES, device=draws.device)[:, None, None] <= count * SHAPES
    return (((distance < 1) & is_used).any(dim=1, keepdim=True) != inverts).float()


def with_holes(images: Tensor, masks: Tensor) -> Tensor:
    """What is known of each, and its mask as one more channel."""
    return torch.cat([images * (1 - masks), masks], dim=1)
