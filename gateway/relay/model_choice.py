"""Which model answers a request."""

import asyncio

from gateway.relay.context import Relay
from gateway.relay.model_call import ModelCall

MAX_UNKNOWN_NAMES = 1000


async def model_for(relay: Relay, call: ModelCall, pinned: object, session_policy: list[str]) -> str | None:
    """`pinned` is the model that the session or `--model` sets, which outranks the request's."""
    if pinned:
        return str(pinned)
    asked, models, unknown = call.read.head.model, relay.fleet.models, relay.unknown_models
    # An adapter may have been loaded since the last poll. A name that is still unknown after one look stays so.
    if asked and not models.knows(asked):
        if asked[:200] not in unknown and len(unknown) < MAX_UNKNOWN_NAMES:
            unknown[asked[:200]] = asyncio.create_task(relay.checks.refresh_models())
        if (look := unknown.get(asked[:200])) and not look.done():
            await asyncio.wait([look])
    return models.choose(asked, session_policy, translated=call.dialect.to_chat is not None)
