"""From a request and its inputs to a plan: a new one, or the one of the run that is continued."""

import logging

import torch

from trainer import hardware
from trainer.config.flags import Options, validate
from trainer.config.run import Plan
from trainer.planning.derive import derived, with_lower_sigma_min
from trainer.planning.length import rebudgeted
from trainer.planning.sizing import Workload, check_network
from trainer.ranks import Ranks
from trainer.run.inputs import Inputs
from trainer.run.outgrown import advice_on_size
from trainer.run.request import check_batch
from trainer.run.safe_passes import safe_passes
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.run_folder import RunFolder
from trainer.training.schedule import Schedule

logger = logging.getLogger(__name__)


def workload_of(inputs: Inputs, folder: RunFolder, device: torch.device, ranks: Ranks) -> Workload:
    config, data = inputs.config, inputs.data
    return Workload(
        images=len(data.train),
        distinct_images=len(data.distinct_train),
        repeats=data.repeats,
        shape=inputs.codec.shape(config.channels, config.image_size),
        classes=len(data.selection.classes),
        network=inputs.network,
        ranks=ranks.count,
        on_gpu=device.type == "cuda",
        flops=sum(ranks.gathered(hardware.nominal_flops(device, config.precision))),
        gpu_memory=min(ranks.gathered(hardware.gpu_memory(device))),
        safe_passes=ranks.from_main(lambda: safe_passes(inputs, folder)),
    )


def plan_of(inputs: Inputs, given: Options, is_new: bool, checkpoint: Checkpoint | None, workload: Workload) -> Plan:
    if is_new:
        plan = derived(inputs.config.filled({"held_out": len(inputs.data.held_out)}), workload)
    else:
        plan = extended(validate(Plan, inputs.config.options()), given, checkpoint, workload)
    if inputs.source:
        plan = with_lower_sigma_min(plan, given, workload)
    if "eval.tune" not in given:  # a value that the user gave stands
        own = {name.removeprefix("sampling.").removeprefix("optimizer.") for name in given}
        plan = plan.updated({"eval.tune": [name for name in plan.eval.tune if name not in own]})
    check_network(plan, inputs.network, inputs.codec.stride)
    check_batch(plan, workload.ranks)
    return plan


def extended(stored: Plan, given: Options, checkpoint: Checkpoint | None, workload: Workload) -> Plan:
    if checkpoint is None:
        return rebudgeted(stored, given, stored, 0, 0, workload)
    plan = rebudgeted(stored, given, checkpoint.config, checkpoint.step, Schedule.of(checkpoint).seconds, workload)
    if plan.budget == checkpoint.config.budget:
        return plan
    if plan.regularize and not plan.is_steered:
        logger.warning(
            "This run's dropout and augmentation are fixed, so they cannot rise if it begins to memorise. "
            "For that, pass --init with this run and a new --out, which keeps what was learned."
        )
    if advice := advice_on_size(plan, checkpoint.step, workload):
        logger.warning("%s", advice)
    return with_lower_sigma_min(plan, given, workload)
