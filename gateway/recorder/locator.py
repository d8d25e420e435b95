"""Finding the session of a request that names none, by the turn that it continues."""

import asyncio
from sqlite3 import Connection
from typing import Any

from gateway.recorder import lineage
from gateway.recorder.conversation import Conversation, continuation_key
from gateway.recorder.forest import Forest
from storage import reading

MAX_CANDIDATES = 64
MAX_TURNS_BACK = 4


class Locator:
    def __init__(self, db: Connection, forest: Forest) -> None:
        self._db = db
        self._forest = forest
        self._uncommitted: dict[asyncio.Future[Any], tuple[str, list[int | None]]] = {}

    def expect(self, session_id: str, keys: list[int | None], committed: "asyncio.Future[Any]") -> None:
        self._uncommitted[committed] = (session_id, keys)
        committed.add_done_callback(self._uncommitted.pop)

    def locate(self, conversation: Conversation) -> str | None:
        for position in conversation.reply_positions()[:MAX_TURNS_BACK]:
            context = conversation.prefixes[position].meaning
            key = continuation_key(conversation.setting, context, conversation.message(position))
            sessions = {session_id for session_id, keys in self._uncommitted.values() if key in keys}
            sessions.update(reading.sessions_with_continuation(self._db, key, MAX_CANDIDATES + 1))
            if len(sessions) > MAX_CANDIDATES:
                return None
            echoed = [
                node
                for session_id in sessions
                for node in lineage.echoed_at(self._forest.tree(session_id), conversation, position)
            ]
            if fitting := {node.turn.session_id for node in lineage.narrowed(echoed, conversation, position)}:
                return fitting.pop() if len(fitting) == 1 else None
        return None
