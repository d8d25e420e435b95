"""The client's end of one request, over plain ASGI."""

from starlette.types import Receive, Scope, Send

from gateway.errors import Refusal
from gateway.fleet.http import Headers, Response

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade content-length".split()
)
# The harness's key is not the worker's business, and replies must come uncompressed to be searched.
_NOT_FORWARDED = _HOP_BY_HOP | frozenset(
    b"host expect authorization x-api-key cookie accept-encoding content-encoding content-type".split()
)


class ClientGone(Exception):
    pass


class Client:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.answered = False  # whether any byte of a reply has gone out
        self.receive = receive
        self._send = send

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode(errors="replace")

    def forwarded_headers(self) -> Headers:
        kept = [header for header in self.scope["headers"] if header[0] not in _NOT_FORWARDED]
        return [*kept, (b"content-type", b"application/json")]

    def with_query(self, path: bytes) -> bytes:
        query: bytes = self.scope["query_string"]
        return path + b"?" + query if query else path

    async def read_body(self, max_bytes: int) -> bytes:
        chunks, size = [], 0
        declared = int(self.headers.get(b"content-length", 0))
        while max(size, declared) <= max_bytes:
            message = await self.receive()
            if message["type"] == "http.disconnect":
                raise ClientGone
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if not message.get("more_body") and size <= max_bytes:
                return b"".join(chunks)
        raise Refusal(413, "body_too_large", f"The body is over the limit of {max_bytes} bytes.")

    async def disconnected(self) -> None:
        """Returns when the client hangs up. `send` is silent about that."""
        while (await self.receive())["type"] != "http.disconnect":
            pass

    async def begin(self, status: int, headers: Headers) -> None:
        self.answered = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        await self.begin(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.write(body, last=True)

    async def refuse(self, refusal: Refusal) -> None:
        await self.reply(refusal.status, refusal.headers(), refusal.body())


def reply_headers(response: Response) -> Headers:
    return [header for header in response.headers if header[0] not in _HOP_BY_HOP]
