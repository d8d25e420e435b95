"""Work on request bodies that would hold the relay's loop: unpacking, mending and translating them."""

from typing import Any

import msgspec

from gateway.dialects.call_ids import with_worker_ids
from gateway.dialects.routes import MODEL_ROUTES
from gateway.engines.client import EngineError
from gateway.engines.parsing import read_request
from gateway.engines.protocol import Engine
from gateway.engines.skimming import skim
from gateway.http.body import as_strict_json, as_utf8, decompress
from gateway.http.refusal import Refusal
from gateway.ipc.calls import BodyRead, CountTokens, ReadBody

_NOT_STRICT = (ValueError, RecursionError)


def read_body(call: ReadBody, max_bytes: int) -> BodyRead:
    dialect, route = MODEL_ROUTES[call.route]
    body = as_utf8(decompress(call.body, call.encoding, max_bytes))
    if dialect.to_chat is None:
        body = with_worker_ids(body)
        try:
            head = skim(body, route)
        except _NOT_STRICT:
            head = skim(as_strict_json(body), route)
        return BodyRead(head, b"" if body is call.body else body)
    translation = dialect.to_chat(_parsed(body))
    chat = translation.chat
    if chat.get("stream"):
        chat["stream_options"] = {"include_usage": True}
    body = msgspec.json.encode(chat)
    return BodyRead(skim(body, route), body, translation.notes, translation.context, translation.prefill)


def _parsed(body: bytes) -> dict[str, Any]:
    try:
        document = msgspec.json.decode(body)
    except _NOT_STRICT:
        document = msgspec.json.decode(as_strict_json(body))
    if not isinstance(document, dict):
        raise Refusal(400, "bad_json", "The body must be a JSON object.")
    return document


async def count_tokens(call: CountTokens, engine: Engine) -> int:
    request = read_request(call.body, {})
    try:
        return len(
            (
                await engine.renderer(call.base_model).render(
                    request.messages, request.template_arguments, request.tools
                )
            ).ids
        )
    except EngineError as error:
        if error.refused:
            raise Refusal(400, "bad_request", f"The tokens cannot be counted: {error}") from error
        raise Refusal(503, "upstream_failed", f"The tokens could not be counted: {error}") from error
