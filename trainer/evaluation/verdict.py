"""What a run's evaluations say, in plain words."""

from collections.abc import Sequence
from typing import Any

from trainer.storage.copy_history import records_of
from trainer.storage.run_folder import best_row, comparable_rows

OVERFIT_RISE = 1.03


def warnings_of(rows: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Sentences by title, on the latest evaluation."""
    found = {}
    if best := best_row(rows):
        latest = comparable_rows(rows)[-1]
        if (rise := latest["held_out_error"] / best["held_out_error"]) > OVERFIT_RISE:
            learning = latest["train_error"] < best["train_error"]
            found["The held-out error has turned upward"] = (
                f"It is {rise - 1:.0%} above its best, at step {best['step']}"
                + (", while the training error falls: the model is memorising" if learning else "")
                + ". Samples can still improve after that; to compare, pass --best to `imago sample` or `imago export`."
            )
    records = list(records_of(rows).values())
    if records and records[-1].is_over_limit:
        found["The model copies its training images"] = (
            f"At step {records[-1].step}, {records[-1]}; see samples/neighbours.png. More images would help."
        )
    if decided := next((row for row in rows if row.get("winds_down_to", 0) >= rows[-1]["step"]), None):
        found["The run ends early"] = (
            f"At step {decided['step']}, {decided['copy_rate']:.1%} of its samples were near-copies, and "
            "regularisation could rise no further. More training would only memorise, so it winds down to step "
            f"{decided['winds_down_to']}."
        )
    return found


def verdict_of(rows: Sequence[dict[str, Any]]) -> str:
    if found := warnings_of(rows):
        return " ".join(f"{title}. {detail}" for title, detail in found.items())
    sentences = []
    errors = [row["held_out_error"] for row in comparable_rows(rows)]
    if len(errors) > 1:
        is_falling = errors[-1] < 0.99 * min(errors[:-1])
        sentences.append(
            "The held-out error is still falling, so a longer run should be better."
            if is_falling
            else "The held-out error has levelled off."
        )
    if records := list(records_of(rows).values()):
        sentences.append(f"{records[-1]}.")
    return " ".join(sentences)
