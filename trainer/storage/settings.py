"""Saving sampling options into a run or an export, for all that later draws from it."""

from pathlib import Path

from trainer.claim import is_in_use
from trainer.config.flags import Options
from trainer.errors import UserError
from trainer.files import read_json, write_json
from trainer.storage import FORMAT, export
from trainer.storage.run_folder import RunFolder
from trainer.storage.saved_model import SavedModel


def save_sampling(model: SavedModel, folder: Path, changes: Options) -> None:
    """`model` is what `folder` gives now. Options that are not changed keep its values, even those that were tuned."""
    sampling = model.config.with_sampling(changes).sampling.model_dump()
    if sampling["autoguidance"] != 1 and not model.guide:
        raise UserError("this model was trained without a guide, so its autoguidance can only be 1")
    if not model.tracked and sampling["ema_length"] not in (None, model.ema_length):
        raise UserError(f"{folder} holds one weight average; save another EMA length into its run, and export that")
    if config := RunFolder(folder).read_config():
        if is_in_use(folder):
            raise UserError(f"{folder} is still training; stop it, or save the settings when it has finished")
        still_tuned = [name for name in config.eval.tune if name not in changes]
        RunFolder(folder).write_config(config.with_sampling(sampling).updated({"eval.tune": still_tuned}))
    elif (folder / export.WEIGHTS).exists():
        content = read_json(folder / export.CONFIG)
        content["config"]["sampling"] = sampling
        if "untuned" in content:  # which --init starts from
            content["untuned"] |= {name: sampling[name] for name in changes}
        write_json(folder / export.CONFIG, content | {"format": max(FORMAT, content["format"])})
    else:
        raise UserError(
            f"settings are saved into a run's or an export's folder, and {folder} is neither; export it first"
        )
