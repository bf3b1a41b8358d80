"""What a run folder remembers about its W&B run from one attempt to the next."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainer.files import read_json, write_json


@dataclass
class WandbLedger:
    """Every row up to `step` is on the server or in one of the offline `records`, so `wandb sync` misses none."""

    file: Path
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    is_online: bool = False
    """Whether the latest attempt to train was."""
    step: int = 0
    records: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path, run_id: str) -> "WandbLedger":
        file = folder / "wandb" / f"{run_id}.json"
        return cls(file, **read_json(file))

    def write(self) -> None:
        self.file.parent.mkdir(exist_ok=True)
        write_json(self.file, {name: value for name, value in asdict(self).items() if name != "file"})

    def retire_other_records(self) -> None:
        """Their rows are sent or recorded anew, so `wandb sync` must skip them, which its own marker makes it do."""
        for log in self.file.parent.glob(f"offline-run-*/run-{self.file.stem}.wandb"):
            if log.parent.name not in self.records:
                log.with_suffix(".wandb.synced").touch()

    def note_server(self, step: int) -> None:
        """The server has the rows up to `step`, and is to get the rest from metrics.jsonl."""
        self.step, self.records = step, []
        self.write()
        self.retire_other_records()

    def note_record(self, log: Path, step: int) -> None:
        """A finished offline record holds the rows up to `step`."""
        log.with_suffix(".wandb.synced").unlink(missing_ok=True)  # a sync during the attempt saw only part of it
        self.step = step
        self.records.append(log.parent.name)
        self.write()
