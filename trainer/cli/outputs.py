"""Where a command may write: never over one of its inputs, and over another file only with --overwrite.

Paths are compared by device and inode, which sees through links and other spellings. The inputs are generators, so
that a large data set is walked only if an output exists already.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os.path import realpath
from pathlib import Path

from trainer.cli.arguments import PICTURE_SUFFIXES
from trainer.errors import UserError
from trainer.files import expanded
from trainer.storage.saved_model import SavedModel
from trainer.text import HUB_ID

MODEL_SUBFOLDERS = ("checkpoints", "checkpoints/*", "autoencoder", "text_encoder", "unet", "scheduler")


def check_outputs(files: Iterable[Path], inputs: Iterable[Path], overwrite: bool, folder: Path | None = None) -> None:
    """Raises unless `files` may be written. `folder`, which a command fills, may not be an input folder either."""
    places: dict[str, Path] = {}
    for file in files:
        # `new/../a.png` is nothing yet, but is `a.png` once `new` has been made.
        if (place := realpath(file)) in places:
            raise UserError(f"two of the outputs would be written to {file}; give each a name of its own")
        places[place] = file
    taken = {key: file for place, file in places.items() if (key := inode(Path(place)))}
    filled = inode(Path(realpath(folder))) if folder else None
    for source in inputs if taken or filled else ():
        if (key := inode(source)) is None:
            continue
        if key == filled:
            raise UserError(f"{folder} is the input folder {source}; choose another place")
        if key in taken:
            raise UserError(f"{taken[key]} would replace the input {source}; choose another place")
    if taken and not overwrite:
        raise UserError(f"{next(iter(taken.values()))} exists already; choose another place, or pass --overwrite")


def shortened(path: Path) -> Path:
    """For messages: from the current folder, if it lies in there."""
    with suppress(ValueError, OSError):
        return path.relative_to(Path.cwd())
    return path


def inode(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def local_paths(source: object) -> Iterator[Path]:
    """The path that an option names, or for a Hub id its downloaded snapshots."""
    if not isinstance(source, str) or not source:
        return
    if inode(path := expanded(source)):
        yield path
    elif re.fullmatch(HUB_ID, source):
        from huggingface_hub.constants import HF_HUB_CACHE

        yield from Path(HF_HUB_CACHE).glob(f"*--{source.replace('/', '--')}/snapshots/*")


def data_files(*sources: object) -> Iterator[Path]:
    """The files that a preparation of these sources would find, and the folders that hold them."""
    from trainer.data.sources.walk import File, walk_folder

    for path in (path for source in sources for path in local_paths(source)):
        yield path
        with suppress(OSError):  # a single file, or a folder that we may not read
            parents = set()
            for file in walk_folder(path):
                if isinstance(file, File):
                    parents.add(file.name.rpartition("/")[0])
                    yield path / file.name
            yield from (path / parent for parent in parents)


def model_files(*sources: object) -> Iterator[Path]:
    """The folders and files of runs, checkpoints, exports, pipelines or networks, without the pictures kept there."""
    for path in (path for source in sources for path in local_paths(source)):
        for folder in (path, *(part for pattern in MODEL_SUBFOLDERS for part in path.glob(pattern))):
            yield folder
            files = (file for file in folder.glob("*") if file.is_file())
            yield from (file for file in files if file.suffix.lower() not in PICTURE_SUFFIXES)


def model_inputs(source: str, model: SavedModel) -> Iterator[Path]:
    """A model's own files, and those that it was made from."""
    from trainer.sampling.model_card import SAMPLES

    yield from model_files(source)
    yield from (path / SAMPLES for path in local_paths(source) if not model.run)
    configs = [model.config]
    if model.run:
        yield from model_files(str(model.run.path))
        yield model.run.preview(model.step)
        with suppress(UserError):  # the data may have moved since this checkpoint
            configs.append(model.run.read_config() or model.config)
    for config in configs:
        yield from model_files(config.model.autoencoder, config.condition.encoder, config.init)
    sources = ((config.data, config.held_out, config.dataset.table, config.condition.image) for config in configs)
    yield from data_files(*{name for names in sources for name in names})
