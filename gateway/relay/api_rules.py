"""The rules of the routes that the api process serves.

Those routes are declared beside handlers that import storage, which the relay must not load. So it asks for them.
"""

import asyncio

import msgspec

from gateway.http.pool import Pool, UpstreamError
from gateway.http.refusal import Refusal
from gateway.http.routes import RULES_PATH, RouteRule

_TIMEOUT_S = 60.0  # enough for the api process to start again


class ApiRules:
    def __init__(self, api: Pool) -> None:
        self._api = api
        self._rules: list[RouteRule] = []
        self._asking = asyncio.Lock()

    async def get(self) -> list[RouteRule]:
        """Asks on first use, so that the relay starts and serves harnesses even if the api process is down."""
        if self._rules:
            return self._rules
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._asking:
                self._rules = self._rules or await self._ask()
        except TimeoutError:
            message = f"The api process did not answer within {_TIMEOUT_S:g} s."
            raise Refusal(503, "unavailable", message) from None
        return self._rules

    async def _ask(self) -> list[RouteRule]:
        try:
            response = await self._api.request(b"GET", RULES_PATH.encode(), [])
            try:
                return msgspec.json.decode(await response.read_all(), type=list[RouteRule])
            finally:
                response.close()
        except UpstreamError as error:
            raise Refusal(503, "unavailable", f"The request could not be served: {error}.") from error
