"""Samples and exports that were written into the data, and are no part of it."""

import re
from contextlib import suppress

from trainer.config.dataset import DatasetConfig
from trainer.data.sources.layout import SAMPLE_NAME, Folder, is_in_folder
from trainer.data.sources.splits import AS_CLASSES, kind_of
from trainer.data.sources.survey import Survey
from trainer.data.sources.walk import File, Tree, folder_of
from trainer.text import listed

SAMPLE_TABLE = re.compile(rb"file_name,((sample_)?label,)?(sample_)?seed,(sample_)?index\b")
FEW_GRIDS = 3


def is_sample_table(file: File) -> bool:
    with suppress(OSError), file.open() as stream:
        return bool(SAMPLE_TABLE.match(stream.read(64)))
    return False


def others_in(folder: Folder) -> int:
    return folder.images + folder.arrays - folder.named_as_samples


def without_own_output(tree: Tree, survey: Survey, options: DatasetConfig) -> Tree:
    """The same tree if there is none. Samples that are all there is are the data."""
    tables = {folder_of(file.name): file for file in survey.tables if file.name.endswith("/metadata.csv")}

    def holds_samples(path: str) -> bool:
        """Whether some of the folder's files are Imago's."""
        folder, name = survey.folders[path], path.rstrip("/").rpartition("/")[2]
        if not folder.named_as_samples or kind_of(name):
            return False
        if path in tables:
            return is_sample_table(tables[path])
        return name == "samples" and others_in(folder) < folder.named_as_samples  # as release 0.1.0 wrote them

    def is_mixed(path: str) -> bool:
        """Whether they were copied in among the user's own images, where a few others would only be grids."""
        folder = survey.folders[path]
        return path in tables and others_in(folder) >= min(folder.named_as_samples, FEW_GRIDS + 1)

    def reason(file: File) -> str | None:
        path = folder_of(file.name)
        if path in mixed and (SAMPLE_NAME.fullmatch(file.name[len(path) :]) or file.name == tables[path].name):
            return "a sample that Imago drew"
        return reasons.get(path)

    def is_wanted(path: str) -> bool:
        return not options.folder or is_in_folder(path, options.folder)

    paths = {path for path, folder in survey.folders.items() if (folder.images or folder.arrays) and is_wanted(path)}
    exports = {path for path in paths if path and survey.folders[path].has_model and survey.folders[path].images == 1}
    with_samples = set(filter(holds_samples, paths - exports))
    mixed = set(filter(is_mixed, with_samples))
    samples = sorted(with_samples - mixed)
    reasons = dict.fromkeys(exports, "part of an exported model")
    has_others = paths - {*exports, *samples} or any(is_wanted(file.name) for file in survey.archives + survey.shards)
    if samples and has_others:
        reasons |= dict.fromkeys(samples, "a sample that Imago drew")
        tree.notes.append(f"Left out as Imago's own samples: {listed(samples, 5)}. {AS_CLASSES} reads them too")
    if mixed:
        places = listed(sorted(mixed), 5)
        tree.notes.append(f"Imago's samples in {places} are left out; to use them, remove their metadata.csv")
    return tree.without(reason) if reasons or mixed else tree
