"""A model that is named by a folder or by a Hub id."""

import re
from contextlib import suppress
from pathlib import Path

from trainer.data.sources.hub import latest_commit
from trainer.errors import UserError
from trainer.files import expanded
from trainer.text import HUB_ID, cause

DATA_ONLY = ["*.json", "*.safetensors"]


def fetch(source: str, commit: str | None = None) -> tuple[Path, str | None]:
    """The folder, and its commit if it is from the Hub, which gives only configs and safetensors: no code or pickle."""
    path = expanded(source)
    if path.is_dir():
        return path, None
    if path.exists() or not re.fullmatch(HUB_ID, source) or path.parent.is_dir():
        raise UserError(f"there is no folder {source}")

    from huggingface_hub import snapshot_download

    failure = failure_to_reach(source, commit)
    try:
        folder = snapshot_download(
            source,
            revision=commit,
            allow_patterns=DATA_ONLY,
            ignore_patterns=["*.fp16.*"],
            local_files_only=bool(failure),
        )
    except Exception as error:
        model = f"model at commit {commit}" if commit else "model"
        raise UserError(
            f"there is no folder {source}, and the Hub gave no such {model}: {failure or cause(error)}"
        ) from None
    return Path(folder), Path(folder).name  # the Hub's cache names each snapshot by its commit


def fetch_pinned(source: str, commit: str | None) -> tuple[Path, str | None]:
    """At that commit if it can be had. Otherwise as it is now, so the caller must compare the content."""
    if commit:
        with suppress(UserError):  # an erased commit, or another repository: the same content will do
            return fetch(source, commit)
    return fetch(source)


def at_hand(model: str) -> Path | None:
    """The folder of a Hub model that has been downloaded whole, without asking the network."""
    from huggingface_hub import try_to_load_from_cache

    files = [try_to_load_from_cache(model, name) for name in ("config.json", "model.safetensors")]
    return Path(files[0]).parent if isinstance(files[0], str) and isinstance(files[1], str) else None


def failure_to_reach(model: str, commit: str | None) -> str | None:
    """Asked first, since a download's own first request has no time-out."""
    try:
        latest_commit(model, commit, "model")
    except Exception as error:
        return cause(error)
    return None
