"""Gives the failures that are not bugs a clear message, and records every failure in the run folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from trainer.config.run import Config
from trainer.errors import RankError, UserError
from trainer.storage.claim import ClaimLostError
from trainer.storage.run_folder import RunFolder


def explained(error: Exception, config: Config) -> Exception:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return RankError(
            f"out of memory at --batch {config.batch}. Lower --batch, or keep it and pass "
            f"--accumulate {2 * config.accumulate}, which trains the same model in smaller passes."
        )
    if isinstance(error, RuntimeError) and "gloo" in str(error):
        return UserError("another rank has failed or was killed, so this one stops too; its error is the cause")
    return error


@contextmanager
def recording_failure(folder: RunFolder, config: Config) -> Iterator[None]:
    try:
        yield
    except ClaimLostError:
        raise
    except Exception as error:
        shown = explained(error, config)
        with suppress(OSError):
            # The first rank to fail has the cause; the others fail because of it.
            if folder.status().get("state") != "failed":
                folder.update_status(state="failed", error=str(shown))
        if shown is error:
            raise
        raise shown from None
