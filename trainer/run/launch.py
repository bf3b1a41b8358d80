"""What every rank does with a request: join the others, claim a folder, make a plan and a Trainer, and train or try."""

import logging
import signal
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator

from trainer import hardware
from trainer.claim import Claim
from trainer.config.flags import Options
from trainer.config.run import Plan
from trainer.config.section import format_size
from trainer.data.attributes import coarse
from trainer.data.augmentation import AUGMENTATIONS
from trainer.data.batches import Examples
from trainer.data.order import Purpose, generator
from trainer.data.pictures import save_picture
from trainer.diffusion.denoiser import Denoiser
from trainer.evaluation.layouts import real_sheet
from trainer.evaluation.report import write_summary
from trainer.models.layers import ConditionEmbedding
from trainer.models.registry import Constructor
from trainer.planning.pacing import safe_steps
from trainer.planning.sizing import Workload, compiles, passes
from trainer.ranks import Ranks
from trainer.run.apple_gpu import check_against_cpu
from trainer.run.data_notes import data_facts, data_notes
from trainer.run.devices import build_accelerator, own_accelerate_state, own_compiler_cache
from trainer.run.dry_run import dry_run
from trainer.run.fine_tuning import inherited_weights
from trainer.run.inputs import Inputs, open_inputs
from trainer.run.latents import encoded
from trainer.run.plan import plan_of, workload_of
from trainer.run.request import is_trial, settled_config, sweep_run_id
from trainer.run.resuming import check_same_run, is_finished, latest_checkpoint, reopen
from trainer.run.run_data import RunData
from trainer.run.self_test import self_test
from trainer.run.trials import scratch_folder
from trainer.sampling.conditions import fixed_columns, unchanged
from trainer.sampling.loading import build_denoiser
from trainer.sampling.pipeline import Pipeline
from trainer.sampling.steering import Steering
from trainer.storage.checkpoint import newest_good
from trainer.storage.run_folder import RunFolder
from trainer.text import counted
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
from trainer.training.objective import Denoising, Objective
from trainer.training.stopping import StopRequest
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)
VALUES_TO_FIT = 2**23  # enough of the data to learn its spectrum from


def launch(
    given: Options,
    folder: RunFolder,
    started: float,
    network: Constructor | None = None,
    objective: Objective | None = None,
    callbacks: Sequence[Callback] = (),
) -> signal.Signals | None:
    """`started` is the time that --stop.minutes counts from. Returns the signal that stopped the run, if one did."""
    with own_accelerate_state(), own_compiler_cache(), ExitStack() as stack:
        config, _ = settled_config(given, folder)
        accelerator, precision = build_accelerator(config, "precision" in given, config.trust_code or bool(objective))
        ranks, device, trial = Ranks(), accelerator.device, is_trial(config)
        workplace = ranks.from_main(lambda: stack.enter_context(scratch_folder(folder))) if trial else folder
        claim = Claim(workplace.path)
        ranks.from_main(lambda: stack.enter_context(claim) and None)
        # Read again: until the claim was ours, another job could still change the folder.
        config, is_new = ranks.from_main(lambda: settled_config(given, folder))
        config = config.updated({"precision": precision})
        objective_name = type(objective).__name__ if objective else None
        objective = deepcopy(objective) if trial else objective  # a trial must not train the caller's own
        if checkpoint := ranks.from_main(lambda: latest_checkpoint(workplace)):
            check_same_run(config, objective_name, checkpoint, folder)

        with hardware.memory_advice("building the model. Lower --model.widths or --size."):
            # A trial starts at step 0 in a scratch folder, but on the inputs of the run that it stands for.
            begun = ranks.from_main(lambda: newest_good(folder.checkpoints)) if trial else checkpoint
            inputs = open_inputs(config, given, is_new, begun, folder, ranks, device, network)
            workload = workload_of(inputs, device, ranks)
            plan = plan_of(inputs, given, is_new, checkpoint, workload)
            if checkpoint and ranks.from_main(partial(is_finished, plan, checkpoint.step, folder)):
                plan = plan.updated(checkpoint.config.budget)
                if not ranks.from_main(partial(reopen, plan, checkpoint.step, folder)):
                    return None
            trainer = build_trainer(plan, inputs, workload, objective, accelerator, ranks, is_fresh=not checkpoint)
        stack.callback(trainer.graphs.forget)  # which frees their memory

        earlier = checkpoint.manifest if checkpoint else {} if is_new else workplace.status()
        wandb_id = ranks.from_main(lambda: sweep_run_id() or earlier.get("wandb_id") or uuid.uuid4().hex[:12])
        provenance = inputs.recorded | {"wandb_id": wandb_id, "objective": objective_name}
        stop = StopRequest(plan.stop, workplace.stop_file, started)
        checkpoints = Checkpoints(workplace, claim, stop, ranks, workload, provenance)
        for title, value in (summary(trainer, inputs) | ({} if trial else {"Folder": str(folder.path)})).items():
            logger.info("%-10s %s", title, value)
        for note in data_notes(inputs.data):
            logger.warning("%s", note)
        if trial:
            try_out(trainer, checkpoints, inputs)
            return None
        trainer.callbacks = [*own_callbacks(trainer, checkpoints, inputs), *callbacks]
        with trainer.memory_advice():
            trainer.restore(checkpoint)
        with stop:
            trainer.train(ranks.from_main(lambda: {row["step"]: row for row in folder.metrics()}.get(trainer.step)))
        return stop.signal


def build_trainer(
    plan: Plan,
    inputs: Inputs,
    workload: Workload,
    objective: Objective | None,
    accelerator: Accelerator,
    ranks: Ranks,
    is_fresh: bool,
) -> Trainer:
    data, codec, classes = inputs.data, inputs.codec, inputs.data.selection.classes
    pairs = data.train_conditions.pairs, plan.condition.upscale
    examples = encoded(ranks, codec, data.listed_train, data.images, accelerator.device, *pairs).subset(data.epoch)
    torch.default_generator.manual_seed(plan.seed)
    denoiser = build_denoiser(plan, inputs.network, codec, classes)
    if is_fresh:
        fit_to_data(denoiser, plan, examples)
    for layer in denoiser.modules():
        if plan.diffusion.is_steered and isinstance(layer, ConditionEmbedding) and layer.vectors is not None:
            # Augmentation may set in late, when random vectors for it would upset all that the network has learned.
            layer.vectors.data[-AUGMENTATIONS:] = 0
    if inputs.source:
        denoiser.load_state_dict(inherited_weights(denoiser, plan, classes, inputs.source, inputs.source.weights))
    check_against_cpu(Pipeline(denoiser, codec, plan, classes), accelerator.device)
    objective = objective or Denoising(plan.diffusion.loss)
    is_replayed = replays(plan, workload, objective)
    execution = passes(plan, workload), compiles(plan, workload), is_replayed
    trainer = Trainer(denoiser, objective, examples, plan, [], accelerator, ranks, codec, classes, *execution)
    trainer.model = replace(trainer.model, steering=Steering(inputs.encoder, data.cases(plan)))
    if (source := inputs.source) and source.guide and (snapshots := trainer.learner.snapshots):
        snapshots.start_from(inherited_weights(denoiser, plan, classes, source, source.guide))
    return trainer


def fit_to_data(denoiser: Denoiser, plan: Plan, examples: Examples) -> None:
    sample = examples.spread(max(16, VALUES_TO_FIT // examples.array[0].size))
    columns = fixed_columns(plan, replace(sample, captions=None), np.arange(len(sample)), torch.device("cpu"))
    columns |= {name: each.as_shown() for name, each in sample.image_columns.items()}
    denoiser.fit(*unchanged(plan, sample, columns))
    if plan.condition.columns:
        order = generator(plan.seed, Purpose.EVALUATION).permutation(len(examples))
        rows = np.resize(order, len(denoiser.attribute_rows))
        table = np.column_stack([examples.labels[rows], coarse(examples.others["attributes"][rows])])
        denoiser.attribute_rows.copy_(torch.from_numpy(table))


def replays(plan: Plan, workload: Workload, objective: Objective) -> bool:
    """Whether the step runs as CUDA graphs."""
    if not (plan.cuda_graphs and workload.on_gpu):
        return False
    if is_foreign := type(objective) is not Denoising:
        logger.warning("Your objective's Python must run at every step, so this run uses no CUDA graphs.")
    return not is_foreign


def own_callbacks(trainer: Trainer, checkpoints: Checkpoints, inputs: Inputs) -> list[Callback]:
    folder, workload, run_id = checkpoints.folder, checkpoints.workload, checkpoints.provenance["wandb_id"]
    data, device = inputs.data, trainer.model.device
    takes_image, pairs = (
        trainer.plan.condition.takes_image,
        (data.held_conditions.pairs, trainer.plan.condition.upscale),
    )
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


def try_out(trainer: Trainer, checkpoints: Checkpoints, inputs: Inputs) -> None:
    with trainer.memory_advice():
        findings = (
            dry_run(trainer, checkpoints, inputs.data) if trainer.plan.dry_run else self_test(trainer, checkpoints)
        )
    if trainer.is_main:
        print("\n".join(f"{title:10} {finding}" for title, finding in findings.items()))


def summary(trainer: Trainer, inputs: Inputs) -> dict[str, str]:
    plan, data, classes = trainer.plan, inputs.data, len(trainer.model.classes)
    source = Path(plan.data).name if plan.data else "built-in butterflies"
    used = counted(len(data.listed_train), data.images.noun)
    images = f"{used} at {format_size(plan.size)} px, {len(data.held_out)} held out"
    parameters = sum(parameter.numel() for parameter in trainer.denoiser.parameters())
    budget = f"{plan.steps:,} steps" if plan.steps else f"{plan.minutes:g} minutes"
    if plan.epochs and not plan.steps:
        budget += f" or {plan.epochs:,g} epochs, whichever is less,"
    return {
        "Devices": hardware.describe(trainer.model.device, trainer.ranks.count),
        "Precision": plan.precision,
        "Data": f"{source}: {images}" + (f", {classes} classes" if classes else ""),
        **data_facts(data, plan),
        "Model": f"{plan.model.kind}, {parameters:,} parameters, {plan.diffusion.process} process",
        "Training": f"{plan.recipe} recipe, {budget} at batch {plan.batch}",
    }
