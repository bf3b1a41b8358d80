"""Imago's own callbacks for one run, in the order in which they run."""

from functools import cache, partial

import numpy as np

from trainer.config.run import Plan
from trainer.data.pictures import save_picture
from trainer.evaluation.layouts import real_sheet
from trainer.evaluation.report import write_summary
from trainer.planning.pacing import safe_steps
from trainer.planning.sizing import Workload
from trainer.run.data_notes import data_notes
from trainer.run.inputs import Inputs
from trainer.run.latents import encoded
from trainer.run.run_data import RunData
from trainer.run.summary import summary
from trainer.storage.run_folder import RunFolder
from trainer.training.callback import Callback
from trainer.training.callbacks.checkpoints import Checkpoints
from trainer.training.callbacks.copy_check import CopyCheck
from trainer.training.callbacks.denoising_error import Evaluate, Overfitting
from trainer.training.callbacks.log import Log
from trainer.training.callbacks.pace import Pace
from trainer.training.callbacks.previews import DescribedPreview, PairPreview, Preview
from trainer.training.callbacks.profiling import Profile
from trainer.training.callbacks.quality import Quality, Scorer
from trainer.training.callbacks.record import Record
from trainer.training.callbacks.remeasuring import remeasure
from trainer.training.callbacks.trackers import Tracker
from trainer.training.callbacks.tuning import Tune
from trainer.training.trainer import Trainer


def own_callbacks(trainer: Trainer, checkpoints: Checkpoints, inputs: Inputs) -> list[Callback]:
    folder, workload, run_id = checkpoints.folder, checkpoints.workload, checkpoints.provenance["wandb_id"]
    data, device = inputs.data, trainer.model.device
    takes_image = trainer.plan.condition.takes_image
    pairs = data.held_conditions.pairs, trainer.plan.condition.upscale
    held_out = encoded(trainer.ranks, inputs.codec, data.held_out, data.held_images, device, *pairs)
    train = trainer.examples.subset(np.arange(len(data.listed_train)))
    evaluate = (Overfitting if takes_image else Evaluate)(folder, workload, train, held_out, data.held_out_fingerprint)
    scorer = Scorer(data.distinct_train, workload, device, trainer.plan.precision, checkpoints.interrupt)
    quality = Quality(folder, workload, scorer, data.fingerprint)
    copy_check = CopyCheck(
        folder, data.distinct_train, data.held_out, data.risk, workload, device, checkpoints.interrupt
    )

    def describe_images() -> None:
        data.write_lists(folder.images_file)
        save_picture(real_sheet(data.distinct_train, data.selection.classes), folder.picture("real"))

    notes = cache(lambda: (data_notes(data), data.images.summary()))

    def describe_run() -> None:
        write_summary(folder, summary(trainer, inputs), data.class_counts, *notes())

    def prepare_folder() -> None:
        trainer.ranks.from_main(partial(folder.update_status, safe_steps=safe_steps(trainer.plan, workload)))
        if trainer.step:
            remeasure(trainer, evaluate, quality, copy_check)
        else:
            trainer.ranks.from_main(describe_images)

    return [
        Record(folder, checkpoints.claim, run_id, describe_run, prepare_folder),
        *(Tracker(name, folder, run_id) for name in dict.fromkeys(trainer.plan.log.trackers)),
        checkpoints,
        Log(),
        Profile(folder, trainer.plan.profile),
        evaluate,
        quality,
        Tune(workload, scorer, copy_check),
        *([] if takes_image else [copy_check]),
        *previews(trainer.plan, folder, workload, data),
        Pace(workload),
    ]


def previews(plan: Plan, folder: RunFolder, workload: Workload, data: RunData) -> list[Callback]:
    if plan.condition.takes_image:
        return [PairPreview(folder, workload)]
    if not plan.condition.cell_columns:
        return [Preview(folder, workload)]
    shown, told = (
        (data.held_out, data.held_conditions) if len(data.held_out) else (data.listed_train, data.train_conditions)
    )
    return [Preview(folder, workload), DescribedPreview(folder, shown, told.described)]
