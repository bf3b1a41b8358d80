"""Adds to a run's one W&B run whatever it lacks, online or into an offline record. Every call may block."""

import hashlib
import math
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import wandb

from trainer.config.run import Config
from trainer.errors import UserError
from trainer.storage.run_folder import Row, RunFolder
from trainer.storage.wandb_ledger import WandbLedger
from trainer.tracking.wandb_content import titled

SECONDS_TO_CONNECT, SECONDS_TO_FINISH, SECONDS_TO_SHOW, SECONDS_TO_UPLOAD_A_MODEL = 15, 30, 5, 1800
# These stay here, whatever the user's settings: any of them could hold a secret or a local path.
PRIVATE: dict[str, Any] = {
    "console": "off",
    "x_disable_meta": True,
    "disable_git": True,
    "save_code": False,
    "host": "",
    "docker": "",
    "program": "imago",
}


class WandbWriter:
    def __init__(self, config: Config, folder: RunFolder, run_id: str) -> None:
        self.config, self.folder, self.run_id = config, folder, run_id
        self.ledger = WandbLedger.read(folder.path, run_id)
        self.run: Any = None
        self.server_rows: dict[int, Row] = {}
        self.server_files: set[str] = set()
        self.line_count = self.last_step = 0
        self.settings: dict[str, Any] = {
            "init_timeout": SECONDS_TO_CONNECT,
            "finish_timeout": SECONDS_TO_UPLOAD_A_MODEL if config.wandb.artifact else SECONDS_TO_FINISH,
            "silent": True,
        }

    def set_up(self) -> wandb.Settings:
        """Starts the client. Returns its settings, where the user's files and variables outrank our defaults."""
        settings = wandb.setup(wandb.Settings(run_id=self.run_id, finish_timeout_raises=True, **PRIVATE)).settings
        self.settings |= {name: getattr(settings, name) for name in settings.model_fields_set & set(self.settings)}
        return wandb.setup(wandb.Settings(**self.settings)).settings

    def start(self, mode: Literal["online", "offline"], **more: Any) -> None:
        ledger, given, settings = self.ledger, self.config.wandb, self.set_up()
        # An earlier attempt's choice holds, or a restart in another shell would begin a second run.
        ledger.project = given.project or ledger.project or settings.project
        ledger.entity = given.entity or ledger.entity or settings.entity
        ledger.name = ledger.name or settings.run_name or self.folder.path.resolve().name
        more |= {"project": ledger.project or "imago", "entity": ledger.entity, "name": ledger.name}
        # Offline too: without `resume`, `wandb sync` numbers each attempt's rows from 0, over the earlier ones.
        self.run = wandb.init(mode=mode, resume="allow", **more)
        self.run.define_metric("step", hidden=True)
        self.run.define_metric("*", step_metric="step")

    def start_offline(self) -> None:
        self.ledger.is_online = False
        self.ledger.retire_other_records()  # those of killed attempts, which may end anywhere
        self.start("offline", dir=self.folder.path)
        self.ledger.write()

    def start_online(self, **more: Any) -> None:
        self.start("online", **more)
        if self.run.resumed:
            remote = self.remote()
            self.line_count, self.server_files = remote.history_line_count, uploaded_files(remote)
            for row in remote.scan_history(use_cache=False):
                self.server_rows.setdefault(row.get("step"), {}).update(row)
        self.ledger.project, self.ledger.entity = self.run.project, self.run.entity
        self.ledger.note_server(max(filter(None, self.server_rows), default=0))

    def remote(self) -> Any:
        return wandb.Api(timeout=SECONDS_TO_CONNECT).run(self.run.path)

    def record_config(self, config: Config) -> None:
        self.run.config.update(config.tracked(), allow_val_change=True)

    def log(self, row: Row, pictures: dict[str, Path]) -> None:
        """Leaves out what W&B has already, so the whole history can be offered again."""
        self.last_step = step = row["step"]
        if self.run.offline and step <= self.ledger.step:
            return
        figures, held = titled(row, self.config), self.server_rows.get(step, {})
        files = {f"samples/{name}": path for name, path in pictures.items() if path.exists()}
        if any(differs(title, ours, held.get(title)) for title, ours in (figures | files).items()):
            held = {}  # the step has since been trained, measured or drawn another way
        for title in files.keys() & held.keys():
            self.restore_picture(files.pop(title), held[title])
        if missing := {title: value for title, value in figures.items() if title not in held}:
            self.run.log({"step": step} | missing | {title: media(path) for title, path in files.items()})
            self.line_count += 1

    def restore_picture(self, path: Path, logged: Any) -> None:
        """A row only names its picture, which travels apart and can be lost alone."""
        if isinstance(logged, dict) and logged["path"] not in self.server_files and ".." not in logged["path"]:
            copy = Path(self.run.dir, logged["path"].lstrip("/"))
            copy.parent.mkdir(parents=True, exist_ok=True)
            self.run.save(shutil.copyfile(path, copy), base_path=self.run.dir, policy="now", glob=False)

    def summarise(self, values: Row) -> None:
        self.run.summary.update(titled(values, self.config))

    def upload_model(self, write_export: Callable[[Path], None]) -> None:
        # The manifest tells W&B where each file lay. TMPDIR often names the user, as does a "mutable" file's copy.
        with TemporaryDirectory(dir="/tmp" if os.access("/tmp", os.W_OK) else None) as scratch:
            write_export(Path(scratch))
            artifact = wandb.Artifact(f"model-{self.run_id}", type="model")
            artifact.add_dir(scratch, policy="mutable" if self.run.offline else "immutable")
            self.run.log_artifact(artifact)
            if not self.run.offline:
                artifact.wait(self.settings["finish_timeout"])

    def finish(self, failed: bool) -> None:
        """Online, returns only if everything has arrived."""
        files, log = Path(self.run.dir), Path(self.run.settings.sync_file)
        self.run.finish(exit_code=int(failed))
        if self.run.offline:
            self.ledger.note_record(log, max(self.last_step, self.ledger.step))
            return
        # After a refusal that it does not retry, the client drops the rest and still finishes without an error.
        pictures = {path.relative_to(files).as_posix() for path in files.glob("media/**/*.*")}
        deadline = time.monotonic() + SECONDS_TO_SHOW  # the service may list things a moment after it takes them
        while (remote := self.remote()).history_line_count < self.line_count or pictures - uploaded_files(remote):
            if time.monotonic() > deadline:
                raise UserError("not every row and picture has arrived")
            time.sleep(1)
        self.ledger.note_server(self.last_step)


def differs(title: str, ours: Any, theirs: Any) -> bool:
    """A repeated step has another speed, and on a GPU other last digits. A later check can replace its neighbours."""
    if title in ("speed/images_per_second", "samples/neighbours"):
        return False
    if isinstance(ours, Path) and isinstance(theirs, dict) and "sha256" in theirs:
        return hashlib.sha256(ours.read_bytes()).hexdigest() != theirs["sha256"]
    is_comparable = isinstance(theirs, int | float) and isinstance(ours, int | float) and math.isfinite(ours)
    return is_comparable and not math.isclose(ours, theirs, rel_tol=1e-4)


def uploaded_files(remote: Any) -> set[str]:
    return {file.name for file in remote.files(per_page=1000) if file.size}


def media(path: Path) -> Any:
    return wandb.Video(str(path), format="gif") if path.suffix == ".gif" else wandb.Image(str(path))
