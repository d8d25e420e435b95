"""The keys that commands take from the environment."""

import os

from gateway.runtime.errors import UsageError


def key_from(variable: str) -> str:
    """Empty if there is none."""
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"bad value for {variable}: it must be printable ASCII")
    return key
