"""The format version of run folders, checkpoints and exports. tests/storage/formats holds samples of each."""

from pathlib import Path
from typing import Any

from trainer.errors import UserError

FORMAT = 2


def check_format(content: dict[str, Any], path: Path) -> None:
    if isinstance(version := content.get("format"), int) and version > FORMAT:
        raise UserError(f"{path} has format version {version}, and this Imago reads up to {FORMAT}: upgrade Imago")
