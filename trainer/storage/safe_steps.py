"""The steps before which a stored run had seen no image often enough to memorise it."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from trainer.errors import UserError
from trainer.storage.run_folder import Row, RunFolder

SAFE_PASSES = 64
"""Over an image. In the runs of docs/copying.md, reaching the limit took over twice as many."""


def stored_safe_steps(run: RunFolder, rows: Sequence[Row]) -> float:
    """Formats 1 to 4 overlooked the repeats within a rare class, so theirs are counted from the list of images."""
    status = run.status()
    # Any write to the status raises its format, but the summary, from format 5, is written after the safe steps.
    if "safe_steps" in status and run.summary_file.exists():
        return status["safe_steps"]
    steps_per_epoch = next((row["step"] / row["epoch"] for row in rows if "epoch" in row), 0)
    try:
        counted = SAFE_PASSES * steps_per_epoch / most_repeats(run.images_file.resolve())
    except UserError:
        return 0
    return min(counted, status.get("safe_steps", counted))


@cache  # a list is never edited, and one command asks several times
def most_repeats(images_file: Path) -> int:
    from trainer.data.image_list import ImageList  # which imports torch
    from trainer.data.repeats import repeats_by_label

    entries = ImageList.read(images_file).entries
    train = entries[~entries["is_held_out"]]
    looks = train["look"] if train["look"].any() else train["id"]  # format 1 hashed only the files
    return max(repeats_by_label(looks, train["label"]).values(), default=1)
