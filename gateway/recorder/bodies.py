"""Work on request bodies that would hold the relay's loop: unpacking, mending and translating them."""

from typing import Any

import msgspec

from gateway.dialects.routes import MODEL_ROUTES
from gateway.engines.client import Engine, EngineError
from gateway.engines.request import read_request
from gateway.engines.splice import skim
from gateway.engines.vllm import rendering
from gateway.http.body import as_strict_json, as_utf8, decompress
from gateway.http.refusal import Refusal
from gateway.ipc.answerer import WithBlob
from gateway.ipc.calls import BodyRead, ReadBody

_NOT_STRICT = (ValueError, RecursionError)


def read_body(call: ReadBody, sent: bytes, max_bytes: int) -> WithBlob:
    dialect, route = MODEL_ROUTES[call.route]
    body = as_utf8(decompress(sent, call.encoding, max_bytes))
    if dialect.to_chat is None:
        try:
            asked = skim(body, route)
        except _NOT_STRICT:
            asked = skim(as_strict_json(body), route)
        return WithBlob(BodyRead(asked), b"" if body is sent else body)
    translation = dialect.to_chat(_parsed(body))
    chat = translation.chat
    if chat.get("stream"):
        chat["stream_options"] = {"include_usage": True}
    body = msgspec.json.encode(chat)
    read = BodyRead(skim(body, route), translation.notes, translation.context, chat.get("max_tokens"))
    return WithBlob(read, body)


def _parsed(body: bytes) -> dict[str, Any]:
    try:
        document = msgspec.json.decode(body)
    except _NOT_STRICT:
        document = msgspec.json.decode(as_strict_json(body))
    if not isinstance(document, dict):
        raise Refusal(400, "bad_json", "The body must be a JSON object.")
    return document


async def count_tokens(engine: Engine, chat_body: bytes) -> int:
    request = read_request(chat_body, {})
    keys = rendering.as_tokenize_keys(request.template_arguments)
    try:
        return len(
            (await rendering.tokenize(engine, messages=request.messages, tools=request.tools, **keys)).tokens
        )
    except EngineError as error:
        if error.refused:
            raise Refusal(400, "bad_request", f"The tokens cannot be counted: {error}") from error
        raise Refusal(503, "upstream_failed", f"The tokens could not be counted: {error}") from error
