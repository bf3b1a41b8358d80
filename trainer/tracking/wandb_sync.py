"""Sends W&B whatever it lacks of a run folder, from metrics.jsonl and the pictures."""

from contextlib import suppress
from functools import partial
from tempfile import TemporaryDirectory

import wandb

from trainer.claim import is_in_use
from trainer.config.run import Config
from trainer.errors import UserError
from trainer.storage.run_folder import RunFolder
from trainer.text import cause
from trainer.tracking.wandb_content import pictures_of, summary_of
from trainer.tracking.wandb_writer import SECONDS_TO_UPLOAD_A_MODEL, WandbWriter


def sync(config: Config, folder: RunFolder) -> str:
    """Returns the W&B run's address."""
    status = folder.status()
    if "wandb_id" not in status:
        raise UserError(f"{folder.status_file} names no W&B run; run the training command again first")
    writer = WandbWriter(config, folder, status["wandb_id"])
    writer.settings["finish_timeout"] = SECONDS_TO_UPLOAD_A_MODEL  # no job waits for this, and it may be a lot
    if writer.ledger.is_online and is_in_use(folder.path):  # two writers would replace each other's rows
        raise UserError(f"{folder.path} is still training, and sends its rows to W&B itself")
    with TemporaryDirectory() as scratch:
        try:
            writer.set_up()
            wandb.setup(wandb.Settings(mode="online", x_disable_stats=True))  # this may not be the training machine
            if not wandb.login(prompt=False, verify=False):
                raise UserError("run `wandb login` first")
            writer.start_online(dir=scratch)
            send(writer, status["state"])
            return writer.run.url
        except (wandb.Error, TimeoutError, ValueError, UserError) as error:
            raise UserError(f"cannot upload {folder.path} to W&B: {cause(error)}") from None
        finally:
            with suppress(Exception):
                wandb.teardown()


def send(writer: WandbWriter, state: str) -> None:
    config, folder = writer.config, writer.folder
    rows = folder.metrics()
    writer.record_config(config)
    for row in rows:
        writer.log(row, pictures_of(row, rows, folder, config))
    # W&B sums up with the values logged last, which are old ones if they filled a gap.
    writer.summarise({figure: value for row in rows for figure, value in row.items()} | summary_of(rows))
    if config.wandb.artifact and state == "finished":
        from trainer.sampling.sharing import write_shared
        from trainer.storage.opening import open_model

        writer.upload_model(partial(write_shared, open_model(str(folder.path))))
    writer.finish(failed=state == "failed")
