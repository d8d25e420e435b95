"""The recorder's inbox answers every record, in its session's order, whatever becomes of the others."""

import asyncio

from gateway.ipc.calls import Record
from gateway.recorder.inbox import Inbox


async def test_a_record_that_fails_takes_no_other_with_it():
    recorded, commits = [], []

    async def record(call):
        recorded.append(call.exchange_id)
        if call.exchange_id == "a1":
            raise MemoryError
        return asyncio.ensure_future(store(call))

    async def store(call):
        if call.exchange_id == "c1":
            raise OSError

    inbox = Inbox(record, lambda: commits.append(len(recorded)))
    names = ["a1", "b1", "c1", "a2", "b2"]
    stored = [
        inbox.add(Record(exchange_id=name, session_id=name[0], route="chat", timestamp=0)) for name in names
    ]
    await inbox.empty("b")
    assert recorded == ["b1", "b2"]
    outcomes = await asyncio.gather(*stored, return_exceptions=True)
    assert [outcome and type(outcome) for outcome in outcomes] == [MemoryError, None, OSError, None, None]
    assert (recorded, commits) == (["b1", "b2", "a1", "a2", "c1"], [5])
