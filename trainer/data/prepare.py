"""Any source to an image set in the cache.

image-sets/<source and framing>/<options>-<stamp>/    a whole set, published by rename
image-sets/<source and framing>/partial-*/            one being written, or left by a killed job
image-sets/<source and framing>/.claim-*              the job that is preparing, and any that wait for it
"""

import hashlib
import json
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path

from PIL import ImageColor

from trainer.claim import Claim, ClaimLostError, claim_when_free
from trainer.config.dataset import DatasetConfig
from trainer.data.cache import (
    ELSEWHERE,
    PARTIAL,
    SET,
    partial_folder,
    remove_set,
    require_space,
    sets_folder,
    share_if_equal,
)
from trainer.data.entries import RULES, Contents, Encoded, Prepared, Skipped
from trainer.data.framing import Framing
from trainer.data.headers import Header, header_of, settled
from trainer.data.image_set import FILES, PIXELS, ImageSet, write_set
from trainer.data.patches import FIRST
from trainer.data.pool import Reusable, cut_all, decode_all
from trainer.data.ranges import require_room
from trainer.data.sources.hub import HubUnavailable
from trainer.data.sources.locate import Located, locate
from trainer.errors import UserError
from trainer.files import publish
from trainer.progress import Progress
from trainer.text import cause, counted, listed

logger = logging.getLogger(__name__)
VERSION = 2  # raise it when the same file and framing would give other pixels
MOST_REASONS = 8
DECIDING_IMAGES, DECIDING_BYTES = 32, 2**26
BOOKKEEPING_BYTES = 128  # an image's record, label and name


def framing_of(size: tuple[int, int], options: DatasetConfig) -> Framing:
    """As far as the options say. The images themselves settle the depth, and the channels if those are left open."""
    background = "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(options.background))
    return Framing(*size, options.channels or 3, options.fit, options.resample, background)


def family_of(title: str, framing: Framing) -> Path:
    return sets_folder() / digest(
        VERSION, title, {name: each for name, each in vars(framing).items() if name != "depth"}
    )


def readings(title: str, framing: Framing, options: DatasetConfig) -> list[Path]:
    """Where sets that may suit these options lie, up to their stamp: their own place, then those of more open ones."""
    shared = options.model_dump(exclude={"flip", "balance", "range", "dtype", *vars(framing)})
    return [
        family_of(title, replace(framing, channels=channels or 3)) / digest(RULES, shared, channels, keeps_depth)
        for channels in dict.fromkeys([options.channels, None])
        for keeps_depth in dict.fromkeys([options.keeps_depth, None])
    ]


def suits(images: ImageSet, options: DatasetConfig) -> bool:
    return options.channels in (None, images.values.shape[-1]) and options.keeps_depth in (None, bool(images.range))


def first_suitable(folders: Iterable[Path], options: DatasetConfig) -> ImageSet | None:
    sets = (first_whole([folder]) for folder in folders)
    return next((images for images in sets if images is not None and suits(images, options)), None)


def prepare(source: str | Located | None, size: tuple[int, int], options: DatasetConfig) -> ImageSet:
    """The images of `source` (None: the built-in set) at `size` (height, width), decoded only if not yet cached."""
    images = found_or_built(source, framing_of(size, options), options).within(options.range)
    if images.range and options.dtype and options.dtype != images.number_type:
        require_room(images.range, options.dtype)
    return images


def found_or_built(source: str | Located | None, framing: Framing, options: DatasetConfig) -> ImageSet:
    title, find = locate(source, framing, options)
    places = readings(title, framing, options)
    try:
        found = find()
    except HubUnavailable:
        earlier = (folder for place in places for folder in newest_first(place.parent, f"{place.name}-*"))
        if image_set := first_suitable(earlier, options):
            logger.warning(f"The Hub did not supply {title}, so the copy prepared earlier is used.")
            return image_set
        raise
    # Installing the HEIC extra makes more files readable.
    stamp = digest(found.stamp, find_spec("pillow_heif") is not None)
    folders = [place.with_name(f"{place.name}-{stamp}") for place in places]
    if (image_set := first_suitable(folders, options)) is not None:
        return image_set
    folder, family = folders[0], folders[0].parent
    try:
        while True:
            # A job that was frozen, and taken for dead, queues again.
            with suppress(ClaimLostError), claim_when_free(family) as claim:
                if first_whole([folder]) is None:
                    build(folder, title, *with_framing(found.read(), framing, options), claim)
                return ImageSet.open(folder)
    except OSError as error:
        advice = "" if error.filename and not str(error.filename).startswith(str(family)) else f" {ELSEWHERE}."
        raise UserError(f"cannot prepare {title}: {cause(error)} ({error.filename or family}).{advice}") from None


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def newest_first(family: Path, pattern: str) -> list[Path]:
    """The sets in `family`, whole or partial, whose names match the glob `pattern`."""
    times = {}
    for folder in family.glob(pattern):
        if re.fullmatch(f"{SET}|{PARTIAL}", folder.name):
            with suppress(FileNotFoundError):  # the cache is being cleared
                times[folder] = folder.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def first_whole(folders: Iterable[Path]) -> ImageSet | None:
    for folder in folders:
        with suppress(UserError):
            return ImageSet.open(folder)
    return None


def require_images(written: ImageSet) -> None:
    """A set of nothing but unreadable images passes, so that they can be listed."""
    if not len(written) and not written.skipped_counts["unreadable"]:
        files = defaultdict(list)
        for file, reason, _ in written.skipped("ignored", "missing"):
            files[reason].append(file)
        reasons = [f"  {listed(names, 2)}: {reason}" for reason, names in islice(files.items(), MOST_REASONS)]
        raise UserError("\n".join([f"no images in {written.source}", *written.notes, *reasons]))


def with_progress(entries: Iterable[Prepared | Skipped], total: int, ending: str) -> Iterator[Prepared | Skipped]:
    """`ending` is that of the name of an image's first row."""
    with closing(Progress("Image", total)) as progress:
        for entry in entries:
            yield entry
            is_new_image = entry.name.endswith(ending) if isinstance(entry, Prepared) else entry.kind == "unreadable"
            if is_new_image:
                progress.advance()


def with_framing(contents: Contents, framing: Framing, options: DatasetConfig) -> tuple[Contents, Framing]:
    """The first images say how many channels the set has, and whether it keeps its depth."""
    if contents.framing:
        return contents, contents.framing
    entries, first, size = iter(contents.entries), [], 0
    headers: list[Header] = []
    for entry in entries:
        first.append(entry)
        if isinstance(entry, Encoded):
            with suppress(Exception), warnings.catch_warnings(action="ignore"):  # decoding will name its fault
                headers.append(header_of(entry.read(), options.channels))
            size += entry.size
        if len(headers) == DECIDING_IMAGES or size > DECIDING_BYTES:
            break
    return replace(contents, entries=chain(first, entries)), settled(framing, headers, options)


def build(folder: Path, title: str, contents: Contents, framing: Framing, claim: Claim) -> None:
    family = folder.parent
    require_space(family, contents.count * (framing.image_bytes + BOOKKEEPING_BYTES))
    logger.info(f"Preparing {counted(contents.count, 'image')} from {title}")
    claim.check()
    abandoned = newest_first(family, "partial-*")  # only the holder of the claim writes one
    previous = [other for other in newest_first(family, "*") if other not in abandoned][:1]
    # Earlier rules did not record that an image lost its depth, and did not turn a deep one upright.
    reusable = [other for other in previous if (images := first_whole([other])) is None or images.rules == RULES]
    is_cut = framing.fit == "patches"
    decoded = (
        cut_all(contents.entries, framing)
        if is_cut
        else decode_all(contents.entries, framing, Reusable(abandoned + reusable, framing))
    )
    partial = partial_folder(family)
    partial.mkdir(mode=0o700)
    try:
        with closing(decoded) as entries:
            write_set(
                partial, with_progress(entries, contents.count, FIRST if is_cut else ""), framing, title, contents.notes
            )
        require_images(ImageSet.open(partial))
        for other in previous:
            share_if_equal(partial / PIXELS, other / PIXELS)
        claim.check()
        publish_set(partial, folder)
    except Exception:  # after Ctrl-C, as after a kill, the work so far stays for the next attempt
        remove_set(partial)
        claim.check()  # whoever took the claim may have removed the files, which is then the real cause
        raise
    for leftover in [*abandoned, partial]:
        remove_set(leftover)


def publish_set(partial: Path, folder: Path) -> None:
    if first_whole([folder]) is not None:
        return
    remove_set(folder)  # a damaged one
    if folder.exists():  # it holds a file of the user's
        for name in FILES:
            publish(partial / name, folder / name)
    else:
        partial.rename(folder)
