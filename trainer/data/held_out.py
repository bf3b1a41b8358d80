"""How a source of held-out images is read, given the table that labels the training images."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainer.config.dataset import DatasetConfig
from trainer.data.image_set import ImageSet
from trainer.data.recovery import Origin
from trainer.data.sources.metadata import Metadata, named_table, table_on_disk
from trainer.errors import UserError

logger = logging.getLogger(__name__)
PLACE_IN_STACK = re.compile(r"(?<=\.np[yz])/\d+$", re.IGNORECASE)


def held_out_options(origin: Origin, training: ImageSet) -> DatasetConfig:
    """The table need not know the held-out images. It is then left out, and they may have one of their own."""
    options = origin.options
    if not (options.table or options.label_column):
        return options
    try:
        require_own_rows(origin.read(), training, options)
        return options
    except UserError as error:
        logger.warning("The held-out images are read without the table, since %s.", str(error).rstrip("."))
    without_table = options.model_copy(update={"table": None})
    # In a split of the same data, the label column would lead back to the same table.
    if options.table and options.label_column and options.split is None:
        with suppress(UserError):
            replace(origin, options=without_table).read()
            return without_table
    return without_table.model_copy(update={"label_column": None})


def require_own_rows(held: ImageSet, training: ImageSet, options: DatasetConfig) -> None:
    """Two folders often both count from 0, and a row of the table then fits a file in each."""
    if options.table and held.source == training.source and not table_on_disk(options):  # it lies inside the data
        options = options.model_copy(update={"table": str(Path(held.source, options.table))})
    if not table_on_disk(options):
        return
    table = Metadata(options)
    table.add(named_table([], options), "")

    def described(files: Iterable[str]) -> dict[str, str]:
        """The files that have a row, by its name."""
        return {found[1].name: file for file in files if (found := table.best_row(file))}

    taken = described(files_of(training, np.arange(len(training))))
    # A copy of a training image has a right to its row.
    for row, file in described(files_of(held, np.flatnonzero(~np.isin(held.ids, training.ids)))).items():
        if row in taken:
            raise UserError(f"its row for {file} is that of the training image {taken[row]}")


def files_of(images: ImageSet, rows: np.ndarray) -> Iterator[str]:
    """The name of each row without its patch's corner, or its place in a stack."""
    for name in images.names(rows.tolist()):
        yield PLACE_IN_STACK.sub("", name.rpartition("/")[0] if images.cut_from else name)
