"""Which of a run's checkpoints `--best` takes."""

from collections.abc import Container, Iterable, Sequence

from trainer.storage.copy_history import records_of
from trainer.storage.run_folder import Row, lowest_error_row


def scored_rows(rows: Iterable[Row]) -> list[Row]:
    """Those whose KID was measured in the same way as the latest."""
    measured = [row for row in rows if "kid_basis" in row]
    return [row for row in measured if row["kid_basis"] == measured[-1]["kid_basis"]]


def lowest_kid_row(rows: Sequence[Row], among: Container[int] | None = None) -> Row | None:
    """KID rewards copies, so a step counts only if the run had not begun to copy, or had been shown to have stopped."""
    records, scored = records_of(rows), {row["step"]: row for row in scored_rows(rows)}
    candidates, is_copying = [], False
    for step in sorted(records.keys() | scored.keys()):
        if record := records.get(step):
            is_copying = record.is_over_limit or (is_copying and not record.passes)
        if step in scored and not is_copying and (among is None or step in among):
            candidates.append(scored[step])
    return min(candidates, key=lambda row: row["kid"], default=None)


def best_step(rows: Sequence[Row], among: Container[int] | None = None) -> int | None:
    """That of lowest KID. Where there is none to go by, that of lowest held-out error."""
    best = lowest_kid_row(rows, among) or lowest_error_row(row for row in rows if among is None or row["step"] in among)
    return best["step"] if best else None
