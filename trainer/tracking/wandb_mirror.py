"""Mirrors a run folder to Weights & Biases, from a thread of its own, so that W&B never holds training up."""

import logging
import queue
import shlex
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from trainer.config.run import Config
from trainer.config.training import WandbConfig
from trainer.storage.run_folder import Row, RunFolder
from trainer.text import cause

logger = logging.getLogger(__name__)
SECONDS_IN_SILENCE = 3  # a launcher that was told to end kills its ranks after 5


class WandbMirror:
    """One W&B run for all restarts. Whatever does not reach it is sent by the next start, or by `imago sync`."""

    def __init__(self, config: Config, folder: RunFolder, run_id: str) -> None:
        self.config, self.folder = config, folder
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self.work, daemon=True)
        self.owes_server = config.wandb.mode != "disabled"
        if self.owes_server:
            import wandb

            from trainer.tracking.wandb_writer import WandbWriter

            self.wandb, self.writer = wandb, WandbWriter(config, folder, run_id)
            if wandb.run:  # the client has one set of settings for the process, and ending ours would end this one
                logger.warning("Your own W&B run is open, so this run is not sent while it trains.")
            else:
                self.thread.start()

    def work(self) -> None:
        exit_code = 0
        try:
            mode = self.writer.set_up().mode
            if mode == "disabled":
                self.owes_server = False
                return
            self.connect(wants_offline=self.config.wandb.mode == "offline" or mode in ("offline", "dryrun"))
            while job := self.jobs.get():
                job()
        except Exception as error:
            logger.warning("W&B has failed (%s). Every figure is still in %s.", cause(error), self.folder.metrics_file)
            exit_code = 1
        finally:
            # SLURM's TERM ends W&B's own process too. Left to Python's exit, this would print a traceback.
            with suppress(Exception):
                self.wandb.teardown(exit_code)

    def connect(self, wants_offline: bool) -> None:
        wants_online = not wants_offline and self.wandb.login(prompt=False, verify=False)
        if wants_online:
            try:
                self.writer.ledger.is_online = True
                self.writer.start_online(dir=self.folder.path)
                logger.info("W&B: %s", self.writer.run.url)
                return
            except self.wandb.Error as error:
                logger.warning("W&B does not answer (%s); recording offline.", cause(error))
                self.wandb.teardown()  # the failed attempt would keep the run's id in use
        self.writer.start_offline()
        # Whoever has no login and has set nothing of W&B's does not use it. The record is there should they begin to.
        is_configured = self.config.wandb != WandbConfig() or self.writer.ledger.project or self.writer.ledger.entity
        self.owes_server = bool(wants_online or wants_offline or is_configured)

    def submit(self, job: Callable[[], None]) -> None:
        if self.thread.is_alive():
            self.jobs.put(job)

    def record_config(self, config: Config) -> None:
        self.submit(lambda: self.writer.record_config(config))

    def log(self, row: Row, pictures: dict[str, Path]) -> None:
        self.submit(lambda: self.writer.log(row, pictures))

    def summarise(self, values: Row) -> None:
        self.submit(lambda: self.writer.summarise(values))

    def alert(self, title: str, text: str) -> None:
        self.submit(lambda: self.writer.run.alert(title, text, level="WARN"))

    def upload_model(self, write_export: Callable[[Path], None]) -> None:
        self.submit(lambda: self.writer.upload_model(write_export))

    def close(self, failed: bool) -> None:
        command = f"imago sync {shlex.quote(str(self.folder.path.resolve()))}"
        if self.thread.is_alive():
            self.jobs.put(partial(self.finish, failed))
            self.jobs.put(None)
            self.thread.join(SECONDS_IN_SILENCE)
        if self.thread.is_alive():
            if self.owes_server:
                logger.info("Waiting for W&B. If this is cut short, run: %s", command)
            self.thread.join(self.writer.settings["init_timeout"] + self.writer.settings["finish_timeout"] + 5)
        if self.owes_server:
            logger.info("W&B does not have all of this run. To upload the rest: %s", command)

    def finish(self, failed: bool) -> None:
        self.writer.finish(failed)
        if not self.writer.run.offline:
            self.owes_server = False
