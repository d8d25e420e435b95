"""Runs a simulator in a thread of this process."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from gateway.simulator.options import Options
from gateway.simulator.protocol import Script

T = TypeVar("T")


class Simulator:
    """A running simulator. Its methods block, and may be called from any thread."""

    def __init__(self, options: Options) -> None:
        # Imported here so that importing the package does not load uvicorn and Jinja.
        import uvloop

        from gateway.simulator.listener import Listener

        self._listener = Listener(options)
        self._engine, self._tap = self._listener.routes.engine, self._listener.routes.tap
        self.options = options
        self.tokenizer = self._engine.tokenizer
        self.port = self._listener.port
        self.url = f"http://127.0.0.1:{self.port}"
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="simulator", daemon=True)
        self._thread.start()
        self._run(self._listener.start())

    def requests(self) -> list[dict[str, Any]]:
        return self._call(lambda: [exchange.tapped() for exchange in self._tap])

    def state(self) -> dict[str, Any]:
        return self._call(self._engine.state)

    def script(self, **keys: Any) -> None:
        self._call(lambda: self._engine.queue_script(msgspec.convert(keys, Script)))

    def release(self, name: str | None = None) -> None:
        self._call(lambda: self._engine.release(name))

    def wait(self, hold: str | None = None, **conditions: Any) -> None:
        self._run(self._engine.wait_for(hold, **conditions))

    def configure(self, **changes: Any) -> None:
        self._call(lambda: self._engine.configure(**changes))

    def reset(self) -> None:
        self._call(self._engine.reset)
        self._call(self._tap.clear)

    def kill(self) -> None:
        self._run(self._listener.kill())

    def close(self) -> None:
        self.kill()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, function: Callable[[], T]) -> T:
        async def on_the_loop() -> T:
            return function()

        return self._run(on_the_loop())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        if self._loop.is_closed():  # the tap and the state stay readable after the end
            return asyncio.run(work)
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


@contextmanager
def running(options: Options | None = None) -> Iterator[Simulator]:
    simulator = Simulator(options or Options())
    try:
        yield simulator
    finally:
        simulator.close()
