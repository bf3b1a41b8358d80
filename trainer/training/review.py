"""The periodic tasks that look at the model. The main rank does the work, and training never depends on it."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor
from torch.func import functional_call

from trainer.config.pacing import final_count
from trainer.config.sizing import Facts
from trainer.data.batches import Examples
from trainer.data.pictures import grid, save_picture
from trainer.errors import NonFiniteSamplesError
from trainer.evaluation.held_out import denoising_errors, overall
from trainer.evaluation.pictures import class_rows, save_trajectory
from trainer.hardware import memory_advice
from trainer.ranks import Ranks
from trainer.storage.checkpoint import Checkpoint, DamagedError, published
from trainer.storage.run_folder import Row, RunFolder
from trainer.text import counted
from trainer.training.state import TrainState
from trainer.training.tasks import is_evaluated, is_multiple

logger = logging.getLogger(__name__)
Weights = dict[str, Tensor]
PREVIEW_SEED = 0
TRAJECTORY_SAMPLES, TRAJECTORY_FRAMES = 4, 11


@dataclass
class Preview:
    ranks: Ranks
    folder: RunFolder
    facts: Facts

    def is_due(self, state: TrainState) -> bool:
        return state.is_finished or is_multiple(state.step, state.config.preview.every)

    def run(self, state: TrainState) -> Row:
        with memory_advice("drawing samples. Lower --preview.count and --preview.final."):
            return self.ranks.from_main(partial(self.draw, state))

    def draw(self, state: TrainState) -> Row:
        options, pipeline = state.config.preview, state.pipeline
        count = final_count(state.config, self.facts, state.step) if state.is_finished else options.count
        if not count:
            return {}
        indices, columns = class_rows(count, len(pipeline.classes))
        try:
            if state.is_finished and options.trajectory:
                # The trajectory's samples are the grid's first, so they are drawn once.
                shown = indices[:: columns if pipeline.classes else 1][:TRAJECTORY_SAMPLES]
                frames = pipeline.trajectory(shown, PREVIEW_SEED, TRAJECTORY_FRAMES, options.trajectory)
                save_trajectory(frames, self.folder.picture("trajectory"))
                save_trajectory(frames, self.folder.animation)
                samples = dict(zip(shown, frames[-1], strict=True))
            else:
                samples = {}
            rest = [index for index in indices if index not in samples]
            samples |= zip(rest, pipeline.pixels(rest, PREVIEW_SEED), strict=True)
        except NonFiniteSamplesError as error:
            if state.is_finished:
                raise
            logger.warning("No preview at step %d: %s.", state.step, error)
            return {}
        picture = grid(np.stack([samples[index] for index in indices]), columns)
        save_picture(picture, self.folder.preview(state.step))
        if state.is_finished:
            save_picture(picture, self.folder.picture("final"))
        return {"step": state.step}


@dataclass
class Evaluate:
    ranks: Ranks
    folder: RunFolder
    facts: Facts
    held_out: Examples
    """As the model diffuses them, which may be as latents."""
    held_out_fingerprint: str

    def is_due(self, state: TrainState) -> bool:
        return is_evaluated(state, self.facts)

    def run(self, state: TrainState) -> Row:
        with memory_advice("measuring the model. Lower --eval.count."):
            return self.ranks.from_main(partial(self.measure, state, None, state.denoiser.state_dict()))

    def basis(self, state: TrainState) -> str:
        """Names the images that the errors are measured on. Errors compare only on one basis."""
        count = min(state.config.eval.count or 0, max(len(state.examples), len(self.held_out)))
        return f"{count}-{self.held_out_fingerprint[:12]}"

    def measure(self, state: TrainState, averaged: Weights | None, raw: Weights) -> Row:
        """`averaged` takes the place of the current EMA."""
        count, pipeline = state.config.eval.count, state.pipeline
        assert count

        def errors(examples: Examples, weights: Weights | None) -> dict[float, float]:
            # Through the EMA copy's modules, which leaves the compiled training model alone.
            return denoising_errors(
                pipeline,
                examples.spread(count),
                lambda *inputs: functional_call(pipeline.denoiser, weights or {}, inputs),
            )

        by_set = {"train_error": errors(state.examples, averaged)}
        row: Row = {}
        if len(self.held_out):
            by_set["held_out_error"] = errors(self.held_out, averaged)
            row["held_out_error_raw"] = overall(errors(self.held_out, raw))
        for name, by_sigma in by_set.items():
            row |= {name: overall(by_sigma)} | {f"{name}_at_{sigma}": error for sigma, error in by_sigma.items()}
        if not all(map(math.isfinite, row.values())):
            logger.warning("No evaluation at step %d: the model's output is not finite.", state.step)
            return {}
        return row | {"basis": self.basis(state)}

    def update_earlier_rows(self, state: TrainState) -> None:
        """Measures the kept checkpoints again if the basis has changed, so that the best of them can still be told."""
        rows, paths = self.folder.metrics(), published(self.folder.checkpoints)
        kept = [row for row in rows if "train_error" in row and row["step"] in paths]
        if not state.config.eval.count or not (stale := [row for row in kept if row.get("basis") != self.basis(state)]):
            return
        logger.info("Measuring %s again, on the images that this launch evaluates.", counted(len(stale), "checkpoint"))
        for row in stale:
            with suppress(DamagedError):
                checkpoint = Checkpoint.verified(paths[row["step"]])
                averaged, raw = (
                    {name: tensor.to(state.pipeline.device) for name, tensor in checkpoint.tensors(prefix).items()}
                    for prefix in ("ema.", "model.")
                )
                row |= self.measure(state, averaged, raw)
        self.folder.write_metrics(rows)
