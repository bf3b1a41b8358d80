"""A run's outside inputs: it opens them, holds them to the pins that it has, and pins them for its checkpoints."""

import hashlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainer.config.flags import Options
from trainer.config.model import SamplingConfig
from trainer.config.run import PATH_OPTIONS, Config
from trainer.data.sources.hub import commit_of
from trainer.errors import UserError
from trainer.extras import import_diffusers
from trainer.files import expanded
from trainer.models.codecs import Codec
from trainer.models.registry import Constructor, NetworkType
from trainer.planning.sizing import check_network
from trainer.ranks import Ranks
from trainer.run.condition_defaults import with_condition_defaults, with_upscaler_sampling
from trainer.run.describing import described, with_attributes_of
from trainer.run.fine_tuning import check_binding, fine_tuning_config
from trainer.run.origins import origins, with_values_of
from trainer.run.pair_sets import with_pairs_of
from trainer.run.request import differences
from trainer.run.run_data import RunData
from trainer.sampling.loading import build_codec, network_type
from trainer.sampling.text_encoder import TextEncoder
from trainer.storage.autoencoder import find_autoencoder
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.hub_models import fetch
from trainer.storage.opening import announce, open_model
from trainer.storage.run_folder import RunFolder
from trainer.storage.saved_model import Pin, Pins, SavedModel, at_commit


class Inputs(NamedTuple):
    config: Config
    source: SavedModel | None
    """The --init model, if the run has yet to take its weights."""
    network: NetworkType
    codec: Codec
    encoder: TextEncoder | None
    data: RunData
    recorded: dict[str, Any]
    """What each checkpoint's manifest says of them."""


def open_inputs(
    config: Config,
    given: Options,
    is_new: bool,
    checkpoint: Checkpoint | None,
    folder: RunFolder,
    ranks: Ranks,
    device: torch.device,
    constructor: Constructor | None,
) -> Inputs:
    source, pins, scheduler = None, {}, {}
    autoencoder: Pin = {"normalized": True}
    if checkpoint:
        config = with_stored_paths(config, ranks.from_main(folder.read_config) or config)
        config = ranks.from_main(partial(checked_places, config, given, checkpoint, folder))
        pins, scheduler = dict(checkpoint.manifest.get("pins", {})), checkpoint.manifest.get("scheduler", {})
        autoencoder = pins.get("autoencoder", {})
    elif config.init:
        source, pins["init"] = open_init(ranks, config.init)
        autoencoder, scheduler = source.pins.get("autoencoder", {}), source.scheduler
        if is_new:
            settled = {"precision": config.precision, "trust_code": config.trust_code}
            config = fine_tuning_config(given | settled, source)
        else:
            check_binding(config.options(), source)  # it may have changed since the first attempt
    codec, codec_pins = pinned_codec(ranks, config, autoencoder, device)
    network = network_type(config, constructor)
    check_network(config, network, codec.stride)  # before the images take their time
    if config.model.autoencoder:
        config = config.filled({"dataset.channels": 3})
    if is_new:
        config = ranks.from_main(partial(with_condition_defaults, config, given))
    inherited = source.pins if source and "condition.encoder" not in given else {}
    encoder = pinned_encoder(ranks, config, (pins if checkpoint else inherited).get("encoder", {}), device)
    data, data_pins = pinned_data(ranks, config, checkpoint, folder)
    config = with_values_of(data.images, config)
    if not checkpoint:
        config = with_conditions_of(data, encoder, config)
    data, pins = described(ranks, data, config, encoder), pins | ({"encoder": encoder.pin} if encoder else {})
    if is_new and config.dataset.range:
        config = with_faithful_sampling(config, given)
    elif is_new and config.condition.upscale:
        config = with_upscaler_sampling(config, given)
    recorded = {"classes": data.selection.classes, "data_fingerprint": data.fingerprint, "scheduler": scheduler}
    recorded["class_counts"] = data.class_counts
    return Inputs(config, source, network, codec, encoder, data, recorded | {"pins": pins | codec_pins | data_pins})


def with_conditions_of(data: RunData, encoder: TextEncoder | None, config: Config) -> Config:
    config = with_attributes_of(data, config).updated(
        {"condition.token_width": encoder and encoder.settings.hidden_size}
    )
    pairs = data.train_conditions.pairs
    return config if pairs is None else with_pairs_of(data.images, pairs, config)


def with_faithful_sampling(config: Config, given: Options) -> Config:
    """Guidance makes pictures look better, but widens the spread of measured values. Its time goes to more steps."""
    unguided = {"sampling.autoguidance": 1, "sampling.guidance": 1, "eval.tune": ()}
    options = unguided | {"sampling.steps": max(config.sampling.steps, SamplingConfig().steps)}
    return config.updated({name: value for name, value in options.items() if name not in given})


def with_stored_paths(config: Config, stored: Config) -> Config:
    """A relative path is made absolute only while it exists. Once it is gone, it is still the one that the run has."""
    given, before = config.options(), stored.options()
    paths = {name: expanded(given[name]) for name in PATH_OPTIONS if isinstance(given[name], str)}
    return config.updated({name: before[name] for name in paths if os.path.abspath(paths[name]) == before[name]})  # noqa: PTH100


def init_pin(model: SavedModel) -> Pin:
    """Hashes the weights alone, so that a run, its checkpoint and its export count as the same model."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.weights.items()):
        digest.update(name.encode())
        digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return {"sha256": digest.hexdigest(), "step": model.step}


def open_init(ranks: Ranks, init: str) -> tuple[SavedModel, Pin]:
    def opened(commit: str | None) -> tuple[SavedModel, str | None]:
        folder, commit = fetch(init, commit)
        return replace(open_model(str(folder)), origin=init) if commit else open_model(init), commit

    commit = ranks.from_main(lambda: opened(None)[1])  # one download, and one message if it fails
    model, _ = opened(commit)
    announce(model)
    return model, init_pin(model) | at_commit(commit)


def checked_places(config: Config, given: Options, checkpoint: Checkpoint, folder: RunFolder) -> Config:
    """Accepts another place for the source of a fine-tune or for the autoencoder only if it is the same model."""
    stored, pins = checkpoint.config, checkpoint.manifest.get("pins", {})
    init, autoencoder = given.get("init"), config.model.autoencoder
    # A pinned autoencoder is compared when it is opened. Without a pin, there is only the name to go by.
    named = {"init": init, "model.autoencoder": None if "autoencoder" in pins else autoencoder}
    # The checkpoint has all that the source gave, so the source itself may change or go.
    if init and init not in (stored.init, config.init) and "init" in pins and Path(init).is_dir():
        if init_pin(open_model(init))["sha256"] != pins["init"]["sha256"]:
            raise UserError(
                f"{folder.path} holds another run: --init {init} is not the model that it began from. "
                "Choose another --out, or leave --init out to continue"
            )
        config = config.updated({"init": init})
    if "init" in pins and init == config.init:
        del named["init"]
    found = differences(stored, named, harmless=())
    now, before = config.condition.image, stored.condition.image
    if now != before and not (now and stored.condition.pairing == "name"):  # only a source can have moved
        found.append(f"--condition.image is {before}, not {now}")
    if stored.model.autoencoder and not autoencoder:
        found.append(f"--model.autoencoder is {stored.model.autoencoder}, not None")
    if found:
        raise UserError(f"{folder.path} holds another run; choose another --out. There: " + "; ".join(found))
    return config


def pinned_codec(ranks: Ranks, config: Config, known: Pin, device: torch.device) -> tuple[Codec, Pins]:
    if not (source := config.model.autoencoder):
        return Codec(), {}
    import_diffusers()  # before a download that would be of no use
    pin = ranks.from_main(lambda: find_autoencoder(source, known)[1])
    codecs = []
    ranks.each(lambda: codecs.append(build_codec(source, pin, device)))  # another node may have other files there
    return codecs[0], {"autoencoder": pin}


def pinned_encoder(ranks: Ranks, config: Config, known: Pin, device: torch.device) -> TextEncoder | None:
    if not (config.condition.text and (source := config.condition.encoder)):
        return None
    encoder = TextEncoder(source, known, device)
    encoder.pin = ranks.from_main(lambda: encoder.found[1])
    ranks.each(lambda: encoder.settings.hidden_size)  # another node may have other files there
    return encoder


def renamed_sources(config: Config, before: Config) -> set[str]:
    earlier, pairs = origins(before), {"pairs"} if config.condition.image != before.condition.image else set()
    return pairs | {name for name, origin in origins(config).items() if origin != earlier.get(name)}


def pinned_data(ranks: Ranks, config: Config, checkpoint: Checkpoint | None, folder: RunFolder) -> tuple[RunData, Pins]:
    earlier: Pins = {}
    if checkpoint:
        moved = renamed_sources(config, checkpoint.config)
        earlier = {name: pin for name, pin in checkpoint.manifest.get("pins", {}).items() if name not in moved}
        required = ranks.from_main(lambda: renamed_sources(config, folder.read_config() or config))
        data = RunData.recalled(ranks, config, folder.images_file, earlier, required)
        if checkpoint.manifest["data_fingerprint"] != data.fingerprint:
            raise UserError(f"{checkpoint.path} was not trained on the images that {folder.images_file} lists")
    else:
        data = RunData.chosen(ranks, config)
    pins: Pins = {"data": {"sha256": data.fingerprint}, "held_out": {"sha256": data.held_out_fingerprint}}
    for name, origin in origins(config).items():
        images = data.images if name == "data" else data.held_images
        # Images can come from the cached set of another source, whose commit is not this one's.
        commit = commit_of(images) if (origin.source or "").rstrip("/").endswith(images.source) else None
        pins[name] |= at_commit(earlier.get(name, {}).get("commit") or commit)
    if (pairs := data.train_conditions.pairs) is not None:
        commit = commit_of(pairs) if config.condition.image == pairs.source else None
        pins["pairs"] = at_commit(earlier.get("pairs", {}).get("commit") or commit)
    return data, pins
