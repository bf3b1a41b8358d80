"""Failures that the user can act on, as opposed to bugs."""


class UserError(Exception):
    """Shown as one message, without a traceback. It names the cause and, where there is one, the fix."""


class RankError(UserError):
    """One that struck this rank alone, so that the main rank cannot be left to report it."""


class NonFiniteSamplesError(UserError):
    pass


class StoppedError(Exception):
    """Not a failure: unwinds the work in hand when the run is asked to stop."""
