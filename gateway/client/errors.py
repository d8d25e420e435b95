"""How the client reports trouble."""


class PaneError(Exception):
    """The gateway refused, or gave no usable answer. In the second case `status` is None."""

    def __init__(
        self,
        message: str,
        code: str = "bad_reply",
        *,
        status: int | None = None,
        shards: list[str] | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.shards = shards or []  # of a call to several shards, the URLs of those at fault


class PaneWarning(UserWarning):
    """The call went through, but left something that the trainer should know of."""


class LostRolloutsWarning(PaneWarning):
    """Retention removed finished rollouts before this reader of the feed got them.

    `session_ids` names those whose names the gateway still knows.
    """

    def __init__(self, message: str, session_ids: list[str] | None = None) -> None:
        super().__init__(message)
        self.session_ids = session_ids or []
