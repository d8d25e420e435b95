"""Shared memory for a link's large blobs. Copying a megabyte in and out costs a third of sending it down a socket.

Each end of each connection writes to a buffer of its own, so a restarted process cannot overwrite unread data.
The sender appends, and starts again from the front once the receiver has acknowledged everything. If the buffer is
full, or the system has no shared memory, blobs travel on the socket.
"""

import contextlib
import mmap
import os
import struct
from collections.abc import Sequence

from probes.memory import memory_file

SIZE_BYTES = 32 << 20  # only the pages that get used are resident
_TOKEN_BYTES = 16
# The buffer begins with a random token and this counter. The receiver adds 1 on opening it, and 1 for each frame read.
_TAKEN = struct.Struct("<Q")
_START = _TOKEN_BYTES + _TAKEN.size


class Outgoing:
    def __init__(self) -> None:
        self.invitation = b""  # the token and the path, with which the other end opens the buffer
        self._memory: mmap.mmap | None = None
        self._given = 1  # what the receiver's counter will be once it has read everything
        self._end = _START
        with contextlib.suppress(OSError):
            if (descriptor := memory_file("pane-link")) is None:
                return
            self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
            self._file.truncate(SIZE_BYTES)
            self._memory = mmap.mmap(self._file.fileno(), SIZE_BYTES)
            token = self._memory[:_TOKEN_BYTES] = os.urandom(_TOKEN_BYTES)
            self.invitation = b"%s/proc/%d/fd/%d" % (token, os.getpid(), self._file.fileno())

    def put(self, pieces: Sequence[bytes | memoryview], size: int) -> int:
        """Copies the pieces into the buffer and returns their offset. Returns 0 if they must go by the socket."""
        if self._memory is None or not (taken := _TAKEN.unpack_from(self._memory, _TOKEN_BYTES)[0]):
            return 0
        start = _START if taken == self._given else self._end
        if start + size > SIZE_BYTES:
            return 0
        self._memory.seek(start)
        for piece in pieces:
            self._memory.write(piece)
        self._given += 1
        self._end = start + size
        return start

    def close(self) -> None:
        if self._memory is not None:
            self._memory.close()
            self._file.close()
            self._memory = None


class Incoming:
    def __init__(self, invitation: bytes) -> None:
        self._taken = 0
        with contextlib.suppress(OSError, ValueError), open(invitation[_TOKEN_BYTES:], "r+b") as file:
            self._memory = mmap.mmap(file.fileno(), SIZE_BYTES)
            # If the token differs, the sender has died and the path leads to another process's file.
            if self._memory[:_TOKEN_BYTES] == invitation[:_TOKEN_BYTES]:
                self._acknowledge()

    def take(self, start: int, first: int, second: int) -> tuple[bytes, bytes]:
        middle = start + first
        blobs = self._memory[start:middle], self._memory[middle : middle + second]
        self._acknowledge()
        return blobs

    def _acknowledge(self) -> None:
        self._taken += 1
        _TAKEN.pack_into(self._memory, _TOKEN_BYTES, self._taken)
