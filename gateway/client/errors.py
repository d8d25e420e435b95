"""How the client reports trouble."""


class PaneError(Exception):
    """The gateway refused, or gave no usable answer. In the second case `status` is None."""

    def __init__(self, message: str, code: str = "bad_reply", status: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class PaneWarning(UserWarning):
    """The call went through, but left something that the trainer should know of."""
