"""Parsing a request or a reply: on the recorder's loop if it is light, and in a helper process otherwise."""

import dataclasses
from typing import Any

from gateway.dialects.chat import error_message
from gateway.engines.limits import Heavy
from gateway.engines.protocol import Engine
from gateway.engines.reply import Reply, TokenLimits
from gateway.engines.request import Request
from gateway.ipc.calls import Record
from gateway.ipc.helpers import in_helper
from gateway.recorder.tree_cache import TreeCache
from gateway.sessions.conversation import Conversation
from gateway.sessions.rereading import LastRead, read_conversation
from gateway.sessions.tree import Tree

LIGHT_REPLY_BYTES = 4 << 20


async def read_request(
    session_id: str, body: bytes, overrides: dict[str, Any], last: LastRead | None = None
) -> tuple[Request, Conversation, LastRead | None]:
    try:
        return read_conversation(body, overrides, last, only_light=True)
    except Heavy:
        return await in_helper(session_id, read_conversation, body, overrides, last)


async def read_in_session(
    trees: TreeCache, session_id: str, body: bytes, overrides: dict[str, Any]
) -> tuple[Tree, Request, Conversation]:
    last = (await trees.tree(session_id)).last_read
    request, conversation, last = await read_request(session_id, body, overrides, last)
    tree = await trees.tree(session_id)  # it may have been evicted meanwhile
    tree.last_read = last
    return tree, request, conversation


async def read_reply(record: Record, request: Request, engine: Engine | None) -> Reply:
    attempt, raw = record.attempt, record.reply
    if not (engine and attempt and attempt.http_status == 200 and raw):
        if len(raw) > LIGHT_REPLY_BYTES:
            return Reply(error=await in_helper(record.session_id, error_message, raw))
        return Reply(error=error_message(raw) if raw else None)
    limits = TokenLimits.of(request.sampling.get("max_tokens"), attempt.context_length)
    if len(raw) <= LIGHT_REPLY_BYTES:
        return engine.read_reply(
            raw, request, limits, streamed=attempt.streamed, with_signals=bool(attempt.recording)
        )
    request = dataclasses.replace(request, messages=request.messages[-1:])  # the others are not needed
    return await in_helper(
        record.session_id,
        engine.read_reply,
        raw,
        request,
        limits,
        streamed=attempt.streamed,
        with_signals=bool(attempt.recording),
    )
