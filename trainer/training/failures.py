"""Records every failure in the run folder, since launchers do not pass exit codes on."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from trainer.claim import ClaimLostError
from trainer.errors import UserError
from trainer.storage.run_folder import RunFolder


@contextmanager
def recording_failure(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except ClaimLostError:
        raise
    except Exception as error:
        is_echo = isinstance(error, RuntimeError) and dist.is_initialized() and "gloo" in str(error)
        message = "another rank has failed or was killed, so this one stops too" if is_echo else str(error)
        with suppress(OSError):
            # The first rank to fail has the cause; the others fail because of it.
            if folder.status().get("state") != "failed":
                folder.record_failure(message)
        if is_echo:
            raise UserError(message) from None
        raise
