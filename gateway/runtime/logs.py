"""Logs: one line an event, written by a thread so that a full pipe or a slow disk blocks no event loop."""

import contextlib
import json
import logging
import os
import queue
import sys
import threading
import time
import traceback
from datetime import UTC, datetime

from gateway.runtime.settings import Settings

MAX_WAITING_LINES = 4096
MAX_MESSAGE_CHARS = 2000
FLUSH_TIMEOUT_S = 1.0


def configure_logging(name: str, settings: Settings) -> None:
    handler = _Handler(name, as_json=settings.log_format == "json")
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.getLogger("httpx").setLevel(logging.WARNING)  # or a front would log each poll of a feed
    logging.captureWarnings(True)
    sys.excepthook = lambda *raised: logging.critical("the process failed", exc_info=raised)


class _Handler(logging.Handler):
    def __init__(self, process: str, *, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json
        self._lines: queue.Queue[str] = queue.Queue(MAX_WAITING_LINES)
        self._dropped = 0
        threading.Thread(target=self._write_lines, name="logs", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.name == "asyncio":
            message = message.partition("\n")[0]  # the rest is the repr of a task, with its result
        message = message.strip()[:MAX_MESSAGE_CHARS]
        if record.exc_info and record.exc_info[1]:
            message += f" ({_origin_of(record.exc_info[1])})"
        try:
            if self._dropped:
                self._lines.put_nowait(
                    self._line("WARNING", f"{self._dropped} log lines were dropped unread")
                )
                self._dropped = 0
            self._lines.put_nowait(self._line(record.levelname, message))
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        deadline = time.monotonic() + FLUSH_TIMEOUT_S
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _line(self, level: str, message: str) -> str:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        if self._as_json:
            return json.dumps({"time": now, "level": level, "process": self._process, "message": message})
        return f"{now} {level} {self._process} {printable(message)}"

    def _write_lines(self) -> None:
        while True:
            line = f"{self._lines.get()}\n".encode()
            with contextlib.suppress(OSError):
                # sys.stderr has a lock. If this thread blocked while holding it, the process could not exit.
                while line:
                    line = line[os.write(2, line) :]
            self._lines.task_done()


def _origin_of(error: BaseException) -> str:
    """The error's type and stack frames. Its message is left out, because it may quote a prompt."""
    frames = [
        f"{os.path.basename(frame.f_code.co_filename)}:{line} {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return " < ".join([type(error).__name__, *frames[::-1][:12]])


def printable(text: str) -> str:
    """The text, with line ends and terminal control characters escaped."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
