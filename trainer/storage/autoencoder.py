"""Finds an autoencoder's files, and makes sure that they are the ones a model was trained with."""

import json
from pathlib import Path
from typing import Any

from trainer.errors import UserError
from trainer.storage.checkpoint import content_hash, file_hash
from trainer.storage.hub_models import fetch_pinned
from trainer.storage.saved_model import Pin, at_commit
from trainer.text import cause

CONFIG, WEIGHTS = "config.json", "diffusion_pytorch_model"
IF_MOVED = "name its place with --model.autoencoder when you train, or as `autoencoder` in the run's config.yaml"


def weight_files(folder: Path) -> list[Path]:
    """Those that diffusers reads: one file, or shards and their index. Variants such as fp16 are not among them."""
    patterns = ".safetensors", "-*-of-*.safetensors", ".safetensors.index.json"
    return sorted(file for pattern in patterns for file in folder.glob(WEIGHTS + pattern))


def settings_of(folder: Path) -> dict[str, Any]:
    """The config, without the path that it was once loaded from."""
    try:
        settings = json.loads((folder / CONFIG).read_bytes())
        return {name: value for name, value in settings.items() if name != "_name_or_path"}
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"{folder} holds no AutoencoderKL: cannot read its {CONFIG} ({cause(error)})") from None


def folder_hash(folder: Path) -> str:
    settings = {name: value for name, value in settings_of(folder).items() if not name.startswith("_")}
    return content_hash({"config": settings, "weights": [file_hash(file) for file in weight_files(folder)]})


def find_autoencoder(source: str, pin: Pin) -> tuple[Path, Pin]:
    """The folder and its whole pin. What `pin` already says must hold."""
    try:
        folder, commit = fetch_pinned(source, pin.get("commit"))
    except UserError as error:
        advice = f". If it has moved, {IF_MOVED}" if "sha256" in pin else ""
        raise UserError(f"cannot open the autoencoder: {error}{advice}") from None
    sha256 = folder_hash(folder)
    if pin.get("sha256", sha256) != sha256:
        original = f", which was at commit {pin['commit']}" if "commit" in pin else ""
        raise UserError(
            f"the autoencoder {source} is not the one that this model was trained with{original}: its weights or its "
            f"config differ. Restore that one, or {IF_MOVED}"
        )
    return folder, {"sha256": sha256, "normalized": pin.get("normalized", False)} | at_commit(commit)
