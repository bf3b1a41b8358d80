"""An objective with a head of its own: python examples/learned_weighting.py photos/

The head learns how hard each noise level is, and divides the error by that (Karras et al. 2024, appendix B.2).
"""

import sys

from torch import Tensor, nn

import trainer


class LearnedWeighting(trainer.Objective):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, denoiser: trainer.Denoiser, batch: trainer.Batch) -> dict[str, Tensor]:
        sigma = denoiser.process.training_sigma(batch.quantile)  # (B,)
        estimate = denoiser(batch.clean + sigma.view(-1, 1, 1, 1) * batch.noise, sigma, batch.condition)
        error = denoiser.process.error(estimate, batch.clean, sigma).square().mean(dim=(1, 2, 3))
        difficulty = self.head(sigma.log()[:, None] / 4)[:, 0]
        return {"loss": (error / difficulty.exp() + difficulty).mean(), "denoising": error.mean()}


if __name__ == "__main__":
    model = trainer.fit(sys.argv[1], objective=LearnedWeighting(), size=32, minutes=2, out="runs/weighted")
    model.sample(16).grid().save("weighted.png")
