"""How a command says no."""


class UsageError(Exception):
    """A command cannot start as asked. The message names the cause."""
