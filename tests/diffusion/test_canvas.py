"""Windows and redrawing, against closed forms."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from trainer.diffusion.redrawing import levels_from, natural_variances, resampled, starting_sigma
from trainer.diffusion.samplers import SAMPLERS, ddpm
from trainer.diffusion.windows import Windows


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("canvas", "wraps"), [((8, 12), False), ((10, 46), False), ((8, 12), True), ((4, 2), True), ((30, 14), True)]
)
def test_windows_of_a_pointwise_function_give_that_function_at_any_scale(canvas, wraps):
    windows = Windows.covering(canvas, (8, 12), grid=2, wraps=wraps, batch=7)
    small = torch.randn(2, 3, canvas[0] // 2, canvas[1] // 2)
    sizes = []

    def enlarged(image):
        sizes.append(len(image))
        return F.interpolate(image, scale_factor=6).square()

    torch.testing.assert_close(windows.blended(enlarged, small), F.interpolate(small, scale_factor=6).square())
    assert max(sizes) <= 7


def test_a_fault_at_the_edges_of_windows_does_not_show_inside_the_canvas():
    def with_dark_edges(image):
        return F.pad(image[..., 1:-1, 1:-1], (1, 1, 1, 1))

    flat, wrapped = (Windows.covering((80, 56), (32, 32), 1, wraps, 4) for wraps in (False, True))
    assert flat.blended(with_dark_edges, torch.ones(1, 1, 80, 56))[..., 1:-1, 1:-1].min() > 0.98
    assert wrapped.blended(with_dark_edges, torch.ones(1, 1, 80, 56)).min() > 0.98


def test_strength_is_the_share_of_the_greatest_distance():
    variances, highest = natural_variances(16, 16, 0.25), 40.0
    clean = variances.sqrt() * torch.randn(500, 16, 16)
    sigmas = [*np.geomspace(highest, 0.002, 40).tolist(), 0.0]

    def distance(strength):
        sigma = starting_sigma(strength, variances, highest)
        steps = SAMPLERS["dpmpp-2m-sde"](
            lambda x, sigma: x * variances / (variances + sigma**2),
            clean + sigma * torch.randn_like(clean),
            levels_from(sigma, sigmas),
            lambda: torch.randn_like(clean),
        )
        return ([*steps][-1] - clean).square().mean().sqrt().item()

    shares = [distance(strength) / 0.5**0.5 for strength in (0.1, 0.3, 0.6, 0.9)]
    assert shares == pytest.approx([0.1, 0.3, 0.6, 0.9], abs=0.03)


def test_resampling_brings_a_hole_nearer_to_what_the_rest_implies():
    covariance, is_hole = torch.tensor([[1, 0.95], [0.95, 1]]), torch.tensor([False, True])
    sigmas = [*np.geomspace(30, 0.05, 14).tolist(), 0.0]

    def denoise(x, sigma):
        return (x @ torch.linalg.solve(covariance + sigma**2 * torch.eye(2), covariance)).where(is_hole, 2.0)

    given = denoise, 30 * torch.randn(2000, 2), sigmas, lambda: torch.randn(2000, 2)
    once, again = ([*steps][-1][:, 1].mean() for steps in (ddpm(*given), resampled(ddpm, *given)))
    assert abs(again - 1.9) < 0.5 * abs(once - 1.9)
