"""Non-leaking augmentation (Karras et al. 2022, appendix F.2).

The network is told how each image was changed, and sampling asks for no change, so none shows in the samples.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Zoom, stretch, turn, two shifts and an upside-down flip.
AUGMENTATIONS = 6
SCALE_OCTAVES, TURN_RADIANS, SHIFT_SHARE = 0.2, 0.3, 0.1


def draw_augmentations(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Amounts and uniform draws, each (count, AUGMENTATIONS). An amount applies where its draw is under the chance."""
    amounts = random.standard_normal((count, AUGMENTATIONS), dtype=np.float32)
    amounts[:, -1] = 1
    return amounts, random.random(amounts.shape).astype(np.float32)  # Apple's GPU has no float64


def whole_shifts(amounts: Tensor, height: int, width: int) -> Tensor:
    """The part that suits latents. Only moved by whole cells are they still those of the changed image."""
    _, _, _, right, down, _ = amounts.unbind(1)
    shifts = [
        (amount * cells).round() / cells
        for amount, cells in ((right, SHIFT_SHARE * width), (down, SHIFT_SHARE * height))
    ]
    return F.pad(torch.stack(shifts, dim=1), (3, 1))


def augmented(images: Tensor, amounts: Tensor) -> Tensor:
    if images.is_mps:  # where not every torch has bicubic sampling
        return augmented(images.cpu(), amounts.cpu()).to(images.device)
    zoom, stretch, turn, right, down, flip = amounts.unbind(1)
    aspect = images.shape[2] / images.shape[3]
    x_scale = (math.log(2) * SCALE_OCTAVES * (zoom + stretch)).exp()
    y_scale = (math.log(2) * SCALE_OCTAVES * (zoom - stretch)).exp() * (1 - 2 * flip)
    cos, sin = (TURN_RADIANS * turn).cos(), (TURN_RADIANS * turn).sin()
    entries = [
        *(x_scale * cos, -x_scale * sin * aspect, 2 * SHIFT_SHARE * right),
        *(y_scale * sin / aspect, y_scale * cos, 2 * SHIFT_SHARE * down),
    ]
    grid = F.affine_grid(torch.stack(entries, dim=1).view(-1, 2, 3), list(images.shape), align_corners=False)
    warped = F.grid_sample(images, grid, mode="bicubic", padding_mode="border", align_corners=False)
    return torch.where(amounts.any(dim=1).view(-1, 1, 1, 1), warped, images)
