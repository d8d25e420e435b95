"""What is recorded of a turn's sampling beyond ids and logprobs, as `--record` names it."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from gateway.engines.values import as_float, as_int
from storage.vocabulary import Signal

MAX_COUNT = 1024
_FORMS = "routed_experts, sampling_mask or top_logprobs=K"


class Recording(msgspec.Struct, frozen=True, omit_defaults=True):
    routed_experts: bool = False
    experts_per_token: int | None = None  # for an engine that does not say
    sampling_mask: bool = False
    top_logprobs: int = 0

    def __bool__(self) -> bool:
        return self.routed_experts or self.sampling_mask or self.top_logprobs > 0

    @property
    def signals(self) -> list[Signal]:
        names: list[Signal] = ["routed_experts", "sampling_mask", "top_logprobs"]
        return [name for name in names if getattr(self, name)]


NOTHING = Recording()


def recording_of(entries: Iterable[str]) -> Recording:
    """Raises ValueError, naming the entry at fault."""
    fields: dict[str, Any] = {}
    for entry in entries:
        name, has_count, text = (part.strip() for part in entry.partition("="))
        count = as_int(text) or 0
        if name in ("routed_experts", "sampling_mask") and not has_count:
            fields[name] = True
        elif name not in ("routed_experts", "top_logprobs") or not has_count:
            raise ValueError(f"{entry[:100]!r} is not {_FORMS}")
        elif not 0 < count <= MAX_COUNT:
            raise ValueError(f"the number in {entry[:100]!r} must be from 1 to {MAX_COUNT}")
        elif name == "top_logprobs":
            fields[name] = count
        else:
            fields |= {name: True, "experts_per_token": count}
    return Recording(**fields)


def why_no_mask(keys: Mapping[str, Any]) -> str | None:
    """Why these sampling parameters leave no bounded set of tokens to record."""
    if (as_int(keys.get("top_k")) or 0) < 1:
        return "sampling_mask needs a positive top_k, in the request or among the session's sampling_params"
    return "sampling_mask needs a temperature above 0" if as_float(keys.get("temperature")) == 0 else None
