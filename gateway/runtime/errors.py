"""The error that a command shows to its user in place of a traceback."""


class UsageError(Exception):
    """A command cannot start as asked. The message names the cause."""
