"""How many passes over its images are left to a fine-tune before it may copy them. Its source's passes count too."""

from contextlib import suppress

import numpy as np

from trainer.data.image_list import ImageList
from trainer.errors import UserError
from trainer.run.inputs import Inputs
from trainer.run.run_data import RunData
from trainer.storage.run_folder import RunFolder
from trainer.storage.safe_steps import SAFE_PASSES, stored_safe_steps
from trainer.storage.saved_model import SavedModel


def safe_passes(inputs: Inputs, folder: RunFolder) -> int:
    config, data = inputs.config, inputs.data
    if inputs.source:
        passes = int(left_by(inputs.source, data))
    elif config.init and config.batch and (steps := folder.status().get("safe_steps")) is not None:
        passes = round(steps * config.batch * data.repeats / len(data.train))  # as it began: the source may be gone
    else:
        passes = SAFE_PASSES
    return min(max(0, passes), SAFE_PASSES)


def left_by(source: SavedModel, data: RunData) -> float:
    """A run has a list of its images. Of an export, we can only tell whether it had exactly these."""
    batch, rows = source.config.batch or 0, data.selection.train.rows
    if source.run:
        with suppress(UserError):
            entries = ImageList.read(source.run.images_file).entries
            seen = entries[~entries["is_held_out"]]
            if np.isin(data.images.ids[rows], seen["id"]).any() or np.isin(data.images.looks[rows], seen["look"]).any():
                return (stored_safe_steps(source.run, source.run.metrics()) - source.step) * batch / len(seen)
    if source.pins.get("data", {}).get("sha256") == data.fingerprint:
        return SAFE_PASSES - source.step * batch * data.repeats / len(data.train)
    return SAFE_PASSES
