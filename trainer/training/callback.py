"""Whatever a run does between its steps."""

import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from trainer.errors import UserError
from trainer.storage.run_folder import EVAL_FIGURES, QUALITY_FIGURES, TRAIN_FIGURES, Row

if TYPE_CHECKING:
    from trainer.training.trainer import Trainer


def is_multiple(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)


class Callback:
    """Every rank calls every method, so all ranks must agree on when it is due. Write files on the main one only."""

    every: int | None = None

    def is_due(self, trainer: "Trainer") -> bool:
        return is_multiple(trainer.step, self.every)

    def run(self, trainer: "Trainer") -> Row | None:
        """The numbers that it returns join this step's row, in metrics.jsonl and W&B."""
        return None

    def on_row(self, trainer: "Trainer", row: Row) -> None:
        """Sees a step's whole row, once all that was due has run."""

    def running(self, trainer: "Trainer") -> AbstractContextManager[None]:
        """Is entered before a launch's first step, and left after its last."""
        return nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """What the checkpoint keeps for it, as JSON. A resume runs it again at that step, from its state before."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("trainer.")

    @property
    def has_state(self) -> bool:
        return bool(self.state_dict())


def plain(value: Any) -> Any:
    """Tensors and arrays as Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def checked_figures(callback: Callback, returned: object) -> Row:
    """What `run` returned, as plain numbers. Those that are not finite are left out, since JSON has none."""
    if returned is None or callback.is_built_in:
        return returned or {}  # type: ignore[return-value]
    figures: Row = (
        {name: plain(value) for name, value in returned.items()} if isinstance(returned, dict) else {"": None}
    )
    for name, value in figures.items():
        if not (isinstance(name, str) and isinstance(value, int | float)):
            raise UserError(f"{type(callback).__name__}.run must return None or a dict of numbers by name")
        if name in (*TRAIN_FIGURES, *QUALITY_FIGURES) or name.startswith(EVAL_FIGURES):
            raise UserError(f"{type(callback).__name__}.run returns {name!r}, which is Imago's own figure; rename it")
    return {name: value for name, value in figures.items() if math.isfinite(value)}


def stored_state(callback: Callback) -> dict[str, Any]:
    """A copy, as a checkpoint would give it back."""
    try:
        return json.loads(json.dumps(state, default=plain)) if (state := callback.state_dict()) else {}
    except (TypeError, ValueError) as error:
        raise UserError(f"the state_dict of {type(callback).__name__} must be JSON: {error}") from None


def named_callbacks(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """By class and by place among that class's, so that adding another kind to a run disturbs none."""
    names = [type(callback).__name__ for callback in callbacks]
    return {f"{name}-{names[:index].count(name)}": callbacks[index] for index, name in enumerate(names)}
