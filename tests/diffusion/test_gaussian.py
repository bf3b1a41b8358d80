"""For Gaussian data the ideal network is known in closed form, and so is what a sampler must give."""

import pytest
import torch

from trainer.diffusion.denoiser import Denoiser
from trainer.diffusion.guidance import guided_estimate
from trainer.diffusion.processes import DDPM, EDM, RectifiedFlow, cosine_betas, linear_betas
from trainer.diffusion.samplers import SAMPLERS, levels_visited
from trainer.diffusion.wiener import Wiener

MEAN, STD, SHAPE = 0.3, 0.4, (1, 2, 2)


def posterior_mean(x, sigma):
    return MEAN + (x - MEAN) * STD**2 / (STD**2 + sigma**2)


def ideal_ddpm(betas):
    alpha_bar = (1 - betas).cumprod(0).float()

    def predict_noise(x, time, condition):
        signal = alpha_bar[time.round().long()].view(-1, 1, 1, 1)
        return (1 - signal).sqrt() * (x - signal.sqrt() * MEAN) / (signal * STD**2 + 1 - signal)

    return Denoiser(predict_noise, DDPM(betas))


def ideal_flow():
    def predict_velocity(x, time, condition):
        t = time.view(-1, 1, 1, 1) / 1000
        return (t - (1 - t) * STD**2) * (x - (1 - t) * MEAN) / ((1 - t) ** 2 * STD**2 + t**2) - MEAN

    return Denoiser(predict_velocity, RectifiedFlow(0, 1))


def ideal_edm():
    def predict(scaled, time, condition):
        sigma = (time.view(-1, 1, 1, 1) / 100).exp()
        total = (sigma**2 + 0.25).sqrt()
        return (posterior_mean(scaled * total, sigma) - 0.25 * scaled / total) * total / (0.5 * sigma)

    return Denoiser(predict, EDM(-0.4, 1.4))


def ideal_wiener(clean=None):
    """Its own filter is already the ideal denoiser, so the ideal network gives zero."""
    clean = MEAN + STD * torch.randn(20000, *SHAPE) if clean is None else clean
    process = Wiener(-0.4, 1.4, clean.shape[1:])
    process.fit(clean)
    return Denoiser(lambda views, time, condition: torch.zeros_like(views.chunk(2, dim=1)[0]), process)


DENOISERS = {
    "linear": lambda: ideal_ddpm(linear_betas()),
    "cosine": lambda: ideal_ddpm(cosine_betas()),
    "flow": ideal_flow,
    "edm": ideal_edm,
    "wiener": ideal_wiener,
}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("process", DENOISERS)
def test_every_sampler_with_every_process_gives_the_data_distribution(process, sampler):
    torch.manual_seed(0)
    denoiser = DENOISERS[process]()
    sigmas = denoiser.process.sampling_sigmas(1000 if sampler in ("ddpm", "ddim") else 200)
    sigmas = levels_visited(sampler, sigmas)
    x = denoiser.process.pure_noise(torch.randn(2500, *SHAPE), torch.tensor(sigmas[0]))

    def denoise(x, sigma):
        return denoiser(x, torch.tensor([sigma]), None)

    *_, samples = SAMPLERS[sampler](denoise, x, sigmas, lambda: torch.randn_like(x))
    assert samples.mean() == pytest.approx(MEAN, abs=0.015)
    assert samples.std() == pytest.approx(STD, rel=0.03)


def test_wiener_filter_is_the_posterior_mean_of_correlated_data_and_leaves_a_unit_target():
    torch.manual_seed(0)
    brightness = torch.randn(20000, 1, 1, 1)  # shared by all pixels and colours
    clean = 0.2 + 0.5 * brightness + 0.1 * torch.randn(20000, 3, 4, 2)
    denoiser, sigma = ideal_wiener(clean), torch.full((len(clean),), 0.7)
    noisy = clean + 0.7 * torch.randn_like(clean)
    covariance = 0.25 + 0.01 * torch.eye(24)
    expected = 0.2 + (noisy.flatten(1) - 0.2) @ torch.linalg.solve(covariance + 0.49 * torch.eye(24), covariance)
    estimate = denoiser(noisy, sigma, None)
    torch.testing.assert_close(estimate.flatten(1), expected, atol=0.01, rtol=0)
    assert denoiser.process.error(estimate, clean, sigma).square().mean() == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(("scale", "expected"), [(0, 1), (1, 3), (2.5, 6)])
def test_guidance_extrapolates_from_the_unconditional_estimate(scale, expected):
    def denoiser(x, sigma, condition):
        return x + 2 * condition

    assert guided_estimate(denoiser, torch.ones(1, 1), 1.0, torch.ones(1, 1), scale) == expected
