"""What the names of folders say about which images to read, and about their classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from trainer.config.dataset import DatasetConfig
from trainer.data.formats import ARCHIVE, ARRAY
from trainer.data.sources.splits import AS_CLASSES, SPLITS, find_split, kind_of, require_no_split, words
from trainer.errors import UserError
from trainer.text import composed, listed

IMAGES = {"image", "images", "img", "imgs"}
PICTURES = IMAGES | {"photo", "photos", "rgb", "jpeg", "jpg", "png", "data", "set", "all"} | SPLITS.keys()
ANNOTATIONS = re.compile("(mask|label|annotation|annot|ann|seg|segmentation|gt|groundtruth|truth|trimap|depth)s?")
HALVES = re.compile("(input|output|source|target|condition|conditioning|edge|lr|hr|noisy|clean|blur|sharp)s?")
AN_ANNOTATION = "an annotation, paired with the images"
PARTS = {"part", "shard", "chunk", "batch", "fold"}
SAMPLE_NAME = re.compile(r"\d{5,}\.(png|tiff?|npy)")
MODEL_FILES = ("model.safetensors", "model_index.json")
MOST_ILLUSTRATIONS = 5  # a data set may hold a few pictures for its README


@dataclass(slots=True)
class Folder:
    """What lies directly in one folder."""

    images: int = 0
    stems: int = 0
    """A hash of the images' names without their extensions, in any order."""
    arrays: int = 0
    named_as_samples: int = 0
    has_model: bool = False

    def add(self, name: str, is_image: bool) -> None:
        if is_image:
            self.images += 1
            self.stems += hash(name.rpartition(".")[0])
        else:
            self.arrays += bool(ARRAY.search(name))
            self.has_model |= name in MODEL_FILES
        self.named_as_samples += bool(SAMPLE_NAME.fullmatch(name))


def without_archives(path: str) -> str:
    """`cats.zip/a.png` is `cats/a.png`, once it is unpacked."""
    return "/".join(ARCHIVE.sub("", part) for part in path.split("/"))


def is_in_folder(path: str, folder: str) -> bool:
    wanted = composed(without_archives(folder.replace("\\", "/").removeprefix("./").strip("/")))
    return f"/{wanted}/" in composed(f"/{without_archives(path)}/")


def has_word(name: str, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, words(name)))


def is_generic(name: str) -> bool:
    """Such as `images`, `JPEGImages` or `train`."""
    found = set(words(without_archives(name)))
    return bool(found) and found <= PICTURES


class Layout:
    """Folders that wrap or only store the images are passed over, and so are splits. The next level names classes."""

    def __init__(self, folders: Mapping[str, Folder], options: DatasetConfig) -> None:
        self.folders, self.options = folders, options
        self.paths = {name: name.split("/")[:-1] for name, folder in folders.items() if folder.images}
        """For each folder that is read, its path below the level that has been reached."""
        self.left_out: dict[str, str] = {}
        self.notes: list[str] = []
        self.doubt: str | None = None
        """Why the folders may not be taken for classes unasked."""
        if options.folder:
            self.keep_to(options.folder)
        is_auto = options.layout == "auto"
        if is_auto:
            self.leave_out_annotations()
        has_split, passed = False, ""
        while (names := self.children()) and not self.is_mostly_loose():
            if len(names) == 1 or (is_auto and self.are_parts(names)):
                passed += f"{min(names)}/"
                self.paths = {name: path[1:] for name, path in self.paths.items()}
            elif is_auto and not has_split and self.keep_to_split(names):
                has_split = True
            else:
                break
        if not has_split:
            require_no_split(options.split, passed)
        self.count = sum(folders[name].images for name in self.paths)
        self.has_classes = options.labels and len(names) > 1 and not self.is_mostly_loose()
        self.class_notes: list[str] = []
        """These matter only if no table gives the labels."""
        if options.labels and names and self.is_mostly_loose():
            self.class_notes.append("Most images are in no subfolder, so the subfolders are not taken for classes")
        if self.has_classes and is_auto:
            self.check_classes(names)

    def children(self) -> Counter[str]:
        """The number of images in each folder of this level."""
        counts: Counter[str] = Counter()
        for name, path in self.paths.items():
            if path:
                counts[path[0]] += self.folders[name].images
        return counts

    def is_mostly_loose(self) -> bool:
        """Folders such as old/ and edits/ among loose photos are no classes, and every sample would come from them."""
        return sum(self.folders[name].images * (-1 if path else 1) for name, path in self.paths.items()) > 0

    def leave_out(self, folders: Collection[str], reason: str) -> None:
        for name in folders:
            self.left_out[name] = reason
            del self.paths[name]

    def keep_to(self, wanted: str) -> None:
        outside = [name for name in self.paths if not is_in_folder(name, wanted)]
        if outside and len(outside) == len(self.paths):
            raise UserError(f"no images lie in --dataset.folder {wanted!r}. They are in: {listed(outside, 8) or '.'}")
        self.leave_out(outside, f"outside the folder {wanted}")

    def leave_out_annotations(self) -> None:
        """`masks/` beside `images/`, or `train_masks/` beside `train/`, at any depth. `mask/` beside `hat/` stays."""
        levels = defaultdict(set)
        for path in self.paths.values():
            for depth, name in enumerate(path):
                levels[tuple(path[:depth])].add(name)
        found = set()
        for parent, names in levels.items():
            annotations = {name for name in names if has_word(name, ANNOTATIONS)}
            if annotations and all(map(is_generic, names - annotations)):
                kinds = set(map(kind_of, names - annotations))
                found |= {(*parent, name) for name in annotations if kind_of(name) in kinds}
        if found:
            inside = [name for name, path in self.paths.items() if any(map(found.__contains__, prefixes(path)))]
            self.leave_out(inside, AN_ANNOTATION)
            titles = sorted({path[-1] for path in found})
            self.notes.append(
                f"The folders look like pairs of images and annotations, so {listed(titles, 5)} is left out and is no "
                f"class. --dataset.folder {titles[0]} reads it instead"
            )

    def are_parts(self, names: Collection[str]) -> bool:
        """Whether the folders or archives of this level only divide the images up, as `shard-000.tar` does."""
        unnumbered = {re.sub(r"\d+", "", name) for name in names}
        if len({kind_of(name) for name in names}) > 1:
            return False
        is_part = all(PARTS.intersection(words(name)[:1]) for name in names)
        is_part |= len(unnumbered) == 1 and is_generic(min(unnumbered))
        if all(map(ARCHIVE.search, names)) and not all(re.match(r"n\d{8}\.", name) for name in names):  # WordNet ids
            inner = {(path[0], path[-1]) for path in self.paths.values() if len(path) > 1}
            shares_classes = 1 < len({folder for _, folder in inner}) < len(inner)
            is_part |= len(unnumbered) < len(names) or shares_classes
        if is_part and self.options.labels:
            self.notes.append(
                f"{listed(sorted(names), 2)} are read as parts of one set. {AS_CLASSES} makes them classes"
            )
        return is_part

    def keep_to_split(self, names: Collection[str]) -> bool:
        if not (split := find_split(names, self.options.split)):
            return False
        outside = [name for name, path in self.paths.items() if not (path and path[0] in split.names)]
        self.leave_out(outside, split.reason)
        self.notes.append(split.note)
        return True

    def check_classes(self, counts: Mapping[str, int]) -> None:
        """Sets `doubt` if these folders look like pairs, splits or mere storage."""
        names = sorted(counts)
        stems: Counter[str] = Counter()
        for name, path in self.paths.items():
            stems[path[0] if path else ""] += self.folders[name].stems
        has_same_names = len({stems[name] for name in names}) == 1
        is_half = any(has_word(name, HALVES) or has_word(name, ANNOTATIONS) for name in names) and len(names) <= 4
        # `mask/` beside `hat/` is a class.
        annotations = [name for name in names if ANNOTATIONS.fullmatch("".join(words(name))) and name.lower() != "mask"]
        has_one_each = len(names) <= 4 and any(list(counts.values()).count(counts[name]) > 1 for name in annotations)
        has_plain = any(is_generic(name) and IMAGES.intersection(words(name)) for name in names)
        is_one_split = all(map(kind_of, names)) and self.options.split is None
        is_numbered = names[0] == "00000" and all(map(str.isdecimal, names))
        choice = f"--dataset.folder NAME reads one of them, {AS_CLASSES} takes them for classes"
        if is_half and has_same_names:
            self.doubt = f"{listed(names)} hold the same file names, so they look like pairs and not classes. {choice}"
        elif has_plain or is_one_split or has_one_each:
            self.doubt = f"the folders {listed(names, 8)} may not be classes. {choice}"
        elif is_numbered and len({counts[name] for name in names[:-1]}) == 1:
            self.doubt = f"the folders {listed(names, 3)} may only store the images. {AS_CLASSES} makes them classes"
        elif has_same_names and len(names) <= 3 and counts[names[0]] > MOST_ILLUSTRATIONS:
            self.class_notes.append(
                f"The classes {listed(names)} hold the same file names. If they are pairs, --dataset.folder reads one"
            )

    def require_no_doubt(self) -> None:
        if self.doubt:
            raise UserError(f"{self.doubt}, and --dataset.labels off reads all the images without classes")

    def label(self, folder: str) -> str | None:
        return ARCHIVE.sub("", path[0]) if self.has_classes and (path := self.paths[folder]) else None


def prefixes(path: list[str]) -> list[tuple[str, ...]]:
    return [tuple(path[: depth + 1]) for depth in range(len(path))]
