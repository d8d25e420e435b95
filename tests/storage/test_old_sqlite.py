"""The store works on an old SQLite, or says at once that it cannot."""

import sqlite3
from contextlib import closing

import pytest

from storage import codec, reading, schema, writing
from storage.rows import Text, Turn


def missing(*arguments):
    raise NotImplementedError


def test_turns_are_stored_without_iif(tmp_path):
    with closing(schema.open_for_writing(tmp_path / "pane.db")) as db:
        db.create_function("iif", 3, missing)
        for name, prompt in (("answered", [1, 2]), ("refused", [])):
            turn = Turn(trace_id=name, session_id="s", exchange_id=name, prompt_tokens=len(prompt))
            writing.add_turn(db, codec.encode_turn(turn, codec.NewTokens(prompt, [], []), Text([], {}), None))
        session = reading.find_session(db, "s")
    assert (session.trace_count, session.context_tokens) == (2, 2)


def test_a_library_that_is_too_old_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 23, 1))
    with pytest.raises(schema.StoreError, match=r"needs 3\.24 or later"):
        schema.open_for_writing(tmp_path / "pane.db")


def test_a_library_without_json_is_refused(tmp_path, monkeypatch):
    class WithoutJson(sqlite3.Connection):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.create_function("json", 1, missing)

    monkeypatch.setattr(sqlite3, "connect", WithoutJson)
    with pytest.raises(schema.StoreError, match="without the JSON functions"):
        schema.open_for_writing(tmp_path / "pane.db")
