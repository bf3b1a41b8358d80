"""What a run's evaluations say, in plain words."""

import math
from collections.abc import Sequence
from itertools import pairwise

from trainer.storage.best import scored_rows
from trainer.storage.copy_history import CLASSES_NAMED, records_of, standing_record
from trainer.storage.copy_tally import CONFIDENCE_Z
from trainer.storage.run_folder import Row, comparable_rows, lowest_error_row
from trainer.text import listed

OVERFIT_RISE, USUAL_NOVELTY = 1.03, 0.95
LEAST_FALL = 0.2  # the end of the schedule improves even a network that has no more to learn
EARLIEST_SHARE, LATEST_SHARE = 0.3, 0.8  # of the run, for the score that the last is compared with


def warnings_of(rows: Sequence[Row]) -> dict[str, str]:
    """Sentences by title, on the latest evaluation."""
    found = {}
    if (record := standing_record(rows)) and record.is_over_limit:
        whose = "of that class " if len(record.copying_classes) == 1 else ""
        found["The model copies its training images"] = (
            f"At step {record.step}, {record}. See samples/neighbours.png. More images {whose}would help, and "
            "`imago sample --no-copies` leaves the copies out."
        )
    if best := lowest_error_row(rows):
        latest = comparable_rows(rows)[-1]
        if (rise := latest["held_out_error"] / best["held_out_error"]) > OVERFIT_RISE:
            is_learning = latest["train_error"] < best["train_error"]
            found["The held-out error has turned upward"] = (
                f"It is {rise - 1:.0%} above its best, at step {best['step']}"
                + (", while the training error falls: the model is overfitting" if is_learning else "")
                + ". Samples can still improve after that; `imago compare` scores checkpoints side by side."
            )
    if decided := next((row for row in rows if row.get("winds_down_to", 0) >= rows[-1]["step"]), None):
        found["The run ends early"] = (
            f"At step {decided['step']} its samples held too many near-copies, and regularisation could rise no "
            f"further. More training would only memorise, so it winds down to step {decided['winds_down_to']}."
        )
    return found


def is_memorising(rows: Sequence[Row]) -> bool:
    record = standing_record(rows)
    return any(row.get("regularization") for row in rows) or bool(record and record.novelty < USUAL_NOVELTY)


def would_longer_help(rows: Sequence[Row]) -> tuple[bool | None, str]:
    """The answer, which is None where it cannot be told, and the reason. The denoising error cannot tell."""
    scored = scored_rows(rows)
    if not scored or scored[-1]["step"] < LATEST_SHARE * rows[-1]["step"]:
        return None, "its latest samples have no KID. The same command with --eval.quality 128 scores its checkpoints"
    last = scored[-1]
    earlier = [row for row in scored if EARLIEST_SHARE <= row["step"] / last["step"] <= LATEST_SHARE]
    if not earlier:
        return None, f"the KID is {last['kid']:.3g} at step {last['step']}, with none from mid-run to compare"
    middle = min(earlier, key=lambda row: abs(row["step"] - last["step"] / 2))
    fall, chance = middle["kid"] - last["kid"], CONFIDENCE_Z * math.hypot(middle["kid_error"], last["kid_error"])
    change = f"from {middle['kid']:.3g} at step {middle['step']} to {last['kid']:.3g} at step {last['step']}"
    if abs(fall) <= chance:
        return None, f"the KID went {change}, and chance alone moves it by up to {chance:.2g}"
    if fall > 0 and last["kid"] <= CONFIDENCE_Z * last["kid_error"]:
        return None, f"the KID fell {change}, which so few samples cannot tell from 0"
    if fall < 0:
        return False, f"the KID rose {change}. --best takes the checkpoint where it was lowest"
    if fall < LEAST_FALL * middle["kid"]:
        return None, f"the KID fell only {change}, which the falling learning rate may explain"
    if is_memorising(rows):
        return None, f"the KID fell {change}, but the model has begun to memorise, which lowers it too"
    return True, f"the KID fell {change}"


def advice_on_length(rows: Sequence[Row]) -> str:
    helps, reason = would_longer_help(rows)
    if helps is not None:
        return f"A longer run is {'likely' if helps else 'unlikely'} to help: {reason}."
    errors = [row["held_out_error"] for row in comparable_rows(rows)]
    has_fallen = len(errors) > 1 and all(later < earlier for earlier, later in pairwise(errors))
    opening = "The held-out error fell at every evaluation. " if has_fallen else ""
    return f"{opening}Imago cannot tell whether a longer run would help: {reason}."


def earlier_copying(rows: Sequence[Row]) -> str | None:
    """A class that has been held back is still the one that needs more images."""
    steps = {name: step for step, record in records_of(rows).items() for name in record.copying_classes}
    if not steps:
        return None
    names = listed([f"class '{name}' at step {step}" for name, step in steps.items()], CLASSES_NAMED)
    text = f"Earlier checks found copies in {names}. More images would help there"
    is_regularised = any(row.get("regularization") for row in rows)
    return text + (", since the regularisation that holds copying back weakens every class." if is_regularised else ".")


def findings_of(rows: Sequence[Row]) -> list[str]:
    """The warnings first. Nothing is said of the length of a run that copies, whose KID the copies flatter."""
    found = [f"{title}. {detail}" for title, detail in warnings_of(rows).items()]
    record = standing_record(rows)
    if record and record.is_over_limit:
        return found
    if comparable_rows(rows) or scored_rows(rows):
        found.append(advice_on_length(rows))
    return [*found, f"{record}.", *filter(None, [earlier_copying(rows)])] if record else found


def verdict_of(rows: Sequence[Row]) -> str:
    return " ".join(findings_of(rows))
