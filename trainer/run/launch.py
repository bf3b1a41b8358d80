"""The stages of a launch: join the other ranks, claim the folder, make a plan and a Trainer, and train or try it."""

import logging
import signal
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import partial

from trainer import hardware
from trainer.claim import Claim
from trainer.config.flags import Options
from trainer.models.registry import Constructor
from trainer.ranks import Ranks
from trainer.run.building import build_trainer
from trainer.run.data_notes import data_notes
from trainer.run.devices import build_accelerator, own_accelerate_state, own_compiler_cache
from trainer.run.dry_run import dry_run
from trainer.run.inputs import Inputs, open_inputs
from trainer.run.own_callbacks import own_callbacks
from trainer.run.plan import plan_of, workload_of
from trainer.run.request import is_trial, settled_config, sweep_run_id
from trainer.run.resuming import check_same_run, is_finished, latest_checkpoint, reopen
from trainer.run.self_test import self_test
from trainer.run.summary import summary
from trainer.run.trials import scratch_folder
from trainer.storage.checkpoint import newest_good
from trainer.storage.run_folder import RunFolder
from trainer.training.callback import Callback
from trainer.training.callbacks.checkpoints import Checkpoints
from trainer.training.objective import Objective
from trainer.training.stopping import StopRequest
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)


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
            workload = workload_of(inputs, folder, device, ranks)
            plan = plan_of(inputs, given, is_new, checkpoint, workload)
            was_finished = checkpoint and ranks.from_main(partial(is_finished, plan, checkpoint.step, folder))
            if checkpoint and was_finished:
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
            if checkpoint and not was_finished:
                logger.info("Resuming from step %d.", trainer.step)
            trainer.train(ranks.from_main(lambda: {row["step"]: row for row in folder.metrics()}.get(trainer.step)))
        return stop.signal


def try_out(trainer: Trainer, checkpoints: Checkpoints, inputs: Inputs) -> None:
    with trainer.memory_advice():
        findings = (
            dry_run(trainer, checkpoints, inputs.data) if trainer.plan.dry_run else self_test(trainer, checkpoints)
        )
    if trainer.is_main:
        print("\n".join(f"{title:10} {finding}" for title, finding in findings.items()))
