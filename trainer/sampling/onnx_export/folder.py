"""Writes the graph, its script and what that reads, and checks that they draw what the model does."""

import runpy
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import onnx_ir as ir
from tokenizers import Tokenizer, normalizers

from trainer.data.attributes import MISSING
from trainer.data.order import Purpose
from trainer.data.ranges import bounds, in_own_units
from trainer.errors import UserError
from trainer.files import write_json
from trainer.sampling.onnx_export.graph import sampling_graph
from trainer.sampling.onnx_export.recurrence import recurrence_of
from trainer.sampling.onnx_export.stages import input_shape, output_type
from trainer.sampling.pipeline import Pipeline
from trainer.sampling.reading import input_options
from trainer.sampling.text_encoder import MOST_TOKENS, TextEncoder
from trainer.storage.export import ONNX_ABOUT, ONNX_GRAPH, ONNX_SCRIPT, ONNX_TOKENIZER, ONNX_WEIGHTS
from trainer.text import cause

MOST_BYTES_INSIDE = 1.9e9  # a protobuf holds 2 GiB
MOST_MEAN_DIFFERENCE = 1  # level of 255
PILLOW_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def write_onnx(model: Pipeline, folder: Path) -> None:
    """The model is in float32, on the CPU."""
    config, settings = model.config, model.config.sampling
    asked, expected = trial(model)  # first, since it finds a diverged model or a missing encoder
    recurrence = recurrence_of(settings.sampler, model.sigmas(settings))
    graph = sampling_graph(model, recurrence)
    weights = (value.const_value for each in graph.graphs() for value in each.initializers.values())
    is_large = sum(weight.nbytes for weight in weights if weight is not None) > MOST_BYTES_INSIDE
    ir.save(graph, folder / ONNX_GRAPH, external_data=ONNX_WEIGHTS if is_large else None)
    about: dict[str, Any] = {"sampling": settings.model_dump(), "classes": model.classes}
    if config.condition.columns:
        about |= {"attributes": config.condition.attributes, "attribute_rows": model.denoiser.attribute_rows.tolist()}
    write_json(folder / ONNX_ABOUT, about)
    if model.steering.encoder:
        tokenizer_of(model.steering.encoder).save(str(folder / ONNX_TOKENIZER))
    (folder / ONNX_SCRIPT).write_text(script(model, recurrence.draw_count), encoding="utf-8")
    check(model, folder, asked, expected)


def tokenizer_of(encoder: TextEncoder) -> Tokenizer:
    """It prepares and cuts a prompt as we do."""
    tokenizer = Tokenizer.from_str(encoder.tokenizer.backend_tokenizer.to_str())
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Strip(), normalizers.NFC(), *own])
    tokenizer.enable_truncation(MOST_TOKENS, direction=encoder.tokenizer.truncation_side)
    tokenizer.no_padding()
    return tokenizer


def script(model: Pipeline, draws: int) -> str:
    """No text of the user's gets into this code; the names are in the JSON file."""
    config, options = model.config, model.config.condition
    arguments = ["image"] if options.takes_image else []
    if options.inpaint:
        arguments.append("mask")
    if options.text:
        arguments.append(f'prompt=" ".join(sys.argv[{1 + len(arguments)}:])')
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True)
    return templates.get_template("sample.py.jinja").render(
        config=config,
        classes=model.classes,
        # An input has a class and attributes of its own, so none are drawn for it.
        is_untold=options.takes_image and config.diffusion.label_dropout > 0,
        missing=MISSING,
        stream=int(Purpose.SAMPLE),
        noise_shape=(draws, *model.shape),
        input_shape=input_shape(config),
        mode=PILLOW_MODES.get(input_shape(config)[2]),
        dtype=output_type(config),
        is_deep=bool(config.dataset.range),
        takes_deep=bool(input_options(config).range),
        arguments=arguments,
    )


def trial(model: Pipeline) -> tuple[dict[str, Any], np.ndarray]:
    """Arguments for the script's `sample`, and the values that the model itself gives for them."""
    config, options = model.config, model.config.condition
    asked: dict[str, Any] = {"label": model.classes[-1]} if model.classes else {}
    if options.columns:
        asked["attributes"] = {name: values[-1] for name, values in options.attributes.items()}
    if options.text:
        asked["prompt"] = "a small red disc"
    if options.inpaint:
        asked["mask"] = np.tri(*config.image_size, dtype=bool)
    if not options.takes_image:
        return asked, model.pixels([0], **asked)
    levels = np.random.default_rng(0).integers(256, size=input_shape(config), dtype=np.uint8)
    image = in_own_units(levels, input_options(config).range, input_options(config).dtype)
    return asked | {"image": image}, model.pixels([0], input=image, **asked)


def check(model: Pipeline, folder: Path, asked: dict[str, Any], expected: np.ndarray) -> None:
    try:
        values = runpy.run_path(str(folder / ONNX_SCRIPT))["sample"](count=1, **asked)
    except Exception as error:  # ONNX Runtime's have no base class of their own
        raise UserError(f"ONNX Runtime cannot run this model: {cause(error)}") from None
    low, high = bounds(model.config.dataset.range or (0, 255), model.config.channels)
    if not (levels := np.mean(np.abs(values - expected.astype(float)) * 255 / (high - low))) <= MOST_MEAN_DIFFERENCE:
        raise UserError(f"in ONNX this model draws other images, by {levels:.1f} levels of 255, so it was not exported")
