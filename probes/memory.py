"""Memory that processes can share."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def memory_file(name: str) -> int | None:
    """The descriptor of a file with no disk behind it, if the system has such files."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    # Conda builds Python against an old C library, so it lacks os.memfd_create even where the system has the call.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor: int = create(name.encode(), _CLOSE_ON_EXEC) if create else -1
    return descriptor if descriptor >= 0 else None
