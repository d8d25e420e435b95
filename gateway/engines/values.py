"""Scalars as pydantic reads them, and so as the engines do: "false" is false, and "5" is 5."""

from typing import Any

_TRUTH = {
    **dict.fromkeys(("1", "on", "t", "true", "y", "yes"), True),
    **dict.fromkeys(("0", "off", "f", "false", "n", "no"), False),
}


def as_bool(value: Any) -> bool | None:
    """None for a value that is no boolean; likewise below."""
    if isinstance(value, str):
        return _TRUTH.get(value.lower())
    return bool(value) if value in (0, 1) else None


def as_int(value: Any) -> int | None:
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    if isinstance(value, str):
        whole, _, fraction = value.strip().partition(".")
        value = None if fraction.strip("0") else whole
    try:
        return int(value)
    except (TypeError, ValueError):
        return None


def as_float(value: Any) -> float | None:
    if type(value) is int:
        return value  # stays as it was written, in the record too
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
