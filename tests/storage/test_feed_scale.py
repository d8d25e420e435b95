"""The work of a feed page, a finish and a group's report does not grow with the store. SQLite's steps are counted."""

import asyncio
from contextlib import closing

import pytest

from storage import reading, schema, writing
from storage.async_reading import connect
from storage.feed import Feed
from storage.rows import StoredSession

SESSIONS, USES = 200_000, 16_000
FEW_STEPS = 5000  # counting the group's members once takes about 50,000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """As schema version 1 left it, with `USES` members of the group "reused"; then 16 more finish."""
    path = tmp_path_factory.mktemp("scale") / "pane.db"
    with closing(schema.open_for_writing(path)) as db:
        db.execute(
            """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
               INSERT INTO sessions (session_id, created_at, finished_at, group_id)
               SELECT i, i, i, CASE WHEN i <= ? THEN 'reused' ELSE 'task-' || (i / 8) END FROM n""",
            (SESSIONS, USES),
        )
        db.execute(
            """INSERT INTO finished (session_id, group_id)
               SELECT session_id, group_id FROM sessions WHERE group_id = 'reused' ORDER BY created_at"""
        )
        for number in range(16):
            finish(db, f"new-{number}")
    return path


def finish(db, session_id):
    writing.save_session(db, StoredSession(session_id=session_id, created_at=1.0, group="reused"))
    writing.finish_session(db, session_id, 1.0, {}, {})


def next_group(path, cursor, group_size):
    steps = []

    async def read():
        async with connect(path) as db:
            await db.set_progress_handler(lambda: steps.append(100), 100)
            return await Feed(db).finished_after(cursor, 1, group_size)

    return [session.session_id for session in asyncio.run(read()).sessions.values()], sum(steps)


def test_a_page_of_a_much_used_group_reads_only_its_own_rows(path):
    names, steps = next_group(path, USES + 8, 8)
    assert names == [f"new-{number}" for number in range(8, 16)] and 0 < steps < FEW_STEPS


def test_rows_of_version_1_make_groups_with_later_ones(path):
    assert next_group(path, USES - 8, 8)[0] == [str(number) for number in range(USES - 7, USES + 1)]
    assert next_group(path, USES - 1, 3)[0] == [str(USES), "new-0", "new-1"]


def test_a_finish_and_a_groups_report_read_only_their_own_rows(path):
    steps = []
    with closing(schema.open_for_writing(path)) as db:
        db.execute("BEGIN")  # never committed
        db.set_progress_handler(lambda: steps.append(1), 1)
        finish(db, "another")
        names = [session.session_id for session in reading.newest_in_group(db, "task-3000", since=24_002)]
    assert names == [str(number) for number in range(24_007, 24_001, -1)] and 0 < len(steps) < FEW_STEPS
