"""Any source to an image set in the cache.

image-sets/<source and framing>/<options>-<stamp>/    a whole set, published by rename
image-sets/<source and framing>/partial-*/            one being written, or left by a killed job
image-sets/<source and framing>/.claim-*              the job that is preparing, and any that wait for it
"""

import hashlib
import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from importlib.util import find_spec
from itertools import islice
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
from trainer.data.entries import RULES, Contents, Prepared, Skipped
from trainer.data.framing import Framing
from trainer.data.image_set import FILES, PIXELS, ImageSet, write_set
from trainer.data.pool import Reusable, decode_all
from trainer.data.sources.hub import HubUnavailable
from trainer.data.sources.locate import Located, locate
from trainer.errors import UserError
from trainer.files import publish
from trainer.progress import Progress
from trainer.text import cause, counted, listed

logger = logging.getLogger(__name__)
VERSION = 2  # raise it when the same file and framing would give other pixels
MOST_REASONS = 8
BOOKKEEPING_BYTES = 128  # an image's record, label and name


def framing_of(size: tuple[int, int], options: DatasetConfig) -> Framing:
    background = "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(options.background))
    return Framing(*size, options.channels, options.fit, options.resample, background)


def family_of(title: str, framing: Framing) -> Path:
    return sets_folder() / digest(VERSION, title, asdict(framing))


def prepare(source: str | Located | None, size: tuple[int, int], options: DatasetConfig) -> ImageSet:
    """The images of `source` (None: the built-in set) at `size` (height, width), decoded only if not yet cached."""
    framing = framing_of(size, options)
    title, find = locate(source, framing, options)
    family = family_of(title, framing)
    reading = digest(RULES, options.model_dump(exclude={"flip", "balance", *asdict(framing)}))
    try:
        found = find()
    except HubUnavailable:
        if image_set := first_whole(newest_first(family, f"{reading}-*")):
            logger.warning(f"The Hub did not supply {title}, so the copy prepared earlier is used.")
            return image_set
        raise
    # Installing the HEIC extra makes more files readable.
    folder = family / f"{reading}-{digest(found.stamp, find_spec('pillow_heif') is not None)}"
    if (image_set := first_whole([folder])) is not None:
        return image_set
    try:
        while True:
            # A job that was frozen, and taken for dead, queues again.
            with suppress(ClaimLostError), claim_when_free(family) as claim:
                if first_whole([folder]) is None:
                    build(folder, title, found.read(), framing, claim)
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


def with_progress(entries: Iterable[Prepared | Skipped], total: int) -> Iterator[Prepared | Skipped]:
    with closing(Progress("Image", total)) as progress:
        for entry in entries:
            yield entry
            if isinstance(entry, Prepared) or entry.kind == "unreadable":
                progress.advance()


def build(folder: Path, title: str, contents: Contents, framing: Framing, claim: Claim) -> None:
    family = folder.parent
    require_space(family, contents.count * (math.prod(framing.shape) + BOOKKEEPING_BYTES))
    logger.info(f"Preparing {counted(contents.count, 'image')} from {title}")
    claim.check()
    abandoned = newest_first(family, "partial-*")  # only the holder of the claim writes one
    previous = [other for other in newest_first(family, "*") if other not in abandoned][:1]
    earlier = Reusable(abandoned + previous, framing.shape)
    partial = partial_folder(family)
    partial.mkdir(mode=0o700)
    try:
        with closing(decode_all(contents.entries, framing, earlier)) as entries:
            write_set(partial, with_progress(entries, contents.count), framing.shape, title, contents.notes)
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
