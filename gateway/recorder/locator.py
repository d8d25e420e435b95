"""Finding the session of a request that names none, by the turn that it continues."""

import asyncio
import itertools
from typing import Any

from gateway.dialects.call_ids import COUNTED_ID
from gateway.recorder.tree_cache import TreeCache
from gateway.sessions import lineage
from gateway.sessions.conversation import Conversation, continuation_key, echo_of
from gateway.sessions.tree import Node
from storage.async_reading import AsyncReader

MAX_CANDIDATES = 64
MAX_TURNS_BACK = 4


class Locator:
    def __init__(self, reader: AsyncReader, trees: TreeCache) -> None:
        self._reader = reader
        self._trees = trees
        self._uncommitted: dict[asyncio.Future[Any], tuple[str, list[int | None]]] = {}

    def expect(self, session_id: str, keys: list[int | None], committed: "asyncio.Future[Any]") -> None:
        self._uncommitted[committed] = (session_id, keys)
        committed.add_done_callback(self._uncommitted.pop)

    async def locate(self, conversation: Conversation) -> str | None:
        for position in itertools.islice(conversation.reply_positions(), MAX_TURNS_BACK):
            context = conversation.prefixes[position].meaning
            key = continuation_key(conversation.setting, context, conversation.message(position))
            sessions = {session_id for session_id, keys in self._uncommitted.values() if key in keys}
            sessions.update(await self._reader.sessions_with_continuation(key, MAX_CANDIDATES + 1))
            if len(sessions) > MAX_CANDIDATES:
                return None
            echoed = [
                node
                for session_id in sessions
                for node in lineage.echoed_at(await self._trees.tree(session_id), conversation, position)
                if _proves_identity(node, conversation.message(position))
            ]
            if fitting := {node.turn.session_id for node in lineage.narrowed(echoed, conversation, position)}:
                return fitting.pop() if len(fitting) == 1 else None
        return None


def _proves_identity(node: Node, echo: dict[str, Any]) -> bool:
    """Ids that a parser merely counts up recur in every rollout, so then the arguments must agree too."""
    counted = all(COUNTED_ID.fullmatch(call_id) for call_id, _ in node.calls)
    return not counted or echo_of(echo).arguments == node.echo.arguments
