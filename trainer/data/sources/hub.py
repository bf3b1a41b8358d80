"""Data sets on the Hugging Face Hub."""

import io
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import starmap

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Contents, Skipped, Source
from trainer.data.formats import PICTURE
from trainer.data.image_set import ImageSet
from trainer.data.sources.metadata import table_stamp
from trainer.data.sources.tree import read_tree
from trainer.data.sources.walk import File, Tree, as_in_a_folder, identify
from trainer.errors import UserError
from trainer.progress import Progress
from trainer.text import cause

PATIENCE_SECONDS = 6.0
COMMIT_NOTE = "Read from the Hub at commit "
DOWNLOADS_AT_ONCE, MOST_BARS = 8, 16
LARGEST_UNNAMED_IMAGE = 2**24  # a file without an extension has to be downloaded to be recognised


class HubUnavailable(UserError):
    """The Hub cannot say what the data set holds now. A copy that was prepared earlier will do."""


def latest_commit(repository: str, revision: str | None, kind: str) -> str:
    """Raises TimeoutError within seconds where the Hub does not answer, as behind a cluster's firewall."""
    from huggingface_hub import HfApi

    answer: Future[str] = Future()

    def ask() -> None:
        try:
            info = HfApi().repo_info(repository, revision=revision, repo_type=kind, timeout=PATIENCE_SECONDS)
            answer.set_result(str(info.sha))
        except Exception as error:
            answer.set_exception(error)

    # In a thread, because the client's time-out covers neither name look-ups nor its own retries.
    threading.Thread(target=ask, daemon=True).start()
    return answer.result(PATIENCE_SECONDS)


def current_commit(repository: str, revision: str | None) -> str:
    from huggingface_hub import errors

    try:
        return latest_commit(repository, revision, "dataset")
    except errors.RevisionNotFoundError:
        raise UserError(f"the Hub data set {repository} has no revision {revision!r}") from None
    except errors.RepositoryNotFoundError:
        problem = "the Hub has no such data set (for a private or gated one, run `hf auth login`)"
    except TimeoutError:
        problem = f"the Hub cannot be reached (no answer in {PATIENCE_SECONDS:g} s)"
    except Exception as error:  # the client's HTTP library, and so its errors, change between versions
        problem = f"the Hub cannot be reached ({cause(error)})"
    raise HubUnavailable(f"{repository}: no such folder exists, and {problem}")


@contextmanager
def downloading(repository: str) -> Iterator[None]:
    """A UserError ends the preparation, where another would only mark one image as unreadable."""
    try:
        yield
    except Exception as error:  # anything from a lost connection to a full disk
        raise UserError(f"cannot download {repository} from the Hub: {cause(error)}") from None


def hub_tree(repository: str, commit: str) -> Tree:
    """Only the files that are opened are downloaded."""
    from huggingface_hub import HfApi, RepoFile
    from huggingface_hub.utils import disable_progress_bars

    api = HfApi()

    def download(name: str) -> str:
        with downloading(repository):
            return api.hf_hub_download(repository, name, repo_type="dataset", revision=commit)

    def member(name: str, size: int) -> File | Skipped:
        file = File(name, size, "", lambda: io.FileIO(download(name)), bool(PICTURE.search(name)))
        is_unnamed = "." not in name.rpartition("/")[2] and size < LARGEST_UNNAMED_IMAGE
        return identify(*file[:4]) if is_unnamed else file

    def fetch(files: Iterable[File]) -> None:
        names = [file.name for file in files if file.name in sizes]
        if len(names) > MOST_BARS or not sys.stderr.isatty():
            disable_progress_bars()
        threads = ThreadPoolExecutor(DOWNLOADS_AT_ONCE)
        try:
            with closing(Progress("Download", len(names))) as progress:
                for _ in threads.map(download, names):
                    progress.advance()
        finally:
            threads.shutdown(cancel_futures=True)

    with downloading(repository):
        listing = api.list_repo_tree(repository, recursive=True, repo_type="dataset", revision=commit)
        sizes = {entry.path: entry.size for entry in listing if isinstance(entry, RepoFile)}
    members = as_in_a_folder(starmap(member, sizes.items()))
    return Tree(lambda: members, fetch=fetch)


def hub_source(repository: str, options: DatasetConfig) -> Source:
    commit = current_commit(repository, options.revision)
    note = COMMIT_NOTE + commit

    def read() -> Contents:
        contents = read_tree(hub_tree(repository, commit), options)
        contents.notes.append(note)
        return contents

    # The note is the stamp too, so a set that was prepared without one is prepared again.
    return Source(note + table_stamp(options), read)


def commit_of(images: ImageSet) -> str | None:
    """The commit at which a set was read from the Hub. The set itself says so, since the Hub may be out of reach."""
    return next((note.removeprefix(COMMIT_NOTE) for note in images.notes if note.startswith(COMMIT_NOTE)), None)
