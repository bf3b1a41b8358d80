"""What a tree of files holds, by their names alone."""

from collections import Counter, defaultdict

from trainer.config.dataset import DatasetConfig
from trainer.data.formats import ARCHIVE, ARRAY, SHARD, TABLE
from trainer.data.sources.layout import Folder, is_in_folder
from trainer.data.sources.masks import image_keys
from trainer.data.sources.sidecars import field_of, is_sidecar, samples
from trainer.data.sources.table_files import METADATA
from trainer.data.sources.walk import File, Tree, folder_of

FEW_ARRAYS = 16  # more are one for each image
MOST_TABLES = 1000  # more are annotations, one for each image


class Survey:
    def __init__(self, tree: Tree, options: DatasetConfig) -> None:
        self.folders: dict[str, Folder] = defaultdict(Folder)
        self.archives: list[File] = []
        self.shards: list[File] = []
        self.arrays: list[File] = []
        """The first few."""
        self.tables: list[File] = []
        self.card: File | None = None
        self.has_sidecars = False
        self.named_as_masks: list[str] = []
        self.fields: Counter[tuple[str, ...]] = Counter()
        """The samples, by the fields of their images if they have several."""
        wanted = (options.table or "").replace("\\", "/").rpartition("/")[2]
        for sample in samples(tree.walk()):
            files = [file for file in sample if isinstance(file, File)]
            if images := [file for file in files if file.is_image]:
                self.fields[tuple(dict.fromkeys(map(field_of, images))) if len(images) > 1 else ()] += 1
            for file in files:
                folder = folder_of(file.name)
                self.folders[folder].add(name := file.name[len(folder) :], file.is_image)
                if file.is_image:
                    if image_keys(file.name):
                        self.named_as_masks.append(file.name)
                elif name == wanted or METADATA.search(name) or name == "dataset.json":
                    self.tables.append(file)
                elif images and is_sidecar(name, options.label_column):
                    self.has_sidecars = True
                else:
                    self.add(file)
        self.images = sum(folder.images for folder in self.folders.values())
        self.loose = sum(
            folder.images
            for name, folder in self.folders.items()
            if not options.folder or is_in_folder(name, options.folder)
        )
        """The images that speak against archives, shards or arrays being the data."""

    def add(self, file: File) -> None:
        if ARCHIVE.search(file.name):
            self.archives.append(file)
        elif ARRAY.search(file.name):
            if len(self.arrays) <= FEW_ARRAYS:
                self.arrays.append(file)
        elif SHARD.search(file.name) and "/cache-" not in f"/{file.name}":  # what `datasets` leaves after a map
            self.shards.append(file)
        elif file.name.endswith("README.md") and not (self.card and len(self.card.name) <= len(file.name)):
            self.card = file
        if TABLE.search(file.name) and len(self.tables) < MOST_TABLES:
            self.tables.append(file)
