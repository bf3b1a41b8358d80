import diffusers
import pytest
import torch

from trainer.diffusion.denoiser import Denoiser
from trainer.diffusion.processes import DDPM, EDM, RectifiedFlow, cosine_betas, linear_betas
from trainer.diffusion.samplers import SAMPLERS
from trainer.training.objective import Batch, Denoising

SHAPE = (2, 3, 4, 4)


class Wobble(torch.nn.Module):
    """Any function will do, as long as it depends on both x and the time."""

    def forward(self, x, time, condition=None):
        return (0.8 * x + time.view(-1, 1, 1, 1) / 1000).tanh()


def noises(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda: torch.randn(SHAPE, generator=generator)


def our_sample(process, sampler, sigmas, clip=False):
    denoiser = Denoiser(Wobble(), process)

    def denoise(x, sigma):
        estimate = denoiser(x, torch.full((len(x),), sigma), None)
        return estimate.clamp(-1, 1) if clip else estimate

    x = process.pure_noise(noises(0)(), torch.tensor(sigmas[0]))
    return list(SAMPLERS[sampler](denoise, x, sigmas, noises(1)))[-1]


def their_sample(scheduler, steps, scale=None, **options):
    scheduler.set_timesteps(steps)
    x = noises(0)() * (scale or 1)
    for time in scheduler.timesteps:
        x = scheduler.step(Wobble()(scheduler.scale_model_input(x, time), time.float()), time, x, **options).prev_sample
    return x


@pytest.mark.parametrize(("ours", "name"), [(linear_betas, "linear"), (cosine_betas, "squaredcos_cap_v2")])
def test_schedules(ours, name):
    torch.testing.assert_close(ours().float(), diffusers.DDPMScheduler(beta_schedule=name).betas)


@pytest.mark.parametrize("steps", [1000, 10])
@pytest.mark.parametrize(("ours", "theirs"), [("noise", "epsilon"), ("velocity", "v_prediction"), ("clean", "sample")])
def test_ancestral_sampler(steps, ours, theirs):
    process = DDPM(linear_betas(), ours)
    scheduler = diffusers.DDPMScheduler(prediction_type=theirs, timestep_spacing="trailing")
    expected = their_sample(scheduler, steps, generator=torch.Generator().manual_seed(1))
    sample = our_sample(process, "ddpm", process.sampling_sigmas(steps), clip=True)
    torch.testing.assert_close(sample, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("sampler", "scheduler", "settings", "options"),
    [
        ("ddim", diffusers.DDIMScheduler, {"clip_sample": False}, {}),
        ("heun", diffusers.HeunDiscreteScheduler, {"beta_start": 1e-4, "beta_end": 0.02}, {}),
        ("dpmpp-2m", diffusers.DPMSolverMultistepScheduler, {}, {}),
        ("dpmpp-2m-sde", diffusers.DPMSolverMultistepScheduler, {"algorithm_type": "sde-dpmsolver++"}, {"seed": 1}),
    ],
)
def test_few_step_samplers(sampler, scheduler, settings, options):
    process = DDPM(linear_betas())
    sigmas = process.sampling_sigmas(20)
    scale = (1 + sigmas[0] ** 2) ** 0.5 if sampler == "heun" else 1  # that scheduler keeps x unscaled, as we do
    stepping = {"generator": torch.Generator().manual_seed(options["seed"])} if options else {}
    expected = their_sample(scheduler(timestep_spacing="trailing", **settings), 20, scale, **stepping)
    torch.testing.assert_close(our_sample(process, sampler, sigmas), expected, atol=1e-3, rtol=1e-3)


def test_edm_preconditioning():
    scheduler, x, sigma = diffusers.EDMEulerScheduler(sigma_data=0.5), noises(0)(), torch.tensor(1.7)
    output = Wobble()(scheduler.precondition_inputs(x, sigma), 400 * scheduler.precondition_noise(sigma))
    estimate = Denoiser(Wobble(), EDM(0, 1))(x, sigma.expand(2), None)
    torch.testing.assert_close(estimate, scheduler.precondition_outputs(x, output, sigma))


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_ddpm_loss_is_the_error_of_the_predicted_noise(norm):
    process, clean, noise, time = DDPM(linear_betas()), noises(0)(), noises(1)(), torch.tensor([0, 999])
    losses = Denoising(norm)(Denoiser(Wobble(), process), Batch(clean, noise, torch.tensor([0.0, 1.0]), None, {}))
    error = Wobble()(diffusers.DDPMScheduler().add_noise(clean, noise, time), time) - noise
    expected = error.abs().mean() if norm == "l1" else error.square().mean()
    assert losses["loss"] == pytest.approx(expected.item(), rel=1e-3)


def test_flow_loss_is_the_error_of_the_velocity():
    process, clean, noise, t = RectifiedFlow(0, 1), noises(0)(), noises(1)(), 0.3
    sigma = torch.full((2,), t / (1 - t))
    estimate = Denoiser(Wobble(), process)(clean + sigma[0] * noise, sigma, None)
    error = Wobble()((1 - t) * clean + t * noise, torch.tensor(1000 * t)) - (noise - clean)
    assert process.error(estimate, clean, sigma).square().mean() == pytest.approx(
        error.square().mean().item(), rel=1e-4
    )
