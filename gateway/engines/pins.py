"""Checking the sampling parameters that a trainer pins on a session."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from gateway.engines.key_table import KeyTable
from gateway.engines.registry import DEFAULT_ENGINE, ENGINES, KNOWN_KEYS
from gateway.http.refusal import Refusal

_LIKENESS = 0.85  # "temprature" and "topp" reach this, and another engine's "top_a" does not
# Comparing names is slow, and this runs on the relay's loop.
_MAX_COMPARED_NAMES = 8
_MAX_NAME_CHARS = 64

# These shape the conversation or the reply's framing, which are the harness's to decide.
_UNPINNABLE = frozenset(
    name for engine in ENGINES.values() for name, key in engine.keys.items() if not key.pinnable
)


def check_pins(sampling_params: Mapping[str, Any], in_use: Collection[str] = ()) -> None:
    """Raises Refusal. A session has no worker yet, so a value passes if any engine that is `in_use` takes it."""
    tables = [ENGINES[name].keys for name in in_use or [DEFAULT_ENGINE]]
    if reserved := sorted(_UNPINNABLE.intersection(sampling_params)):
        raise Refusal(400, "bad_request", f"sampling_params cannot set {', '.join(reserved)}.")
    unknown = []
    for name, value in sampling_params.items():
        faults = [keys[name].fault_in(value) for keys in tables if name in keys]
        faults = faults or ([KNOWN_KEYS[name].fault_in(value)] if name in KNOWN_KEYS else [])
        if not faults:
            unknown.append(name[:_MAX_NAME_CHARS])
        elif all(faults):
            raise Refusal(400, "bad_request", f"sampling_params.{name} has a wrong value: {faults[0]}.")
    for name in unknown[:_MAX_COMPARED_NAMES]:
        if meant := difflib.get_close_matches(name.lower().replace("-", "_"), KNOWN_KEYS, 1, _LIKENESS):
            message = f"sampling_params sets {name!r}, which no engine knows. Did you mean {meant[0]!r}?"
            raise Refusal(400, "bad_request", message)


def check_translatable(keys: KeyTable, pins: Mapping[str, Any], dialect: str) -> None:
    """Raises Refusal if the harness would not see what is recorded. Only a request tells a session's dialect."""
    for name, value in pins.items():
        if (key := keys.get(name)) and not key.translatable and not key.is_neutral(value):
            message = (
                f"This session pins {name} to {value!r}, which a reply in the {dialect} dialect cannot show. "
                "Remove the pin, or call chat completions."
            )
            raise Refusal(400, "bad_request", message)
