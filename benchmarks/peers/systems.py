"""The peers. Each calls its own library for the network, the loss and the sampler.

`step()` takes one training step, and `sample(count, sampler)` gives images in [-1, 1].
"""

import copy
import os
import tempfile

import torch
import torch.nn.functional as F

from benchmarks.peers.common import Setup, batches
from trainer import hardware
from trainer.models.layers import unfused_attention

SAMPLING_STEPS, ANCESTRAL_STEPS = 24, 100


class DDPMPeer:
    samplers = ("sde-dpmsolver++", "ddpm")

    def __init__(self, setup: Setup, network: torch.nn.Module) -> None:
        from diffusers import DDPMScheduler

        self.setup, self.network, self.scheduler = setup, setup.placed(network), DDPMScheduler()

    def noisy(self, clean: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        noise, time = torch.randn_like(clean), torch.randint(1000, (len(clean),), device=clean.device)
        return self.scheduler.add_noise(clean, noise, time), time, noise

    def sample(self, count: int, sampler: str) -> torch.Tensor:
        from diffusers import DDPMScheduler, DPMSolverMultistepScheduler

        if sampler == "ddpm":
            scheduler = DDPMScheduler(timestep_spacing="trailing")
        else:
            scheduler = DPMSolverMultistepScheduler(
                algorithm_type=sampler, thresholding=True, timestep_spacing="trailing"
            )
        scheduler.set_timesteps(ANCESTRAL_STEPS if sampler == "ddpm" else SAMPLING_STEPS)
        x = self.setup.noise(count)
        for time in scheduler.timesteps:
            x = scheduler.step(self.predict(x, time.expand(count).to(x.device)).float(), time, x).prev_sample
        return x


class Blog(DDPMPeer):
    """The post's loop around our copy of its network: eager, fp32, decoding each epoch, reading each loss."""

    def __init__(self, setup: Setup) -> None:
        from trainer.models.networks.blog import BlogUNet

        widths = [setup.size * multiplier for multiplier in (1, 2, 4, 8)]
        super().__init__(setup, BlogUNet(setup.channels, setup.channels, 0, widths, 0.0))
        self.optimizer = torch.optim.Adam(self.network.parameters(), 1e-4)
        self.batches = batches(setup, decode_once=False)

    def predict(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        return self.network(x, time.float(), x.new_zeros(len(x), 0))

    def step(self) -> None:
        noisy, time, noise = self.noisy(next(self.batches))
        loss = F.l1_loss(self.predict(noisy, time), noise)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        loss.item()


class Diffusers(DDPMPeer):
    """The settings of diffusers' unconditional training example."""

    samplers = ("sde-dpmsolver++",)

    def __init__(self, setup: Setup) -> None:
        from diffusers import EMAModel, UNet2DModel

        attention = ["Attn" * (level == 4) for level in range(6)]
        network = UNet2DModel(
            setup.size,
            setup.channels,
            setup.channels,
            block_out_channels=(128, 128, 256, 256, 512, 512),
            down_block_types=[f"{kind}DownBlock2D" for kind in attention],
            up_block_types=[f"{kind}UpBlock2D" for kind in reversed(attention)],
        )
        super().__init__(setup, network)
        self.ema = EMAModel(network.parameters(), use_ema_warmup=True, power=0.75)
        self.optimizer = torch.optim.AdamW(network.parameters(), 1e-4, (0.95, 0.999), weight_decay=1e-6)
        self.batches = batches(setup, decode_once=True)

    def predict(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        with self.setup.autocast():
            return self.network(x, time).sample

    def step(self) -> None:
        noisy, time, noise = self.noisy(next(self.batches))
        F.mse_loss(self.predict(noisy, time).float(), noise).backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.ema.step(self.network.parameters())

    def sample(self, count: int, sampler: str) -> torch.Tensor:
        self.ema.store(self.network.parameters())
        self.ema.copy_to(self.network.parameters())
        images = super().sample(count, sampler)
        self.ema.restore(self.network.parameters())
        return images


class Lucidrains:
    """denoising-diffusion-pytorch, through its own Trainer."""

    samplers = ("ddim", "ddpm")

    def __init__(self, setup: Setup) -> None:
        from denoising_diffusion_pytorch import GaussianDiffusion, Trainer, Unet
        from denoising_diffusion_pytorch.denoising_diffusion_pytorch import cycle

        flash = setup.bf16 and setup.device.type == "cuda"
        network = Unet(setup.size, dim_mults=(1, 2, 4, 8), channels=setup.channels, flash_attn=flash)
        self.trainer = Trainer(
            GaussianDiffusion(network, image_size=setup.size, sampling_timesteps=SAMPLING_STEPS),
            setup.data,
            train_batch_size=setup.batch,
            amp=setup.bf16,
            mixed_precision_type="bf16",
            calculate_fid=False,
            save_and_sample_every=10**9,
            results_folder=tempfile.mkdtemp(),
        )
        setup.placed(network)
        # Whole batches only: a short one would be counted in full, and would make a compiled network compile again.
        workers = {"num_workers": os.cpu_count(), "persistent_workers": True, "pin_memory": setup.device.type == "cuda"}
        # One endless epoch: workers fetch nothing ahead of an epoch's end, and a fast device would wait there.
        order = torch.utils.data.RandomSampler(self.trainer.ds, num_samples=10**9)
        loader = torch.utils.data.DataLoader(self.trainer.ds, setup.batch, sampler=order, drop_last=True, **workers)
        self.trainer.dl = cycle(loader)
        self.trainer.accelerator.print = lambda *message: None

    def step(self) -> None:
        self.trainer.train_num_steps = self.trainer.step + 1
        self.trainer.train()

    def sample(self, count: int, sampler: str) -> torch.Tensor:
        model = self.trainer.ema.ema_model.eval()
        # At η = 1, DDIM is the ancestral sampler.
        model.sampling_timesteps, model.ddim_sampling_eta = (
            (ANCESTRAL_STEPS, 1) if sampler == "ddpm" else (SAMPLING_STEPS, 0)
        )
        return model.sample(count) * 2 - 1


class KDiffusion:
    """k-diffusion's butterfly config, with the step of its train.py, which is not in its package."""

    samplers = ("dpmpp_2m_sde-0.1",)  # the sampler, and its lowest noise level
    model = {"depths": [2, 4, 4], "channels": [128, 256, 512], "mapping_out": 256, "dropout_rate": 0.05}  # noqa: RUF012
    adam = {"lr": 1e-4, "betas": (0.95, 0.999)}  # noqa: RUF012

    def __init__(self, setup: Setup) -> None:
        import k_diffusion

        self.library, self.setup = k_diffusion, setup
        model = {
            "type": "image_v1",
            "input_channels": setup.channels,
            "input_size": [setup.size, setup.size],
            "self_attn_depths": [False, True, True],
            "loss_weighting": "soft-min-snr",
            "sigma_data": 0.5,
            "sigma_min": 1e-2,
            "sigma_max": 80,
            "sigma_sample_density": {"type": "cosine-interpolated"},
        }
        config = k_diffusion.config.load_config({"model": model | self.model | setup.tuning.get("model", {})})
        network = k_diffusion.config.make_model(config).to(setup.device)
        wrap = k_diffusion.config.make_denoiser_wrapper(config)
        self.average = wrap(copy.deepcopy(network).eval())
        self.denoiser = wrap(setup.placed(network))
        self.sigmas = k_diffusion.config.make_sample_density(config["model"])
        adam = self.adam | setup.tuning.get("adam", {})
        self.optimizer = torch.optim.AdamW(
            network.param_groups(adam["lr"]), eps=1e-6, weight_decay=1e-3, fused=True, **adam
        )
        self.ema_schedule = k_diffusion.utils.EMAWarmup(power=0.6667, max_value=0.9999)
        self.batches = batches(setup, decode_once=True)

    def step(self) -> None:
        clean = next(self.batches)
        sigma = self.sigmas([len(clean)], device=clean.device)
        with self.setup.autocast():
            loss = self.denoiser.loss(clean, torch.randn_like(clean), sigma).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.denoiser.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.library.utils.ema_update(self.denoiser, self.average, self.ema_schedule.get_value())
        self.ema_schedule.step()

    def sample(self, count: int, sampler: str) -> torch.Tensor:
        sampler, lowest, *scale = sampler.split("-")
        sigmas = self.library.sampling.get_sigmas_karras(SAMPLING_STEPS, float(lowest), 80, device=self.setup.device)
        x = 80 * self.setup.noise(count)

        def denoise(x: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
            with self.setup.autocast():
                estimate = self.average(x, sigma).float()
                return self.guide(x, sigma).float().lerp(estimate, float(*scale)) if scale else estimate

        return getattr(self.library.sampling, f"sample_{sampler}")(denoise, x, sigmas, disable=True)


class KDiffusionTuned(KDiffusion):
    """Shrunk, with a higher rate for a budget of minutes on a CPU, and guided by an earlier stage of itself."""

    # Briefly trained networks score better when they stop above the 0.01 of its config.
    samplers = tuple(f"{name}-0.1-{scale}" for name in ("dpmpp_2m_sde", "dpmpp_2m") for scale in (1.25, 1.5, 2))
    model = {"patch_size": 2, "depths": [1, 1, 1], "channels": [64, 64, 128], "mapping_out": 128}  # noqa: RUF012
    adam = {"lr": 2e-3, "betas": (0.9, 0.99)}  # noqa: RUF012

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.device.type == "cpu":  # what makes Imago's own steps quicker there, and this one's by a third
            hardware.keep_freed_memory()
            for denoiser in (self.denoiser, self.average):
                denoiser.to(memory_format=torch.channels_last)
            if setup.bf16:
                F.scaled_dot_product_attention = lambda q, k, v, dropout_p: unfused_attention(q, k, v)

    def snapshot(self) -> torch.nn.Module:
        return copy.deepcopy(self.average)


PEERS = {
    "blog": Blog,
    "lucidrains": Lucidrains,
    "diffusers": Diffusers,
    "k-diffusion": KDiffusion,
    "k-diffusion-tuned": KDiffusionTuned,
}
