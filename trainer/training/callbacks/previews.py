"""Grids of samples from fixed seeds. The ranks share the drawing, and training never depends on it."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from PIL.Image import Image

from trainer.data.batches import Examples
from trainer.data.order import evenly_spaced
from trainer.data.pictures import save_picture
from trainer.data.sheets import sheet
from trainer.errors import NonFiniteSamplesError
from trainer.evaluation.fidelity import pair_sheet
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
MOST_CASES, SAMPLES_OF_A_PAIR, SAMPLES_OF_A_DESCRIPTION = 8, 2, 4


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
        indices, columns = self.layout(trainer, count)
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

    def layout(self, trainer: Trainer, count: int) -> tuple[list[int], int]:
        return class_rows(count, len(trainer.model.classes))

    def picture(self, trainer: Trainer, samples: np.ndarray, indices: list[int], columns: int) -> Image:
        return sample_sheet(samples, indices, columns, trainer.model.classes)

    def save(self, trainer: Trainer, samples: dict[int, np.ndarray], columns: int) -> None:
        picture = self.picture(trainer, np.stack(list(samples.values())), list(samples), columns)
        save_picture(picture, self.folder.preview(trainer.step))
        if trainer.is_finished:
            save_picture(picture, self.folder.picture("final"))

    def draw_trajectory(self, trainer: Trainer, indices: list[int]) -> np.ndarray:
        """Returns its last frame."""
        frames = trainer.model.trajectory(indices, PREVIEW_SEED, TRAJECTORY_FRAMES, trainer.plan.preview.trajectory)
        save_trajectory(frames, self.folder.picture("trajectory"))
        save_trajectory(frames, self.folder.animation)
        return frames[-1]


class PairPreview(Preview):
    """A column for each of some held-out pairs: the input, samples from it, and the truth."""

    def layout(self, trainer: Trainer, count: int) -> tuple[list[int], int]:
        cases = len(trainer.model.steering.cases or ())
        shown = evenly_spaced(cases, min(MOST_CASES, math.ceil(count / SAMPLES_OF_A_PAIR))).tolist()
        return [case + cases * turn for turn in range(max(1, count // len(shown))) for case in shown], len(shown)

    def picture(self, trainer: Trainer, samples: np.ndarray, indices: list[int], columns: int) -> Image:
        return pair_sheet(trainer.model, np.array(indices[:columns]), samples)


@dataclass
class DescribedPreview(Callback):
    """At the end, a row for each of some captions or attributes: samples, and then the real image."""

    folder: RunFolder
    examples: Examples
    described: Callable[[int], str]

    def is_due(self, trainer: Trainer) -> bool:
        return trainer.is_finished and trainer.plan.preview.final != 0

    def run(self, trainer: Trainer) -> None:
        most = math.ceil((trainer.plan.preview.final or trainer.plan.preview.count) / SAMPLES_OF_A_DESCRIPTION)
        rows, tiles, captions = evenly_spaced(len(self.examples), min(MOST_CASES, most)), [], []
        cases = self.examples.subset(rows.repeat(SAMPLES_OF_A_DESCRIPTION))
        model = replace(trainer.model, steering=replace(trainer.model.steering, cases=cases, takes_turns=True))
        samples = np.stack(trainer.shared_pixels(range(len(cases)), PREVIEW_SEED, model))
        for row, own in zip(rows.tolist(), np.split(samples, len(rows)), strict=True):
            tiles += [*own, self.examples.gather(np.array([row])).numpy()[0]]
            captions += [self.described(row), *[""] * (SAMPLES_OF_A_DESCRIPTION - 1), "real"]
        picture = sheet(np.stack(tiles), SAMPLES_OF_A_DESCRIPTION + 1, captions)
        trainer.ranks.from_main(partial(save_picture, picture, self.folder.picture("described")))
