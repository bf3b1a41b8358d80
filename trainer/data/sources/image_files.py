"""Image files, labelled by a table, or else by the files beside each, or else by their folders."""

from collections.abc import Iterator

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Contents, Encoded, Skipped
from trainer.data.sources import columns, sidecars
from trainer.data.sources.array_files import ArrayFiles
from trainer.data.sources.layout import AN_ANNOTATION, Layout
from trainer.data.sources.masks import paired_masks
from trainer.data.sources.metadata import Metadata, is_metadata, named_table, table_with_column
from trainer.data.sources.sidecars import field_of, is_sidecar, samples, sidecars_by_image
from trainer.data.sources.splits import AS_CLASSES, kind_of
from trainer.data.sources.survey import Survey
from trainer.data.sources.walk import File, Tree, folder_of, folders_above
from trainer.errors import UserError
from trainer.text import counted, listed


def own_tables(survey: Survey, layout: Layout, options: DatasetConfig) -> list[tuple[File, str]]:
    """Those that are read unasked, each with the folder that it describes. Those of other splits are not."""
    read, left_out = (
        {above for name in each for above in folders_above(name)} for each in (layout.paths, layout.left_out)
    )
    found = []
    for file in survey.tables:
        folder = folder_of(file.name)
        is_apart = folder not in read and folder not in left_out and not kind_of(folder)
        if (folder in read or is_apart) and is_metadata(file, options):
            found.append((file, "" if is_apart else folder))
    return found


def read_metadata(tree: Tree, layout: Layout, tables: list[tuple[File, str]], options: DatasetConfig) -> Metadata:
    metadata = Metadata(options)
    try:
        for file, scope in tables:
            metadata.add(file, scope)
        if metadata.rows:
            metadata.match((file.name, folder_of(file.name) in layout.paths) for file in tree.files() if file.is_image)
    except UserError as error:
        if options.table or (options.labels and (metadata.has_labels or not metadata.tables)):
            raise
        metadata = Metadata(options)  # nothing that was asked for depends on it
        metadata.notes.append(f"A table is not used: {error}")
    return metadata


def wanted_field(survey: Survey, options: DatasetConfig) -> str | None:
    """Where each sample has several images, such as `a.png` and `a.mask.png`, the user has to choose."""
    fields, count = max(survey.fields.items(), key=lambda pair: pair[1], default=((), 0))
    is_pattern = 2 * count > survey.fields.total() and (count > 1 or any("." not in field for field in fields))
    if options.image_column in fields or len(fields) < 2 or not is_pattern or options.layout != "auto":
        return options.image_column if any(options.image_column in each for each in survey.fields) else None
    raise columns.SeveralColumnsError(
        f"most names come with several images. Give {columns.IMAGE_FLAG} one of: {listed(fields)}; "
        f"or {AS_CLASSES} to read them all",
        fields,
    )


def masks_among_images(tree: Tree, survey: Survey, layout: Layout, metadata: Metadata) -> set[str]:
    """A file that has a row of its own in a table is meant to be read."""
    candidates = {name for name in survey.named_as_masks if folder_of(name) in layout.paths}
    candidates -= {row.image for row in metadata.rows.values()}
    images = (file.name for file in tree.files() if file.is_image and folder_of(file.name) in layout.paths)
    return paired_masks(candidates, images)


def read_files(tree: Tree, survey: Survey, options: DatasetConfig, arrays: ArrayFiles | None = None) -> Contents:
    layout, column = Layout(survey.folders, options), options.label_column

    def is_read(file: File | Skipped) -> bool:
        return folder_of(file[0]) in layout.paths

    def sidecars_give_labels() -> bool:
        """One value in all the JSON files, such as the site that a downloader notes, displaces no class folders."""
        found, has_folders = set(), layout.has_classes and not (layout.doubt or column)
        for sample in samples(filter(is_read, tree.walk())):
            for files in sidecars_by_image(sample, column).values():
                if label := sidecars.describe(files, options).label:
                    found.add(label)
                    has_label_file = any(file.name.rpartition(".")[2] in columns.LABEL_NAMES for file in files)
                    if len(found) > 1 or has_label_file or not has_folders:
                        return True
        return False

    tree.fetch(file for file in tree.files() if is_read(file) and (file.is_image or is_sidecar(file.name, column)))
    tables = [(named_table(survey.tables, options), "")] if options.table else own_tables(survey, layout, options)
    by_sidecars = options.labels and survey.has_sidecars and sidecars_give_labels()
    if options.labels and column and survey.images and not (tables or by_sidecars):
        tables = [(table_with_column(survey.tables, column), "")]
    metadata = read_metadata(tree, layout, tables, options)
    field = None if metadata.rows else wanted_field(survey, options)
    masks = masks_among_images(tree, survey, layout, metadata) if options.layout == "auto" and not field else set()
    notes = layout.notes + metadata.notes
    if masks:
        notes.append(
            f"Left out as annotations of the images beside them: {counted(len(masks), 'file')} "
            f"({listed(sorted(masks), 2)}). {AS_CLASSES} reads them too"
        )
    if by_sidecars and not metadata.has_labels:
        notes.append("Labels are from the .cls or .json file beside each image")
    elif not metadata.has_labels:
        layout.require_no_doubt()
        notes += layout.class_notes

    def entries_of(sample: list[File | Skipped]) -> Iterator[Encoded | Skipped]:
        beside = sidecars_by_image(sample, column) if len(sample) > 1 else {}
        used = {file.name for files in beside.values() for file in files}
        for file in sample:
            if isinstance(file, Skipped):
                yield file
            elif file.name in metadata.tables:
                continue
            elif reason := layout.left_out.get(folder := folder_of(file.name)):
                yield Skipped(file.name, reason)
            elif not file.is_image:
                if by_sidecars and file.name.endswith(".cls") and file.name not in used:
                    yield Skipped(file.name, "a label, but no image is stored next to it", "missing")
                elif file.name not in used:
                    yield file.unused()
            elif file.name in masks:
                yield Skipped(file.name, AN_ANNOTATION)
            elif field and field != field_of(file):
                yield Skipped(file.name, f"not the field that {columns.IMAGE_FLAG} names")
            else:
                label, cells = metadata.describe(file.name)
                if files := beside.get(file.name):
                    own = sidecars.describe(files, options)
                    label, cells = label if metadata.has_labels else own.label, own.cells | cells
                    yield from own.unreadable
                if not (metadata.has_labels or by_sidecars):
                    label = layout.label(folder)
                if arrays:
                    yield from arrays.entries(file, label, cells)
                else:
                    yield Encoded(file.name, label, file.size, file.read, cells)

    def entries() -> Iterator[Encoded | Skipped]:
        for sample in samples(tree.walk()):
            yield from entries_of(sample)
        yield from metadata.unclaimed()

    if not arrays:
        return Contents(layout.count - len(masks), entries(), notes)
    stored = (file for file in tree.files() if file.is_image and is_read(file) and file.name not in masks)
    count = sum(map(arrays.count, stored))
    return Contents(count, entries(), [*notes, *arrays.notes.values()])
