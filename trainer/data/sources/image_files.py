"""Image files in a folder or a zip, labelled by their subfolders or by a metadata table."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Contents, Encoded, Skipped
from trainer.data.sources.columns import LABEL_FLAG
from trainer.data.sources.layout import Layout, folder_of, in_other_split
from trainer.data.sources.metadata import METADATA, Metadata
from trainer.data.sources.walk import File
from trainer.errors import UserError

Walk = Callable[[], Iterable[File | Skipped]]


def read_files(walk: Walk, options: DatasetConfig) -> Contents:
    """Walks twice rather than keep a list, so that memory does not grow with the number of files."""
    folders: Counter[str] = Counter()
    tables = []
    for file in walk():
        if isinstance(file, File):
            if file.is_image:
                folders[folder_of(file.name)] += 1
            elif options.labels and METADATA.search(file.name):
                tables.append(file)
    layout = Layout(folders, options)
    tables = [file for file in tables if layout.includes(file.name) or layout.root.startswith(folder_of(file.name))]
    metadata = Metadata(tables, options)
    if options.labels and options.label_column and not tables:
        raise UserError(f"{LABEL_FLAG} is given, but there is no metadata.csv or metadata.jsonl beside the images")
    table_names = {file.name for file in tables}

    def entries() -> Iterator[Encoded | Skipped]:
        for file in walk():
            if isinstance(file, Skipped):
                yield file
            elif file.is_image:
                label = metadata.claim(file.name) if metadata.tables else layout.label(file.name)
                if layout.includes(file.name):
                    yield Encoded(file.name, label, file.size, file.read)
                else:
                    yield in_other_split(file.name, layout.split)
            elif file.name not in table_names:
                yield file.unused()
        yield from metadata.unclaimed()

    return Contents(layout.count, entries(), layout.notes + metadata.notes)
