"""One launch of a run, from its first step to its saved end."""

import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from trainer import hardware
from trainer.build.run import Run
from trainer.build.sharing import write_shared
from trainer.config.run import Config
from trainer.config.section import format_size
from trainer.data.batches import Batch, Stream
from trainer.data.pictures import grid
from trainer.errors import StoppedError, UserError
from trainer.evaluation.pictures import COLUMNS, save_picture
from trainer.evaluation.verdict import verdict_of
from trainer.progress import Progress
from trainer.ranks import Ranks
from trainer.storage.claim import Claim
from trainer.storage.opening import open_model
from trainer.training.failures import recording_failure
from trainer.training.journal import Journal
from trainer.training.loop import Clock, Loop, Task
from trainer.training.review import Evaluate, Preview
from trainer.training.saving import Saver
from trainer.training.stopping import StopRequest
from trainer.training.tasks import Log, Pace, Save
from trainer.training.wandb_mirror import WandbMirror

logger = logging.getLogger(__name__)


class Session:
    def __init__(self, run: Run, ranks: Ranks, claim: Claim) -> None:
        self.run, self.state, self.folder, self.ranks, self.claim = run, run.state, run.folder, ranks, claim
        self.first_step = run.checkpoint.step if run.checkpoint else 0
        self.clock = Clock()
        self.journal: Journal | None = None

    def train(self) -> bool:
        """Returns whether the run is finished, as opposed to stopped."""
        if self.ranks.from_main(self.was_finished):
            message = "%s is already finished, at step %d. A longer budget would continue it."
            logger.info(message, self.folder.path, self.first_step)
            return True
        has_failed = True
        with StopRequest(self.state.config.stop, self.folder.stop_file) as stop:
            try:
                with recording_failure(self.folder), hardware.memory_advice(self.memory_advice()):
                    self.ranks.from_main(self.open_records)
                    reason = self.train_and_save(stop)
                    self.ranks.from_main(lambda: self.close_records(reason))
                has_failed = False
            finally:
                # Last, because it may wait on the network, and a launcher that was told to end may not.
                if self.journal:
                    self.journal.wandb.close(has_failed)
        return reason is None

    def memory_advice(self) -> str:
        config = self.state.config
        return (
            f"training at --batch {config.batch}. Lower --batch, or keep it and pass "
            f"--accumulate {2 * config.accumulate}, which trains the same model in smaller passes."
        )

    def was_finished(self) -> bool:
        """The last checkpoint is written before the last pictures, so only the status can vouch for those."""
        steps, status = self.state.config.steps, self.folder.status()
        is_wrapped_up = (status.get("state"), status.get("step")) == ("finished", self.first_step)
        if steps is not None and self.first_step > steps and not is_wrapped_up:
            raise UserError(f"{self.folder.path} is at step {self.first_step}, past a budget of {steps} steps")
        return steps is not None and self.first_step >= steps and is_wrapped_up

    def train_and_save(self, stop: StopRequest) -> str | None:
        state, ranks, folder = self.state, self.ranks, self.folder
        if ranks.count > 2:
            # DDP regroups its gradients after the first pass, which changes the order in which three or more ranks
            # add them. With that pass spent here, a resumed run adds as the uninterrupted one did.
            state.accumulate_gradients(next(self.batches()))
            state.optimizer.zero_grad()
        if checkpoint := self.run.checkpoint:
            state.restore(checkpoint.step, checkpoint.manifest["counters"], checkpoint.tensors())
        state.pipeline.denoiser.register_forward_pre_hook(stop.check)
        if ranks.count == 1 and state.accelerator.device.type == "cpu" and not state.config.compile:
            stop.interrupt_steps_of(
                state.denoiser
            )  # one step there can outlast the 5 s that TERM leaves a lone process
        saver = Saver(folder, self.claim, ranks, self.run.provenance, state.step)

        with closing(Progress("Step", state.config.steps, state.step)) as progress:

            def on_paced(config: Config) -> None:
                progress.total = config.steps
                if self.journal:
                    logger.info("%g minutes come to %d steps.", config.minutes, config.steps)
                    self.journal.record_config(config)
                    self.journal.summary = self.summary()

            tasks: list[Task] = [
                Pace(ranks, self.clock, self.run.facts, on_paced),
                Save(saver),
                Log(ranks, self.clock, progress, state.step),
                Evaluate(ranks, folder, self.run.data, self.run.held_out),
                Preview(ranks, folder),
            ]
            loop = Loop(state, tasks, self.commit, ranks, saver, stop, self.clock, progress)
            reason = None
            try:
                ranks.each(stop.check)
                if state.step and ranks.from_main(lambda: all(row["step"] != state.step for row in folder.metrics())):
                    loop.run_tasks()
                loop.train(self.batches())
            except StoppedError as stopped:
                reason = str(stopped)
                saver.save(state)
            except Exception:
                saver.let_finish()
                raise
        saver.wait()
        return reason

    def batches(self) -> Iterator[Batch]:
        config = self.state.config
        assert config.batch
        options = config.dataset.flip, config.diffusion.label_dropout, config.diffusion.augment or 0
        stream = Stream(self.state.examples, config.batch, config.seed, *options)
        return iter(self.state.accelerator.prepare(stream.loader(self.first_step)))

    def commit(self, row: dict[str, float]) -> None:
        if self.journal:
            self.claim.check()
            self.journal.commit(row)

    def open_records(self) -> None:
        config, data, wandb_id = self.state.config, self.run.data, self.run.provenance["wandb_id"]
        for title, value in self.summary().items():
            logger.info("%-10s %s", title, value)
        logger.info("%-10s %s", "Folder", self.folder.path)
        if self.run.checkpoint:
            logger.info("Resuming from step %d.", self.first_step)
        self.folder.update_status(state="running", wandb_id=wandb_id, error=None)
        if not self.run.checkpoint:
            self.folder.config_file.unlink(missing_ok=True)  # a config on disk vouches for the list beside it
            self.folder.update_status(wandb_step=0)
            data.write_list(self.folder.images_file)
            save_picture(grid(data.train.spread(32).gather().numpy(), COLUMNS), self.folder.picture("real"))
        wandb = WandbMirror(self.state.accelerator, config, self.folder, wandb_id)
        self.journal = Journal(self.folder, wandb, config, data.selection.classes, self.first_step)
        self.journal.summary = self.summary()

    def close_records(self, stop_reason: str | None) -> None:
        assert self.journal
        step, seconds = self.state.step, {activity: round(spent, 3) for activity, spent in self.clock.items()}
        self.folder.update_status(state="stopped" if stop_reason else "finished", step=step, seconds=seconds)
        self.folder.stop_file.unlink(missing_ok=True)
        if stop_reason:
            logger.info("Stopped by %s, and saved at step %d. The same command continues.", stop_reason, step)
            return
        logger.info("Finished at step %d. %s", step, verdict_of(self.journal.rows))
        if self.state.config.wandb.artifact:
            model = open_model(str(self.folder.path))
            self.journal.wandb.upload_model(lambda scratch: write_shared(model, scratch))

    def summary(self) -> dict[str, str]:
        config, data, classes = self.state.config, self.run.data, self.run.data.selection.classes
        parameters = sum(parameter.numel() for parameter in self.state.denoiser.parameters())
        budget = f"{config.steps:,} steps" if config.steps else f"{config.minutes:g} minutes"
        return {
            "Devices": hardware.describe(self.state.accelerator.device, self.ranks.count),
            "Precision": config.precision,
            "Data": f"{Path(config.data).name if config.data else 'built-in butterflies'}: {len(data.train):,} images "
            f"at {format_size(config.image_size)} px, {len(data.held_out)} held out"
            + f", {len(classes)} classes"
            * bool(classes),
            "Model": f"{config.model.kind}, {parameters:,} parameters, {config.diffusion.process} process",
            "Training": f"{config.recipe} recipe, {budget} at batch {config.batch}",
        }
