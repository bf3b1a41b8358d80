"""Our export: config.json and the EMA weights."""

import json
import shutil
from pathlib import Path

from safetensors import SafetensorError

from trainer.config.model import SamplingConfig
from trainer.config.run import Config
from trainer.errors import UserError
from trainer.files import write_json
from trainer.storage import FORMAT, check_format, text_encoder
from trainer.storage.autoencoder import find_autoencoder, settings_of, weight_files
from trainer.storage.checkpoint import file_hash, read_tensors, write_tensors
from trainer.storage.saved_model import SavedModel

CONFIG, WEIGHTS, AUTOENCODER = "config.json", "model.safetensors", "autoencoder"
GUIDE = "guide."
# The files of an ONNX export, whose script names them too.
ONNX_GRAPH, ONNX_WEIGHTS, ONNX_ABOUT = "model.onnx", "model.onnx.data", "onnx.json"
ONNX_SCRIPT, ONNX_TOKENIZER = "sample.py", "tokenizer.json"


def write_export(model: SavedModel, folder: Path) -> None:
    pins, config = dict(model.pins), model.config
    if source := model.autoencoder:
        config, pin = config.updated({"model.autoencoder": source}), pins.get("autoencoder", {})
        if source != model.config.model.autoencoder or "commit" not in pin:
            place, pin = find_autoencoder(source, pin)
            pins["autoencoder"] = pin
            if "commit" not in pin:
                # Nobody else has this folder, so it travels with the model.
                config = config.updated({"model.autoencoder": str(place.absolute())})  # so that its path is cut
                (folder / AUTOENCODER).mkdir()
                for file in weight_files(place):
                    shutil.copyfile(file, folder / AUTOENCODER / file.name)
                write_json(folder / AUTOENCODER / CONFIG, settings_of(place))
    if source := model.encoder:
        config = config.updated({"condition.encoder": source})
        if "commit" not in pins["encoder"] or Path(source).is_dir():
            text_encoder.copy_encoder(
                text_encoder.find_encoder(source, pins["encoder"])[0], folder / text_encoder.FOLDER
            )
    write_tensors(folder / WEIGHTS, model.weights | {GUIDE + name: each for name, each in model.guide.items()})
    content = {"format": FORMAT, "step": model.step, "classes": model.classes, "config": config.shareable()}
    content["class_counts"] = model.class_counts
    content["untuned"] = (model.untuned or config.sampling).model_dump()
    write_json(
        folder / CONFIG, content | {"pins": pins, "scheduler": model.scheduler, "sha256": file_hash(folder / WEIGHTS)}
    )


def read_export(folder: Path, origin: str) -> SavedModel:
    try:
        content = json.loads((folder / CONFIG).read_bytes())
        check_format(content, folder)
        config = Config.stored(content["config"])
        if file_hash(folder / WEIGHTS) != content["sha256"]:
            raise UserError(f"{folder / WEIGHTS} is truncated or corrupt: it does not match its hash")
        if (folder / AUTOENCODER).is_dir():
            config = config.updated({"model.autoencoder": str((folder / AUTOENCODER).absolute())})
        if (folder / text_encoder.FOLDER).is_dir():
            config = config.updated({"condition.encoder": str((folder / text_encoder.FOLDER).absolute())})
        classes, weights = tuple(content["classes"]), read_tensors(folder / WEIGHTS)
        guide = {name.removeprefix(GUIDE): weights.pop(name) for name in list(weights) if name.startswith(GUIDE)}
        pins, scheduler = content.get("pins", {}), content.get("scheduler", {})
        untuned = SamplingConfig(**content["untuned"]) if "untuned" in content else None
        return SavedModel(
            config,
            classes,
            weights,
            content["step"],
            origin,
            pins=pins,
            scheduler=scheduler,
            guide=guide,
            untuned=untuned,
            class_counts=content.get("class_counts", {}),
        )
    except (FileNotFoundError, KeyError, ValueError, SafetensorError) as error:
        raise UserError(f"{origin} is not a whole Imago export ({type(error).__name__}: {error})") from None
