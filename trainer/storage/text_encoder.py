"""Finds a text encoder's files, and makes sure that they are the ones a model was trained with."""

import json
import shutil
from pathlib import Path

from trainer.errors import UserError
from trainer.files import write_json
from trainer.storage.checkpoint import content_hash, file_hash
from trainer.storage.hub_models import fetch_pinned
from trainer.storage.saved_model import Pin, at_commit

FOLDER = "text_encoder"
IF_MOVED = "name its place with --condition.encoder when you train, or as `encoder` in the run's config.yaml"


def find_encoder(source: str, pin: Pin) -> tuple[Path, Pin]:
    """The folder and its whole pin. What `pin` already says must hold."""
    try:
        folder, commit = fetch_pinned(source, pin.get("commit"))
    except UserError as error:
        raise UserError(f"cannot open the text encoder: {error}. Offline, or if it has moved, {IF_MOVED}") from None
    files = sorted([*folder.glob("model*.safetensors"), *folder.glob("tokenizer.json")])
    if len(files) < 2:
        raise UserError(f"{source} is no text encoder: it needs model.safetensors and tokenizer.json")
    sha256 = content_hash({"files": [file_hash(file) for file in files]})
    if pin.get("sha256", sha256) != sha256:
        raise UserError(
            f"{source} is not the text encoder that this model was trained with. Restore that, or {IF_MOVED}"
        )
    return folder, {"sha256": sha256} | at_commit(commit)


def copy_encoder(source: Path, folder: Path) -> None:
    """Without the paths that it was once loaded from."""
    folder.mkdir()
    for file in (*source.glob("model*.safetensors*"), source / "tokenizer.json"):
        shutil.copyfile(file, folder / file.name)
    for name in ("config.json", "tokenizer_config.json", "special_tokens_map.json"):
        if (source / name).exists():
            settings = json.loads((source / name).read_bytes()).items()
            write_json(folder / name, {key: value for key, value in settings if not key.endswith(("_path", "_file"))})
