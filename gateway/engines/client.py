"""Calls to a worker that are Pane's own, on connections that no harness traffic can crowd."""

import asyncio
from typing import Any

import msgspec

from gateway.engines.vllm.reply import error_message
from gateway.http.pool import Headers, Pool, UpstreamError

_JSON: Headers = [(b"content-type", b"application/json")]


class EngineError(Exception):
    """A control call failed. `status` is None if there was no answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def refused(self) -> bool:
        """Whether asking again would get the same answer."""
        return self.status is not None and self.status < 500 and self.status not in (408, 429)


class Engine:
    def __init__(self, url: str, api_path: str = "/v1", headers: Headers | None = None) -> None:
        self.url = url
        self.api_path = api_path
        self.pool = Pool(url, headers)

    async def fetch(self, method: str, path: str, body: Any = None, timeout_s: float = 10.0) -> bytes:
        pieces = [] if body is None else [msgspec.json.encode(body)]
        try:
            async with asyncio.timeout(timeout_s):
                response = await self.pool.request(method.encode(), path.encode(), _JSON, pieces)
                status = response.status
                try:
                    raw = await response.read_all()
                finally:
                    response.close()
        except TimeoutError as error:
            raise EngineError(f"{path} gave no answer in {timeout_s:g} s") from error
        except UpstreamError as error:
            raise EngineError(f"{path}: {error}") from error
        if status >= 300:
            raise EngineError(f"{path} answered {status}: {error_message(raw)}", status)
        return raw

    async def call(self, method: str, path: str, body: Any = None, timeout_s: float = 10.0) -> dict[str, Any]:
        raw = await self.fetch(method, path, body, timeout_s)
        try:
            return msgspec.json.decode(raw, type=dict[str, Any])
        except ValueError as error:
            raise EngineError(f"{path} did not answer with a JSON object: {error}", 200) from error

    async def check_health(self, timeout_s: float) -> None:
        await self.fetch("GET", "/health", timeout_s=timeout_s)
