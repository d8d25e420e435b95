"""How far a long command has come: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

LINE_INTERVAL_S = 5.0


@contextmanager
def progress(total: int, unit: str) -> Iterator[Callable[[], object]]:
    """Yields the function to call after each unit of work."""
    if sys.stderr.isatty():
        with tqdm(total=total, unit=unit) as bar:
            yield bar.update
        return
    done = 0
    started = told = time.monotonic()

    def advance() -> None:
        nonlocal done, told
        done += 1
        if (now := time.monotonic()) - told >= LINE_INTERVAL_S:
            told = now
            left_s = (now - started) / done * (total - done)
            print(f"{done} of {total} {unit}s, about {left_s:.0f} s left", file=sys.stderr, flush=True)

    yield advance
