"""Telling which call killed a process, so that a call which is sent again cannot kill every successor.

While the process works on a call, a mapped file holds the call's name. The file outlives the process, and the next
one counts a death against the name that it finds there. A call that only waits is never named.
"""

import mmap
import types
from collections import Counter
from collections.abc import Callable, Coroutine, Generator
from pathlib import Path
from typing import Any, TypeVar

from xxhash import xxh3_128_digest

MAX_DEATHS = 2
_NAME_BYTES = 16
_NOBODY = bytes(_NAME_BYTES)

T = TypeVar("T")


class Suspects:
    def __init__(self, path: Path) -> None:
        """The file holds the current call's name, and then one name for each death."""
        names = path.read_bytes() if path.exists() else b""
        past = [names[at : at + _NAME_BYTES] for at in range(0, len(names), _NAME_BYTES)]
        self._deaths = Counter(name for name in past if name != _NOBODY)
        with path.open("w+b", buffering=0) as file:
            file.write(b"".join((_NOBODY, *self._deaths.elements())))
            self._current = mmap.mmap(file.fileno(), _NAME_BYTES)

    def is_deadly(self, name: bytes) -> bool:
        return bool(self._deaths) and self._deaths[xxh3_128_digest(name)] >= MAX_DEATHS

    def run(self, name: bytes, work: Callable[[Any], T], argument: Any) -> T:
        outer = self._current[:]
        self._current[:] = xxh3_128_digest(name)
        try:
            return work(argument)
        finally:
            self._current[:] = outer

    async def follow(self, name: bytes, work: Coroutine[Any, Any, T]) -> T:
        """Awaits `work`, and names it during each of its steps but not between them."""
        return await self._steps(name, work)

    @types.coroutine
    def _steps(self, name: bytes, work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        resume: Callable[[Any], Any] = work.send
        value: Any = None
        while True:
            try:
                awaited = self.run(name, resume, value)
            except StopIteration as end:
                result: T = end.value
                return result
            try:
                resume, value = work.send, (yield awaited)
            except BaseException as error:
                resume, value = work.throw, error
