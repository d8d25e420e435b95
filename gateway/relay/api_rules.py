"""The rules of the routes that the api process serves.

Those routes are declared beside handlers that import storage, which the relay must not load. So it asks for them.
"""

import asyncio

import msgspec

from gateway.http.pool import Pool, UpstreamError
from gateway.http.refusal import Refusal
from gateway.http.routes import RULES_PATH, RouteRule


class ApiRules:
    def __init__(self, api: Pool) -> None:
        self._api = api
        self._rules: list[RouteRule] = []
        self._asking = asyncio.Lock()

    async def get(self) -> list[RouteRule]:
        """Asks on first use, so that the relay starts and serves harnesses even if the api process is down."""
        async with self._asking:
            self._rules = self._rules or await self._ask()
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
