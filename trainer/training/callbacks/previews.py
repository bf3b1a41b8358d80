"""Grids of samples from fixed seeds. The main rank does the work, and training never depends on it."""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np

from trainer.data.pictures import grid, save_picture
from trainer.errors import NonFiniteSamplesError
from trainer.evaluation.layouts import class_rows, save_trajectory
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
            return trainer.ranks.from_main(partial(self.draw, trainer))

    def draw(self, trainer: Trainer) -> Row:
        options, pipeline = trainer.plan.preview, trainer.model
        count = final_count(trainer.plan, self.workload, trainer.step) if trainer.is_finished else options.count
        if not count:
            return {}
        indices, columns = class_rows(count, len(pipeline.classes))
        try:
            if trainer.is_finished and options.trajectory:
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
            if trainer.is_finished:
                raise
            logger.warning("No preview at step %d: %s.", trainer.step, error)
            return {}
        picture = grid(np.stack([samples[index] for index in indices]), columns)
        save_picture(picture, self.folder.preview(trainer.step))
        if trainer.is_finished:
            save_picture(picture, self.folder.picture("final"))
        return {"step": trainer.step}
