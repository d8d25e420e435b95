"""What is kept of a stall, and the bounded history that outlives the gateway."""

import logging
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal, get_args

import msgspec

log = logging.getLogger(__name__)

Kind = Literal["blocked", "starved", "frozen"]
KINDS: tuple[Kind, ...] = get_args(Kind)

MAX_STALLS = 200
MAX_HISTORY_BYTES = 2 << 20
_LAST_WRITE_TIMEOUT_S = 2.0


class Stall(msgspec.Struct, kw_only=True):
    process: str
    pid: int
    time: float  # when it began, in seconds since the epoch
    lag_s: float = 0.0
    kind: Kind = "blocked"
    outcome: Literal["ongoing", "recovered", "died", "unknown"] = "ongoing"
    load: dict[str, float | None] = {}
    # Only the process can measure these two, so they are known once it has recovered.
    gc_s: float | None = None
    cpu_s: float | None = None
    cpu_wait_s: float = 0.0
    stacks: str | None = None
    stacks_from: Literal["py-spy", "faulthandler"] | None = None
    stacks_note: str | None = None  # why there are no stacks, or a caveat about them


def history_path(db: str) -> Path:
    return Path(f"{db}.stalls.json")


class StallHistory:
    """Changes go to `post` at once, and to the file from a thread, so that a slow disk cannot block the watcher."""

    def __init__(self, path: Path, post: Callable[[bytes], None]) -> None:
        self._path = path
        self._post = post
        self._stalls = self._read()  # newest first
        self._text = self._encode()
        post(self._text)
        self._changed: queue.Queue[None] = queue.Queue(maxsize=1)
        self._closing = False
        self._saved = self._text
        self._writer = threading.Thread(target=self._keep_saving, name="stall-history", daemon=True)
        self._writer.start()

    def add(self, stall: Stall) -> None:
        self._stalls.insert(0, stall)

    def publish(self) -> None:
        self._text = self._encode()
        self._post(self._text)
        if self._changed.empty():
            self._changed.put(None)

    def close(self) -> None:
        self._closing = True
        self.publish()
        self._writer.join(_LAST_WRITE_TIMEOUT_S)

    def _encode(self) -> bytes:
        self._stalls.sort(key=lambda stall: stall.time, reverse=True)
        del self._stalls[MAX_STALLS:]
        while len(text := msgspec.json.encode(self._stalls)) > MAX_HISTORY_BYTES:
            self._stalls.pop()
        return text

    def _read(self) -> list[Stall]:
        try:
            stalls = msgspec.json.decode(self._path.read_bytes(), type=list[Stall])
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            log.warning("the stall history %s cannot be read and starts afresh: %s", self._path, error)
            return []
        for stall in stalls:
            if stall.outcome == "ongoing":
                stall.outcome = "unknown"
        return stalls

    def _keep_saving(self) -> None:
        failing = False
        while not (self._closing and self._saved == self._text):
            self._changed.get()
            if (text := self._text) == self._saved:
                continue
            try:
                self._write(text)
                failing = False
            except OSError as error:
                if not failing:
                    log.warning("the stall history is not being saved to %s: %s", self._path, error)
                failing = True
            self._saved = text

    def _write(self, text: bytes) -> None:
        draft = self._path.with_name(self._path.name + ".new")
        with draft.open("wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
