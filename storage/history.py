"""One session's turns, read into memory, with their deltas resolved on demand."""

from sqlite3 import Connection
from typing import Any

import msgspec
import numpy as np

from storage import codec
from storage.rows import Ids, Signals, Text, Tokens, Turn


class History:
    @staticmethod
    def query(*, with_text: bool) -> str:
        """One statement is one snapshot, so a concurrent delete cannot leave a delta without its base."""
        text = "text" if with_text else "NULL"
        return f"SELECT trace_id, facts, tokens, {text} FROM turns WHERE session_id = ? ORDER BY seq"

    @classmethod
    def read(cls, db: Connection, session_id: str, *, with_text: bool = True) -> "History":
        return cls(db.execute(cls.query(with_text=with_text), (session_id,)).fetchall())

    def __init__(self, rows: list[tuple[str, str, bytes, bytes]]) -> None:
        self.turns = {trace_id: codec.decode_facts(facts) for trace_id, facts, _, _ in rows}
        self._token_blobs = {row[0]: row[2] for row in rows}
        self._text_blobs = {row[0]: row[3] for row in rows}
        self._tokens: dict[str, Tokens] = {}
        self._texts: dict[str, Text] = {}
        self._signal_blobs: dict[str, bytes] = {}
        self._signals: dict[str, Signals] = {}

    def read_signals(self, db: Connection) -> None:
        """Signals can be a hundred times larger than the rest, so `read` skips them. Call both in one transaction."""
        if turn := next((turn for turn in self.turns.values() if turn.signals), None):
            query = "SELECT trace_id, signals FROM turns WHERE session_id = ? AND signals IS NOT NULL"
            self._signal_blobs = dict(db.execute(query, (turn.session_id,)))

    def signals(self, turn: Turn) -> Signals:
        if turn.trace_id not in self._signals:
            if turn.trace_id not in self._signal_blobs:
                raise ValueError(f"the signals of the turn {turn.trace_id} are missing")
            self._signals[turn.trace_id] = codec.decode_signals(self._signal_blobs[turn.trace_id])
        return self._signals[turn.trace_id]

    def tokens(self, turn: Turn) -> Tokens:
        if turn.trace_id not in self._tokens:
            self._tokens[turn.trace_id] = codec.decode_tokens(self._token_blobs[turn.trace_id])
        return self._tokens[turn.trace_id]

    def text(self, turn: Turn) -> Text:
        if turn.trace_id not in self._texts:
            self._texts[turn.trace_id] = codec.decode_text(self._text_blobs[turn.trace_id])
        return self._texts[turn.trace_id]

    def sequence(self, turn: Turn) -> Ids:
        """The turn's whole prompt followed by its completion."""
        ids = np.empty(turn.total_tokens, np.int32)
        missing = turn.total_tokens
        while missing:
            if missing > turn.shared_tokens:
                own = self.tokens(turn)
                own_ids = np.concatenate((own.new_prompt_ids, own.completion_ids))
                ids[turn.shared_tokens : missing] = own_ids[: missing - turn.shared_tokens]
                missing = turn.shared_tokens
            if missing:
                turn = self.turns[turn.token_base_id or ""]
        return ids

    def messages(self, turn: Turn) -> list[msgspec.Raw]:
        runs = [self.text(turn).new_messages]
        missing = turn.shared_messages
        while missing:
            turn = self.turns[turn.message_base_id or ""]
            if missing > turn.shared_messages:
                runs.append(self.text(turn).new_messages[: missing - turn.shared_messages])
                missing = turn.shared_messages
        return [message for run in reversed(runs) for message in run]

    def preamble(self, turn: Turn) -> dict[str, Any]:
        return self.text(self.turns[turn.preamble_base_id or turn.trace_id]).preamble or {}

    def prompt_text(self, turn: Turn) -> str:
        """The prompt of a completions turn; empty if it came as token ids."""
        pieces = (msgspec.json.decode(piece) for piece in self.messages(turn))
        return "".join(piece for piece in pieces if isinstance(piece, str))
