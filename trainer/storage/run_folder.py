"""A run's folder: where its files are, its config, its status and its metrics."""

import json
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, CommentedMap

from trainer.config.flags import validate
from trainer.config.precedence import read_yaml
from trainer.config.run import PLANNED, Config
from trainer.errors import UserError
from trainer.files import read_json, replacing, write_json
from trainer.storage import FORMAT, check_format

Row = dict[str, Any]
# The names in a row that are Imago's own; of the second kind, how they begin.
TRAIN_FIGURES = (
    "step",
    "loss",
    "grad_norm",
    "learning_rate",
    "epoch",
    "skipped_steps",
    "regularization",
    "images_per_second",
    "winds_down_to",
)
TUNED = "tuned_"  # and then a sampling option, as it was chosen for that step's checkpoint
EVAL_FIGURES = ("held_out_error", "train_error", "copy_", "novelty", "basis", "sampling", TUNED)
QUALITY_FIGURES = ("kid", "kid_error", "kid_samples", "kid_basis", "recall")
MOST_ERROR_CHARACTERS = 500
STATUS_LOCK = threading.Lock()  # the checkpoint thread updates the status too


def comparable_rows(rows: Iterable[Row]) -> list[Row]:
    """Those whose held-out error was measured on the same images as the latest."""
    measured = [row for row in rows if "held_out_error" in row]
    return [row for row in measured if row.get("basis") == measured[-1].get("basis")]


def tuned_options(row: Row) -> dict[str, float]:
    return {name.removeprefix(TUNED): value for name, value in row.items() if name.startswith(TUNED)}


def lowest_error_row(rows: Iterable[Row]) -> Row | None:
    """The first of lowest held-out error, if any row has one."""
    return min(comparable_rows(rows), key=lambda row: row["held_out_error"], default=None)


def read_rows(file: Path) -> list[Row]:
    rows = []
    with suppress(FileNotFoundError):
        for line in file.read_bytes().splitlines():
            with suppress(ValueError):  # a kill can tear the last line
                rows.append(json.loads(line))
    return rows


def write_rows(file: Path, rows: Iterable[Row]) -> None:
    with replacing(file) as partial:
        partial.write_text("".join(json.dumps(row) + "\n" for row in rows))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.status_file = path / "status.json"
        self.metrics_file = path / "metrics.jsonl"
        self.images_file = path / "images.jsonl"
        self.summary_file = path / "summary.json"
        self.scores_file = path / "scores.jsonl"
        self.report_file = path / "report.html"
        self.stop_file = path / "STOP"
        self.checkpoints = path / "checkpoints"
        self.samples = path / "samples"
        self.animation = self.samples / "trajectory.gif"

    def picture(self, name: str) -> Path:
        return self.samples / f"{name}.png"

    def preview(self, step: int) -> Path:
        return self.picture(f"step_{step:08d}")

    def trace(self, step: int) -> Path:
        return self.path / "traces" / f"step_{step:08d}.json"

    def is_run(self) -> bool:
        return self.status().get("format") is not None or any(self.checkpoints.glob("step_*/manifest.json"))

    def check_usable(self) -> None:
        """A folder that holds someone else's files under our names is left alone."""
        ours = (self.config_file, self.status_file, self.metrics_file, self.images_file, self.report_file)
        taken = [
            path.name
            for path in (*ours, self.summary_file, self.scores_file, self.checkpoints, self.samples)
            if path.exists()
        ]
        if taken and not self.is_run():
            raise UserError(f"{self.path} is not a run folder but holds {', '.join(taken)}; choose another --out")

    def read_config(self) -> Config | None:
        if not (self.is_run() and self.config_file.exists()):
            return None
        options = read_yaml(self.config_file)
        return validate(Config, options) if options else None

    def write_config(self, config: Config) -> None:
        content = CommentedMap(config.as_file())
        content.yaml_set_comment_before_after_key(
            PLANNED, "Not options: this shows which budget above you have edited."
        )
        with replacing(self.config_file) as partial:
            YAML().dump(content, partial)

    def status(self) -> dict[str, Any]:
        """Holds `state` (running, stopped, failed or finished), because launchers do not pass exit codes on."""
        status = read_json(self.status_file)
        check_format(status, self.status_file)
        return status

    def update_status(self, **changes: Any) -> None:
        with STATUS_LOCK:
            write_json(self.status_file, self.status() | changes | {"format": FORMAT})

    def record_failure(self, error: str) -> None:
        """A full disk has no room for a new file, but the old one's block can be written over."""
        try:
            self.update_status(state="failed", error=error)
        except OSError:
            with STATUS_LOCK, self.status_file.open("r+b") as file:
                status = json.dumps(self.status() | {"state": "failed", "error": error[:MOST_ERROR_CHARACTERS]})
                file.write(status.encode().ljust(self.status_file.stat().st_size))

    def metrics(self) -> list[Row]:
        return read_rows(self.metrics_file)

    def append_metrics(self, row: Row) -> None:
        with self.metrics_file.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def write_metrics(self, rows: Iterable[Row]) -> None:
        write_rows(self.metrics_file, rows)

    def scores(self) -> list[Row]:
        """What `imago evaluate` and `imago compare` have found, from the oldest on."""
        return read_rows(self.scores_file)

    def add_score(self, score: Row) -> None:
        """It replaces an earlier one of the same checkpoint, made in the same way."""
        others = [each for each in self.scores() if (each["step"], each["method"]) != (score["step"], score["method"])]
        write_rows(self.scores_file, [*others, score])

    def rewind(self, step: int, is_finished: bool) -> list[Row]:
        """Forgets the rows and pictures after `step`, which are about to be trained again, and returns the rest."""
        rows = [row for row in self.metrics() if row["step"] <= step]
        self.write_metrics(rows)
        if scores := self.scores():
            write_rows(self.scores_file, (score for score in scores if score["step"] <= step))
        numbered = (re.fullmatch(r"(?:step|neighbours)_(\d{8,})\.png", path.name) for path in self.samples.glob("*"))
        stale = [self.samples / match[0] for match in numbered if match and int(match[1]) > step]
        if not is_finished:
            stale += [*map(self.picture, ("final", "trajectory", "described")), self.animation]
        if not step:
            stale += [self.picture("neighbours"), self.report_file]
        for path in stale:
            path.unlink(missing_ok=True)
        return rows
