"""Large calls hold up their own session only, and nothing is put out of order within one."""

import asyncio
import socket

import uvloop

from gateway.ipc.answerer import Answerer
from gateway.ipc.caller import LARGE_BYTES, Caller
from gateway.ipc.calls import Flush, Record


def test_other_sessions_overtake_large_records(tmp_path):
    uvloop.run(overtake(tmp_path))


async def overtake(tmp_path):
    path, arrived, stop = str(tmp_path / "s"), [], asyncio.Event()
    handlers = [
        Record.answered_by(lambda call: arrived.append(call.exchange_id)),
        Flush.answered_by(lambda call: arrived.append("flush")),
    ]
    listener = socket.create_server(path, family=socket.AF_UNIX)
    serving = asyncio.create_task(Answerer("recorder", handlers).serve(listener, stop))
    caller = Caller(path, 20, 1 << 30)
    connected = asyncio.create_task(caller.stay_connected())
    await caller.ask(Flush())
    large = bytes(5 * LARGE_BYTES)  # more than the shared buffer holds
    for name, body in (("a1", large), ("b1", large), ("b2", b""), ("c1", b"")):
        caller.tell(Record(exchange_id=name, session_id=name[0], route="chat", timestamp=0, body=body))
    assert caller.backlog_bytes < LARGE_BYTES
    await caller.ask(Flush())
    assert arrived == ["flush", "a1", "c1", "b1", "b2", "flush"]
    stop.set()
    connected.cancel()
    await serving
