"""From what the user asked for to a run that is ready for its next step: a new one, or the one in the folder."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from trainer import hardware
from trainer.build.fine_tuning import inherit_weights
from trainer.build.inputs import open_inputs
from trainer.build.model import build_denoiser
from trainer.build.request import sweep_run_id
from trainer.build.state import build_state, fit_process, silence_augmentation
from trainer.config.checks import check_batch, check_network
from trainer.config.derive import derived, sharpened
from trainer.config.flags import Options
from trainer.config.resume import differences, rebudgeted
from trainer.config.run import Config
from trainer.config.section import format_size
from trainer.config.sizing import Facts, passes
from trainer.data.batches import Batch, Examples, Stream
from trainer.errors import UserError
from trainer.models.codecs import Codec
from trainer.ranks import Ranks
from trainer.storage.checkpoint import Checkpoint, newest_good, remove_partial
from trainer.storage.run_folder import RunFolder
from trainer.training.data import RunData
from trainer.training.latents import encoded
from trainer.training.schedule import Schedule
from trainer.training.state import TrainState

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    state: TrainState
    data: RunData
    held_out: Examples
    facts: Facts
    checkpoint: Checkpoint | None
    provenance: dict[str, Any]
    """What every manifest says besides the training state."""

    def batches(self, first_step: int) -> Iterator[Batch]:
        config = self.state.config
        assert config.batch
        stream = Stream(
            self.state.examples, config.batch, config.seed, config.dataset.flip, config.diffusion.label_dropout
        )
        return iter(self.state.accelerator.prepare(stream.loader(first_step)))

    def summary(self) -> dict[str, str]:
        config, facts = self.state.config, self.facts
        source = Path(config.data).name if config.data else "built-in butterflies"
        images = f"{facts.images:,} images at {format_size(config.image_size)} px, {len(self.held_out)} held out"
        parameters = sum(parameter.numel() for parameter in self.state.denoiser.parameters())
        budget = f"{config.steps:,} steps" if config.steps else f"{config.minutes:g} minutes"
        if config.epochs and not config.steps:
            budget += f" or {config.epochs:,g} epochs, whichever is less,"
        return {
            "Devices": hardware.describe(self.state.accelerator.device, facts.ranks),
            "Precision": config.precision,
            "Data": f"{source}: {images}" + (f", {facts.classes} classes" if facts.classes else ""),
            "Model": f"{config.model.kind}, {parameters:,} parameters, {config.diffusion.process} process",
            "Training": f"{config.recipe} recipe, {budget} at batch {config.batch}",
        }

    def memory_advice(self) -> AbstractContextManager[None]:
        config = self.state.config
        return hardware.memory_advice(
            f"training at --batch {config.batch}. Lower --batch, or keep it and pass "
            f"--accumulate {2 * self.state.passes}, which trains the same model in smaller passes."
        )

    def announce(self) -> None:
        for title, value in self.summary().items():
            logger.info("%-10s %s", title, value)


def latest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    checkpoint = newest_good(folder.checkpoints, set_aside=True)
    if checkpoint is None and (step := folder.status().get("saved_step")):
        raise UserError(
            f"{folder.path} had reached step {step}, but its checkpoints are gone; restore them or change --out"
        )
    remove_partial(folder.checkpoints)
    return checkpoint


def check_unedited(config: Config, checkpoint: Checkpoint, folder: RunFolder) -> None:
    if edited := differences(checkpoint.config, config.options()):
        raise UserError(f"{folder.config_file} no longer fits the checkpoint, where " + "; ".join(edited))


def facts_of(config: Config, data: RunData, codec: Codec, device: torch.device, ranks: Ranks) -> Facts:
    shape = codec.shape(config.dataset.channels, config.image_size)
    flops = sum(ranks.gathered(hardware.nominal_flops(device, config.precision)))
    counts = len(data.train), len(data.distinct_train)
    return Facts(*counts, shape, len(data.selection.classes), ranks.count, device.type == "cuda", flops)


def extended(stored: Config, given: Options, checkpoint: Checkpoint | None, facts: Facts) -> Config:
    if checkpoint is None:
        return rebudgeted(stored, given, stored, 0, 0, facts)
    config = rebudgeted(stored, given, checkpoint.config, checkpoint.step, Schedule.of(checkpoint).seconds, facts)
    if config.budget == checkpoint.config.budget:
        return config
    if config.regularize and not config.is_steered:
        logger.warning(
            "This run's dropout and augmentation are fixed, so they cannot rise if it begins to memorise. "
            "For that, pass --init with this run and a new --out, which keeps what was learned."
        )
    return sharpened(config, given, facts)


def build_run(
    config: Config,
    given: Options,
    is_new: bool,
    folder: RunFolder,
    accelerator: Accelerator,
    ranks: Ranks,
    trial_of: RunFolder | None = None,
) -> Run:
    device = accelerator.device
    if checkpoint := ranks.from_main(lambda: latest_checkpoint(folder)):
        check_unedited(config, checkpoint, folder)
    # A trial starts at step 0 in a scratch folder, but on the inputs of the run that it stands for.
    begun = ranks.from_main(lambda: newest_good(trial_of.checkpoints)) if trial_of else checkpoint
    config, source, codec, data, recorded = open_inputs(config, given, is_new, begun, trial_of or folder, ranks, device)
    classes, facts = data.selection.classes, facts_of(config, data, codec, device, ranks)
    if is_new:
        config = derived(config.filled({"held_out": len(data.held_out)}), facts)
    else:
        config = extended(config, given, checkpoint, facts)
    if source:
        config = sharpened(config, given, facts)
    check_network(config, codec.stride)
    check_batch(config, ranks.count)

    examples = encoded(ranks, codec, data.train, data.images, device)
    held_out = encoded(ranks, codec, data.held_out, data.held_images, device)
    torch.manual_seed(config.seed)
    denoiser = build_denoiser(config, codec, classes)
    if not checkpoint:
        fit_process(denoiser, examples)
    if config.diffusion.augment == "auto":
        silence_augmentation(denoiser)
    if source:
        inherit_weights(denoiser, config, classes, source)
    state = build_state(config, accelerator, denoiser, codec, classes, examples, passes(config, facts))

    earlier = checkpoint.manifest if checkpoint else {} if is_new else folder.status()
    wandb_id = ranks.from_main(lambda: sweep_run_id() or earlier.get("wandb_id") or uuid.uuid4().hex[:12])
    provenance = {"classes": classes, "data_fingerprint": data.fingerprint, "wandb_id": wandb_id} | recorded
    return Run(folder, state, data, held_out, facts, checkpoint, provenance)
