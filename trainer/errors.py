"""Failures that the user can act on, as opposed to bugs."""


class UserError(Exception):
    """Shown as one message, without a traceback. It names the cause and, where there is one, the fix."""
