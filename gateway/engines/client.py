"""Pane's own HTTP calls to a worker, on connections that no harness traffic can crowd."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from gateway.dialects.chat import error_message
from gateway.http.pool import Headers, Pool, UpstreamError

T = TypeVar("T")

# Sends a POST once the worker's gate lets it: takes the path, the body and a timeout, and gives the answer.
ThroughGate = Callable[[str, bytes, float], Awaitable[bytes]]

COMPUTE_TIMEOUT_S = 120.0  # even a call for one token waits in the engine's queue
TOKENIZE_TIMEOUT_S = 30.0
CONTROL_TIMEOUT_S = 30.0  # to freeze, thaw or reset the cache
STATUS_TIMEOUT_S = 2.0  # to read the models, the load or the label
# Pane's own calls use this cache salt, so that no rollout reuses what they cached under older weights.
PROBE_SALT = "pane-probe"

_JSON: Headers = [(b"content-type", b"application/json")]


class EngineError(Exception):
    """A call to a worker failed. `status` is None if there was no answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def refused(self) -> bool:
        """Whether asking again would get the same answer."""
        return self.status is not None and self.status < 500 and self.status not in (408, 429)


class GateClosed(EngineError):
    """The worker is paused or drained, so the call was not sent, or was cut."""


class NotANumber(EngineError):
    """The model computes NaN."""


class EngineClient:
    def __init__(self, url: str, api_path: str, headers: Headers, gate: ThroughGate | None = None) -> None:
        """Only a command that runs outside the gateway, such as `pane doctor`, has no `gate`."""
        self.url = url
        self.api_path = api_path
        self.pool = Pool(url, headers)
        self._gate = gate

    async def fetch(self, method: str, path: str, body: Any = None, timeout_s: float = 10.0) -> bytes:
        """For a call that does not run the model."""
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

    async def compute(self, path: str, body: Any, timeout_s: float) -> bytes:
        """For a call that runs the model, which must not happen while its weights are being changed."""
        if self._gate is None:
            return await self.fetch("POST", path, body, timeout_s)
        return await self._gate(path, msgspec.json.encode(body), timeout_s)

    async def call(self, method: str, path: str, body: Any = None, timeout_s: float = 10.0) -> dict[str, Any]:
        return read_answer(await self.fetch(method, path, body, timeout_s), dict[str, Any], path)


def unexpected_answer(path: str, fault: object) -> EngineError:
    return EngineError(f"{path} gave an unexpected answer: {fault}", 200)


def read_answer(raw: bytes, shape: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(raw, type=shape)
    except ValueError as error:
        raise unexpected_answer(path, error) from error
