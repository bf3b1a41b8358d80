"""Failures that the user can act on, as opposed to bugs."""

import traceback

FROM_NETWORK = "This was raised while building the network of --model.target."
NOT_ON_WINDOWS = "on Windows, Imago can only sample; run it in WSL: https://learn.microsoft.com/windows/wsl/install"


class UserError(Exception):
    """Shown as one message, without a traceback. It names the cause and, where there is one, the fix."""


class RankError(UserError):
    """One that struck this rank alone, so that the main rank cannot be left to report it."""


class NonFiniteSamplesError(UserError):
    pass


class DivergedError(UserError):
    pass


class StoppedError(Exception):
    """Not a failure: unwinds the work in hand when the run is asked to stop."""


def is_from_network(error: BaseException) -> bool:
    """Whether it was raised in building or running a network. There, even an OSError is a bug and needs a traceback."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    is_in_torch = any(module.startswith(("torch.nn.", "torch.autograd.")) for module in modules)
    return is_in_torch or FROM_NETWORK in getattr(error, "__notes__", ())
