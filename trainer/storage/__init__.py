"""What is kept on disk: run folders, checkpoints and exports. No pickle is written or read."""

from pathlib import Path
from typing import Any

from trainer.errors import UserError

FORMAT = 6
"""The version of all three. tests/storage/formats holds samples of each version."""


def check_format(content: dict[str, Any], path: Path) -> None:
    if isinstance(version := content.get("format"), int) and version > FORMAT:
        raise UserError(f"{path} has format version {version}, and this Imago reads up to {FORMAT}: upgrade Imago")
