"""Data sets on the Hugging Face Hub."""

import sys
import threading
from concurrent.futures import Future
from pathlib import Path

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Contents, Source
from trainer.data.image_set import ImageSet
from trainer.errors import UserError
from trainer.text import cause

PATIENCE_SECONDS = 6.0
COMMIT_NOTE = "Read from the Hub at commit "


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


def hub_source(repository: str, options: DatasetConfig) -> Source:
    commit = current_commit(repository, options.revision)
    note = COMMIT_NOTE + commit

    def read() -> Contents:
        import datasets

        from trainer.data.sources.tables import read_dataset

        if not sys.stderr.isatty():
            datasets.disable_progress_bars()
        try:
            splits = datasets.load_dataset(repository, options.name, revision=commit)
        except Exception as error:  # anything from a lost connection to a malformed repository
            hint = " (--dataset.name chooses a configuration)" * ("config" in str(error).lower())
            raise UserError(f"cannot load {repository} from the Hub{hint}: {cause(error)}") from None
        contents = read_dataset(splits, repository, Path(), options)
        contents.notes.append(note)
        return contents

    # The note is the stamp too, so a set that was prepared without one is prepared again.
    return Source(note, read)


def commit_of(images: ImageSet) -> str | None:
    """The commit at which a set was read from the Hub. The set itself says so, since the Hub may be out of reach."""
    return next((note.removeprefix(COMMIT_NOTE) for note in images.notes if note.startswith(COMMIT_NOTE)), None)
