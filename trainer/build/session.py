"""One launch of a run, from its first step to its saved end."""

import logging
from contextlib import closing

from trainer.build.run import Run
from trainer.build.sharing import write_shared
from trainer.claim import Claim
from trainer.config.flags import flag
from trainer.config.resume import WATCHING
from trainer.data.image_list import write_list
from trainer.data.pictures import grid, save_picture
from trainer.errors import StoppedError, UserError
from trainer.evaluation.pictures import COLUMNS
from trainer.evaluation.verdict import verdict_of
from trainer.hardware import peak_memory
from trainer.progress import Progress
from trainer.ranks import Ranks
from trainer.storage.choice import announce
from trainer.storage.copy_history import CopyHistory
from trainer.storage.opening import open_model
from trainer.training.copy_check import CopyCheck
from trainer.training.failures import recording_failure
from trainer.training.journal import Journal
from trainer.training.loop import UNTIMED_STEPS, Clock, Loop, Task
from trainer.training.pace import Pace
from trainer.training.profiling import Profile
from trainer.training.review import Evaluate, Preview
from trainer.training.saving import Saver
from trainer.training.stopping import StopRequest
from trainer.training.tasks import Log, Save, is_checked
from trainer.training.wandb_mirror import WandbMirror

logger = logging.getLogger(__name__)


class Session:
    def __init__(self, run: Run, ranks: Ranks, claim: Claim) -> None:
        self.run, self.state, self.folder, self.ranks, self.claim = run, run.state, run.folder, ranks, claim
        self.first_step = run.checkpoint.step if run.checkpoint else 0
        self.clock = Clock()
        self.journal: Journal | None = None
        self.evaluate = Evaluate(ranks, run.folder, run.facts, run.held_out, run.data.held_out_fingerprint)

    def train(self) -> None:
        if self.ranks.from_main(self.was_finished):
            assert self.run.checkpoint
            self.state.config = self.state.config.updated(self.run.checkpoint.config.budget)
            if not self.ranks.from_main(self.reopen):
                message = "%s is already finished, at step %d. A longer budget would continue it."
                logger.info(message, self.folder.path, self.first_step)
                return
        has_failed = True
        with StopRequest(self.state.config.stop, self.folder.stop_file) as stop:
            try:
                with recording_failure(self.folder), self.run.memory_advice():
                    self.ranks.from_main(self.open_records)
                    reason = self.train_and_save(stop)
                    self.ranks.from_main(lambda: self.close_records(reason))
                has_failed = False
            finally:
                # Last, because it may wait on the network, and a launcher that was told to end may not.
                if self.journal:
                    self.journal.wandb.close(has_failed)

    def was_finished(self) -> bool:
        """The last checkpoint is written before the last pictures, so only the status can vouch for those."""
        steps, status = self.state.config.steps, self.folder.status()
        is_wrapped_up = (status.get("state"), status.get("step")) == ("finished", self.first_step)
        if steps is not None and self.first_step > steps and not is_wrapped_up:
            raise UserError(f"{self.folder.path} is at step {self.first_step}, past a budget of {steps} steps")
        return steps is not None and self.first_step >= steps and is_wrapped_up

    def reopen(self) -> bool:
        """Takes a finished run back to before its last pictures and measurements, if their options have changed."""
        options, stored = self.state.config.options(), (self.folder.read_config() or self.state.config).options()
        watching = [name for name in options if name.startswith(WATCHING) and not name.startswith("stop.")]
        if not (changed := [flag(name) for name in watching if options[name] != stored[name]]):
            return False
        logger.info("The run is finished. Its end is measured and drawn again, with the new %s.", ", ".join(changed))
        self.folder.update_status(state="running")
        self.folder.write_metrics(row for row in self.folder.metrics() if row["step"] < self.first_step)
        return True

    def train_and_save(self, stop: StopRequest) -> str | None:
        """Returns the reason, if it stopped early."""
        state, ranks, folder, facts = self.state, self.ranks, self.folder, self.run.facts
        self.resume()
        stop.watch(state)
        saver = Saver(folder, self.claim, ranks, self.run.provenance, state.step)
        profile = Profile(ranks, folder, state.config.profile, earliest_step=state.step + UNTIMED_STEPS)
        copy_check = CopyCheck(ranks, folder, self.run.data, facts, state.accelerator.device)
        reason = None
        with closing(Progress("Step", state.config.steps, state.step)) as progress, closing(profile):
            tasks: list[Task] = [
                Save(saver, facts),
                Log(ranks, self.clock, progress, state.step),
                profile,
                self.evaluate,
                copy_check,
                Preview(ranks, folder, facts),
                Pace(ranks, self.clock, facts, self.is_suspect, state.step),
            ]
            loop = Loop(state, tasks, self.commit, self.on_replanned, ranks, saver, stop, self.clock, progress)
            try:
                ranks.each(stop.check)
                if state.step and ranks.from_main(lambda: all(row["step"] != state.step for row in folder.metrics())):
                    loop.run_tasks()
                elif is_checked(state, facts) and not state.is_finished:
                    copy_check.run(state)  # the checkpoint was written before this check steered the run
                loop.train(self.run.batches(self.first_step))
            except StoppedError as stopped:
                reason = str(stopped)
                saver.save(state)
            except Exception:
                saver.let_finish()
                raise
        saver.wait()
        return reason

    def resume(self) -> None:
        if self.ranks.count > 2:
            # DDP regroups its gradients after the first pass, which changes the order in which three or more ranks
            # add them. With that pass spent here, a resumed run adds as the uninterrupted one did.
            self.state.accumulate_gradients(next(self.run.batches(self.first_step)))
            self.state.optimizer.zero_grad()
        if self.run.checkpoint:
            self.state.restore(self.run.checkpoint)

    def is_suspect(self) -> bool:
        return self.journal is not None and CopyHistory.of(self.journal.rows).suspect_from is not None

    def on_replanned(self) -> None:
        config = self.state.config
        if self.journal:
            if self.journal.config.steps is None:
                logger.info("The budget comes to about %d steps.", config.steps)
            self.journal.record_config(config)

    def commit(self, row: dict[str, float]) -> None:
        if self.journal:
            self.claim.check()
            self.journal.commit(row)

    def open_records(self) -> None:
        config, data, wandb_id = self.state.config, self.run.data, self.run.provenance["wandb_id"]
        self.run.announce()
        logger.info("%-10s %s", "Folder", self.folder.path)
        if self.run.checkpoint:
            logger.info("Resuming from step %d.", self.first_step)
        self.folder.update_status(state="running", wandb_id=wandb_id, error=None)
        if not self.run.checkpoint:
            write_list(self.folder.images_file, data.selection, data.images, data.held_images)
            save_picture(grid(data.train.spread(32).gather().numpy(), COLUMNS), self.folder.picture("real"))
        self.evaluate.update_earlier_rows(self.state)
        wandb = WandbMirror(self.state.accelerator, config, self.folder, wandb_id)
        self.journal = Journal(self.folder, wandb, config, data.selection.classes, self.first_step, self.run.summary)

    def close_records(self, stop_reason: str | None) -> None:
        assert self.journal
        step, seconds = self.state.step, {activity: round(spent, 3) for activity, spent in self.clock.items()}
        outcome, memory = "stopped" if stop_reason else "finished", peak_memory(self.state.accelerator.device)
        self.folder.update_status(state=outcome, step=step, seconds=seconds, peak_memory=memory)
        self.folder.stop_file.unlink(missing_ok=True)
        if stop_reason:
            saved = self.folder.status().get("saved_step", 0)
            logger.info("Stopped by %s, and saved at step %d. The same command continues.", stop_reason, saved)
            return
        logger.info("Finished at step %d. %s", step, verdict_of(self.journal.rows))
        history = CopyHistory.of(self.journal.rows)
        if self.state.config.regularize and not history.is_cleared(step):
            announce(open_model(str(self.folder.path)))
        if self.state.config.wandb.artifact:
            model = open_model(str(self.folder.path))
            self.journal.wandb.upload_model(lambda scratch: write_shared(model, scratch))
