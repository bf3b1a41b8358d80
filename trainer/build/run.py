"""From what the user asked for to a run that is ready for its next step: a new one, or the one in the folder."""

import logging
import uuid
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator

from trainer import hardware
from trainer.build.fine_tuning import fine_tuning_config, inherit_weights
from trainer.build.model import build_codec, build_denoiser
from trainer.build.state import build_state, fit_process
from trainer.config.checks import check_batch, check_network
from trainer.config.derive import derived
from trainer.config.flags import Options
from trainer.config.resume import differences, rebudgeted
from trainer.config.run import Config
from trainer.config.sizing import Facts
from trainer.data.batches import Examples
from trainer.errors import UserError
from trainer.ranks import Ranks
from trainer.storage.checkpoint import Checkpoint, newest_good, remove_partial
from trainer.storage.opening import open_model
from trainer.storage.run_folder import RunFolder
from trainer.training.data import RunData
from trainer.training.latents import encoded
from trainer.training.state import TrainState

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    state: TrainState
    data: RunData
    held_out: Examples
    checkpoint: Checkpoint | None
    provenance: dict[str, Any]
    """What every manifest says besides the training state."""


def latest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    checkpoint = newest_good(folder.checkpoints, set_aside=True)
    if checkpoint is None and (step := folder.status().get("saved_step")):
        raise UserError(
            f"{folder.path} had reached step {step}, but its checkpoints are gone; restore them or change --out"
        )
    remove_partial(folder.checkpoints)
    return checkpoint


def build_run(
    config: Config, given: Options, is_new: bool, folder: RunFolder, accelerator: Accelerator, ranks: Ranks
) -> Run:
    device, precision = accelerator.device, config.precision
    checkpoint = ranks.from_main(lambda: latest_checkpoint(folder))
    if checkpoint and (edited := differences(checkpoint.config, config.options())):
        raise UserError(
            f"{folder.config_file} was edited and no longer fits the checkpoint, where " + "; ".join(edited)
        )
    source = None
    if config.init and not checkpoint:
        ranks.from_main(lambda: open_model(str(config.init)).step)  # one download, and one message if it fails
        source = open_model(config.init)
        if is_new:
            config = fine_tuning_config(given, source).updated(
                {"precision": precision, "trust_code": config.trust_code}
            )
    codec = build_codec(config, device)
    check_network(config, codec.stride)

    data = RunData.load(
        ranks, config, None if is_new or not (checkpoint or folder.images_file.exists()) else folder.images_file
    )
    classes, images = data.selection.classes, len(data.train)
    fingerprint = data.selection.fingerprint(data.images)
    if checkpoint and checkpoint.manifest["data_fingerprint"] != fingerprint:
        raise UserError(f"{checkpoint.path} was not trained on the images that {folder.images_file} lists")
    if is_new:
        shape = codec.shape(config.dataset.channels, config.image_size)
        flops = ranks.count * hardware.nominal_flops(device, precision)
        facts = Facts(images, shape, len(classes), ranks.count, device.type == "cuda", flops)
        config = ranks.from_main(lambda: derived(config.filled({"held_out": len(data.held_out)}), facts))
        check_network(config, codec.stride)
    else:
        config = rebudgeted(config, given, checkpoint.step if checkpoint else 0, images)
    check_batch(config, ranks.count)

    examples = encoded(ranks, codec, data.train, data.images, device)
    held_out = encoded(ranks, codec, data.held_out, data.held_images, device)
    torch.manual_seed(config.seed)
    denoiser = build_denoiser(config, codec, classes)
    if not checkpoint:
        fit_process(denoiser, examples)
    if source:
        inherit_weights(denoiser, config, classes, source)
    state = build_state(config, accelerator, denoiser, codec, classes, examples)

    known_id = checkpoint.manifest["wandb_id"] if checkpoint else None if is_new else folder.status().get("wandb_id")
    wandb_id = ranks.from_main(lambda: known_id or uuid.uuid4().hex[:12])
    provenance = {"classes": classes, "data_fingerprint": fingerprint, "wandb_id": wandb_id}
    return Run(folder, state, data, held_out, checkpoint, provenance)
