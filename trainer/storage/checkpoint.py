"""The checkpoint format: a manifest and one safetensors shard per rank, each with its hash."""

import hashlib
import json
import logging
import re
import shutil
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainer.config.run import Config
from trainer.errors import UserError
from trainer.files import flush, read_json, write_json
from trainer.storage import FORMAT, check_format

logger = logging.getLogger(__name__)
MANIFEST = "manifest.json"


class DamagedError(UserError):
    pass


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_hash(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    # safetensors writes for its owner alone; like any other file, this one should follow the user's umask.
    with suppress(OSError):
        path.chmod(path.parent.stat().st_mode & 0o666)
    flush(path)


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def verified(cls, path: Path) -> "Checkpoint":
        """Raises DamagedError for wrong or missing bytes only: an unreadable disk says nothing of the checkpoint."""
        if not (manifest := read_json(path / MANIFEST)):
            raise DamagedError(f"{path / MANIFEST} is missing or unreadable")
        recorded = manifest.pop("sha256", None)
        check_format(manifest, path)
        if content_hash(manifest) != recorded:
            raise DamagedError(f"{path / MANIFEST} does not match its hash")
        for name, expected in manifest["shards"].items():
            if not (path / name).is_file():
                raise DamagedError(f"{path / name} is missing")
            if file_hash(path / name) != expected:
                raise DamagedError(f"{path / name} is truncated or corrupt: it does not match its hash")
        return cls(path, manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def config(self) -> Config:
        return Config.stored(self.manifest["config"])

    def tensors(self, prefix: str = "") -> dict[str, Tensor]:
        shards = (read_tensors(self.path / name, prefix) for name in self.manifest["shards"])
        return {name: tensor for shard in shards for name, tensor in shard.items()}


def checkpoint_path(root: Path, step: int) -> Path:
    return root / f"step_{step:08d}"


def published(root: Path) -> dict[int, Path]:
    """Checkpoints by step, newest first."""
    found = {int(path.name[5:]): path for path in root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)}
    return dict(sorted(found.items(), reverse=True))


def milestones(root: Path) -> set[int]:
    """The steps that were milestones under the options that they were saved with."""
    found = set()
    for step, path in published(root).items():
        with suppress(KeyError, TypeError):  # a damaged one says nothing
            every = read_json(path / MANIFEST)["config"]["checkpoint"]["milestones"]
            if every and step % every == 0:
                found.add(step)
    return found


def newest_good(root: Path, set_aside: bool = False) -> Checkpoint | None:
    """None if there are no checkpoints. If all are damaged it raises, and moves nothing."""
    damage: dict[Path, DamagedError] = {}
    for path in published(root).values():
        try:
            checkpoint = Checkpoint.verified(path)
        except DamagedError as error:
            damage[path] = error
            continue
        for damaged, reason in damage.items():
            where = f"Set aside as {move_aside(damaged)}" if set_aside else "Skipped"
            logger.warning("Damaged checkpoint: %s. %s.", reason, where)
        return checkpoint
    if damage:
        reasons = "".join(f"\n  {reason}" for reason in damage.values())
        raise UserError(f"no checkpoint in {root} is whole; restore one, or train in another --out:{reasons}")
    return None


def move_aside(path: Path) -> Path:
    destination = path.parent / "damaged" / f"{path.name}-{uuid.uuid4().hex[:6]}"
    destination.parent.mkdir(exist_ok=True)
    return path.rename(destination)


def staging_path(root: Path, step: int, attempt: str) -> Path:
    return root / f".partial-{step}-{attempt}"


def write_shard(staging: Path, rank: int, ranks: int, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    staging.mkdir(parents=True, exist_ok=True)
    path = staging / f"shard-{rank:05d}-of-{ranks:05d}.safetensors"
    write_tensors(path, tensors)
    return {path.name: file_hash(path)}


def publish(staging: Path, manifest: dict[str, Any]) -> None:
    manifest = {"format": FORMAT} | manifest
    for name in manifest["shards"]:
        if not (staging / name).exists():
            raise UserError(f"{name} did not appear in {staging}: --out must be on storage that all nodes share")
    write_json(staging / MANIFEST, manifest | {"sha256": content_hash(manifest)})
    staging.rename(checkpoint_path(staging.parent, manifest["step"]))
    flush(staging.parent)


def prune(root: Path, keep: int, protected: Collection[int]) -> None:
    for step, path in list(published(root).items())[keep:]:
        if step not in protected:
            # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
            path.rename(staging_path(root, step, "pruned"))
    remove_partial(root)


def remove_partial(root: Path) -> None:
    for path in root.glob(".partial-*"):
        shutil.rmtree(path, ignore_errors=True)
