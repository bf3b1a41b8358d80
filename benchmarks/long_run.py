"""Watches a long run at several learning rates: its errors, its loss spikes, and the growth of weights and activations.

python -m benchmarks.long_run --data IMAGES --out RESULTS --size 64 --steps 50000 --rates 0.5 1 2
"""

import argparse
import json
import statistics
from itertools import pairwise
from pathlib import Path

import torch

import trainer
from benchmarks import contenders
from trainer.evaluation.held_out import NOISE_LEVELS, denoising_error
from trainer.models.network import hidden_matrices
from trainer.storage.run_folder import RunFolder
from trainer.training.trainer import Trainer

LOOKS = 10


class Growth(trainer.Callback):
    def __init__(self, every: int) -> None:
        self.every = every

    def run(self, trainer: Trainer) -> dict:
        network, peaks = trainer.model.denoiser.network, []
        hooks = [
            layer.register_forward_hook(lambda layer, inputs, output: peaks.append(output.abs().max().item()))
            for layer in network.modules()
            if layer is not network
        ]
        for sigma in NOISE_LEVELS:
            denoising_error(trainer.model, trainer.examples.spread(32), sigma)
        for hook in hooks:
            hook.remove()
        weights = torch.cat([matrix.flatten() for matrix in hidden_matrices(network)])
        return {"weight_rms": weights.square().mean().sqrt().item(), "largest_activation": max(peaks)}


def figures_of(run: Path) -> dict:
    rows = RunFolder(run).metrics()

    def series(name: str) -> list[float]:
        return [row[name] for row in rows if name in row]

    losses, norms = series("loss"), series("grad_norm")
    return {
        "rate": RunFolder(run).read_config().optimizer.lr,
        "last_loss": statistics.mean(losses[-max(1, len(losses) // 50) :]),
        "held_out_error": series("held_out_error")[-1],
        "largest_rise_of_loss": max(later / earlier for earlier, later in pairwise(losses)),
        "largest_grad_norm": max(norms),
        "skipped_steps": series("skipped_steps")[-1],
    } | {name: [float(f"{each:.3g}") for each in series(name)] for name in ("weight_rms", "largest_activation")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "out"):
        parser.add_argument(f"--{name}", type=contenders.path, required=True)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--rates", type=float, nargs="+", default=[1, 0.5, 2], help="as multiples of the derived one")
    parser.add_argument("--options", type=json.loads, default={}, help='for trainer.fit, such as {"batch": 256}')
    arguments = parser.parse_args()
    results = contenders.Results(arguments.out, continues=True)
    options = {"size": arguments.size, "steps": arguments.steps, "wandb": {"mode": "disabled"}} | arguments.options
    derived = trainer.fit(arguments.data, out=arguments.out / "plan", callbacks=[FirstStep()], **options)
    for factor in arguments.rates:
        run, rate = arguments.out / f"rate-{factor:g}", factor * derived.config.optimizer.lr
        growth = Growth(max(1, arguments.steps // LOOKS))
        trainer.fit(arguments.data, out=run, callbacks=[growth], **options | {"optimizer.lr": rate})
        results.record(run.name, figures_of(run))


class FirstStep(trainer.Callback):
    """Ends a run as soon as it has a plan to show."""

    every = 1

    def run(self, trainer: Trainer) -> None:
        trainer.stop()


if __name__ == "__main__":
    main()
