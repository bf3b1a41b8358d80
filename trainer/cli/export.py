"""`imago export`."""

import argparse
import logging
import re
import shlex
import shutil
from os.path import realpath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trainer.cli.arguments import add_model_arguments, open_source, pipeline_of
from trainer.cli.outputs import check_outputs, model_inputs
from trainer.errors import UserError
from trainer.evaluation.verdict import warnings_of
from trainer.extras import import_onnx
from trainer.files import replacing
from trainer.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def licence_id(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", text.lower()):
        raise argparse.ArgumentTypeError(f"expected one of the Hub's ids, such as mit or cc-by-4.0, not {text!r}")
    return text.lower()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="A new or empty folder.")
    formats = "diffusers: a DDPMPipeline. onnx: one graph from noise to images, and a script that needs no torch."
    parser.add_argument("--format", choices=["imago", "diffusers", "onnx"], default="imago", help=formats)
    parser.add_argument("--license", type=licence_id, metavar="ID", help="For the model card, such as cc-by-4.0.")
    parser.add_argument("--overwrite", action="store_true", help="Replace files of the same names, except inputs.")


def check_unmixed(out: Path, new: Path) -> None:
    """Whatever would pass for a part of the `new` export has to be replaced by it."""
    from trainer.sampling.model_card import SAMPLES
    from trainer.storage import diffusers_format, export, text_encoder

    folders = export.AUTOENCODER, text_encoder.FOLDER
    names = diffusers_format.INDEX, export.WEIGHTS, export.ONNX_GRAPH, export.ONNX_ABOUT, export.ONNX_WEIGHTS, SAMPLES
    inner = (f"{folder}/*.{suffix}" for folder in folders for suffix in ("json", "safetensors"))
    for path in (path for pattern in (*names, *folders, *inner) for path in out.glob(pattern)):
        if not (new / path.relative_to(out)).exists():
            raise UserError(f"{path} belongs to another kind of model, and would be mixed up with this one")


def run(arguments: argparse.Namespace) -> None:
    out, as_diffusers = Path(realpath(arguments.out)), arguments.format == "diffusers"
    if RunFolder(out).is_run():
        raise UserError(f"{out} is a run folder; export to a folder of its own")
    if out.exists() and any(out.iterdir()) and not arguments.overwrite:
        raise UserError(f"{out} is not empty; choose another --out, or pass --overwrite")

    from trainer.evaluation.layouts import class_rows, sample_sheet
    from trainer.sampling.model_card import SAMPLES
    from trainer.sampling.sharing import write_shared
    from trainer.storage.diffusers_format import check_exportable

    if arguments.format == "onnx":
        import_onnx()
    model = open_source(arguments)
    if model.config.shareable()["model"]["options"] != model.config.model.options:
        logger.warning("The folders were taken off the paths in --model.options, which the export must not reveal.")
    if as_diffusers:
        check_exportable(model.config)
        if model.config.dataset.range:
            logger.warning("A DDPMPipeline gives values from 0 to 1. The model card has the range that they span.")
    if loses_classes := as_diffusers and bool(model.classes):
        logger.warning("A DDPMPipeline takes no class, so it will draw from all %d together.", len(model.classes))
    with TemporaryDirectory() as scratch:
        has_preview = model.run and model.run.preview(model.step).exists()
        if (loses_classes or not has_preview) and not model.config.condition.takes_image:
            indices, columns = class_rows(model.config.preview.count, len(model.classes))
            sampling: dict[str, Any] = {"guidance": 0} if loses_classes else {}
            samples = pipeline_of(model, arguments).levels(indices, seed=0, **sampling)
            sample_sheet(samples, indices, columns, () if loses_classes else model.classes).save(Path(scratch, SAMPLES))
        if arguments.format == "onnx":
            logger.info("Tracing the model, and checking the result in ONNX Runtime. This can take minutes.")
        write_shared(model, Path(scratch), arguments.format, arguments.license, out.name, arguments.trust_code)
        files = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
        targets = [out / file.relative_to(scratch) for file in files]
        check_outputs(targets, model_inputs(arguments.source, model), arguments.overwrite, out)
        check_unmixed(out, Path(scratch))
        for file, target in zip(files, targets, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as partial:
                shutil.copyfile(file, partial)
    rows = [row for row in model.run.metrics() if row["step"] <= model.step] if model.run else []
    for title, detail in warnings_of(rows).items():
        logger.warning("%s. %s", title, detail)
    logger.info("Exported to %s. To publish it: hf upload NAME %s", arguments.out, shlex.quote(str(arguments.out)))
