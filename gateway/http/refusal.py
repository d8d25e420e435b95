"""How the gateway says no."""

import msgspec

RETRY_AFTER_S = 2  # harnesses give up on a long wait, and on a bare 429


class Refusal(Exception):
    """A request that Pane itself turns down. The message names the cause."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message

    def __reduce__(self) -> tuple[object, ...]:
        """So that it can come back from a helper process."""
        return Refusal, (self.status, self.code, self.message), self.__dict__

    def body(self) -> bytes:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = self.message.encode(errors="replace").decode()
        return msgspec.json.encode(
            {"error": {"message": message, "type": kind, "param": None, "code": self.code}}
        )

    def headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(b"content-type", b"application/json")]
        if self.status in (429, 503):
            headers.append((b"retry-after", b"%d" % RETRY_AFTER_S))
        elif self.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        return headers
