"""How true the samples of a model that is given an image are to the real ones."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from trainer.data.batches import to_pixels
from trainer.data.degradation import enlarged
from trainer.data.sheets import sheet
from trainer.evaluation.features import as_rgb
from trainer.sampling.conditions import fixed_columns, inputs_of
from trainer.sampling.pipeline import Pipeline

SSIM_WINDOW, SSIM_SIGMA = 11, 1.5
LEAST_ERROR = 1e-10  # so that a perfect sample scores 100 dB


def psnr(samples: Tensor, truths: Tensor) -> Tensor:
    """For each image, in dB. Both are (B, C, H, W) from 0 to 1."""
    return -10 * (samples - truths).square().mean(dim=(1, 2, 3)).clamp(min=LEAST_ERROR).log10()


def ssim(samples: Tensor, truths: Tensor) -> Tensor:
    """Wang et al. 2004, equation 13, averaged over the channels and over the windows that fit."""
    side = min(SSIM_WINDOW, *samples.shape[2:])
    bell = (-((torch.arange(side) - (side - 1) / 2) ** 2) / (2 * SSIM_SIGMA**2)).softmax(0).double()

    def mean(images: Tensor) -> Tensor:
        return F.conv2d(F.conv2d(images, bell.view(1, 1, -1, 1)), bell.view(1, 1, 1, -1))

    x, y = (each.double().flatten(0, 1)[:, None] for each in (samples, truths))
    product, squares = mean(x) * mean(y), mean(x) ** 2 + mean(y) ** 2
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (mean(x * y) - product) + 0.03**2) / (mean(x**2 + y**2) - squares + 0.03**2)
    return (luminance * structure).view(len(samples), -1).mean(dim=1)


def scores(samples: np.ndarray, truths: np.ndarray) -> np.ndarray:
    """(N, 2): the PSNR and the SSIM of levels from 0 to 255."""
    ours, real = (
        torch.from_numpy(np.asarray(each, np.float32)).permute(0, 3, 1, 2) / 255 for each in (samples, truths)
    )
    return torch.stack([psnr(ours, real), ssim(ours, real).float()], dim=1).numpy()


def input_levels(model: Pipeline, indices: np.ndarray, is_smooth: bool) -> np.ndarray:
    """What these of the model's cases give it, at the size of its samples. Holes are grey."""
    cases = model.steering.cases
    assert cases
    config, factor = model.config, model.config.condition.upscale
    columns = fixed_columns(config, cases, indices % len(cases), torch.device("cpu"))
    pixels, masks = inputs_of(config, model.codec.stride, cases, columns)
    if factor:
        pixels = enlarged(pixels, factor) if is_smooth else F.interpolate(pixels, scale_factor=factor)
    return to_pixels(pixels if masks is None else pixels * (1 - masks), keeps_depth=bool(config.dataset.range))


def pair_sheet(model: Pipeline, indices: np.ndarray, samples: np.ndarray) -> Image:
    """A column for each of these cases. `samples` has a row of them, or several."""
    cases = model.steering.cases
    assert cases
    rows = [input_levels(model, indices, is_smooth=False), samples, cases.gather(indices).numpy()]
    titles = ["input", *["sample"] * (len(samples) // len(indices)), "truth"]
    captions = [title if column == 0 else "" for title in titles for column in range(len(indices))]
    return sheet(torch.cat([*map(as_rgb, rows)]).permute(0, 2, 3, 1).numpy(), len(indices), captions)
