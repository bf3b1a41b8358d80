"""Grids of samples from fixed seeds. The ranks share the drawing, and training never depends on it."""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np

from trainer.data.pictures import save_picture
from trainer.errors import NonFiniteSamplesError
from trainer.evaluation.layouts import class_rows, sample_sheet, save_trajectory
from trainer.hardware import memory_advice
from trainer.planning.pacing import final_count
from trainer.planning.sizing import Workload
from trainer.storage.run_folder import Row, RunFolder
from trainer.training.callback import Callback, is_multiple
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)
PREVIEW_SEED = 0
TRAJECTORY_SAMPLES, TRAJECTORY_FRAMES = 4, 11


@dataclass
class Preview(Callback):
    folder: RunFolder
    workload: Workload

    def is_due(self, trainer: Trainer) -> bool:
        return trainer.is_finished or is_multiple(trainer.step, trainer.plan.preview.every)

    def run(self, trainer: Trainer) -> Row:
        with memory_advice("drawing samples. Lower --preview.count and --preview.final."):
            return self.draw(trainer)

    def draw(self, trainer: Trainer) -> Row:
        options, pipeline = trainer.plan.preview, trainer.model
        count = final_count(trainer.plan, self.workload, trainer.step) if trainer.is_finished else options.count
        if not count:
            return {}
        indices, columns = class_rows(count, len(pipeline.classes))
        try:
            samples: dict[int, np.ndarray] = {}
            if trainer.is_finished and options.trajectory:
                # The trajectory's samples are the grid's first, so they are drawn once.
                shown = indices[:: columns if pipeline.classes else 1][:TRAJECTORY_SAMPLES]
                samples |= zip(
                    shown, trainer.ranks.from_main(partial(self.draw_trajectory, trainer, shown)), strict=True
                )
            rest = [index for index in indices if index not in samples]
            samples |= zip(rest, trainer.shared_pixels(rest, PREVIEW_SEED), strict=True)
        except NonFiniteSamplesError as error:
            if trainer.is_finished:
                raise
            logger.warning("No preview at step %d: %s.", trainer.step, error)
            return {}
        trainer.ranks.from_main(partial(self.save, trainer, {index: samples[index] for index in indices}, columns))
        return {"step": trainer.step}

    def save(self, trainer: Trainer, samples: dict[int, np.ndarray], columns: int) -> None:
        picture = sample_sheet(np.stack(list(samples.values())), list(samples), columns, trainer.model.classes)
        save_picture(picture, self.folder.preview(trainer.step))
        if trainer.is_finished:
            save_picture(picture, self.folder.picture("final"))

    def draw_trajectory(self, trainer: Trainer, indices: list[int]) -> np.ndarray:
        """Returns its last frame."""
        frames = trainer.model.trajectory(indices, PREVIEW_SEED, TRAJECTORY_FRAMES, trainer.plan.preview.trajectory)
        save_trajectory(frames, self.folder.picture("trajectory"))
        save_trajectory(frames, self.folder.animation)
        return frames[-1]
