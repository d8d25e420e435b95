"""What vLLM's token route has sampled so far, gathered from its events."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.engines.json_search import payloads
from gateway.engines.protocol import Json, Rejected
from gateway.http.pool import UpstreamError

_NULL = msgspec.Raw(b"null")


class _Logprobs(msgspec.Struct, gc=False):
    content: list[msgspec.Raw] | None = None


class _Part(msgspec.Struct, gc=False):
    index: int = 0
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[Json] | None = None
    routed_experts: str | None = None
    sampling_mask: list[list[int]] | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Part] = []
    usage: Json | None = None
    prompt_token_ids: msgspec.Raw = _NULL
    error: Any = None


_read_event = msgspec.json.Decoder(_Event).decode


@dataclass(slots=True)
class Sampled:
    """One choice."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[msgspec.Raw] = field(default_factory=list)  # each token's entry, as the engine wrote it
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[Json] | None = None
    routed_experts: str | None = None  # these come whole, with the last token
    sampling_mask: list[list[int]] = field(default_factory=list)


class Generated:
    def __init__(self) -> None:
        self.choices: dict[int, Sampled] = {}
        self.usage: Json | None = None
        self.echoed_prompt: msgspec.Raw | None = None  # older releases echo none
        self._unread: list[bytes] = []

    def feed(self, chunk: bytes) -> None:
        self._unread.append(chunk)
        if b"\n" in chunk:
            lines, _, rest = b"".join(self._unread).rpartition(b"\n")
            self._unread = [rest]
            for payload in payloads(lines + b"\n"):
                self._take(payload)

    def _take(self, payload: bytes) -> None:
        try:
            event = _read_event(payload)
        except ValueError as error:
            raise UpstreamError(f"an event cannot be read: {error}") from error
        if event.error is not None:
            code = event.error.get("code") if isinstance(event.error, dict) else None
            raise Rejected(code if isinstance(code, int) and code >= 400 else 500, payload.strip())
        self.usage = event.usage or self.usage
        if event.prompt_token_ids != _NULL:
            self.echoed_prompt = event.prompt_token_ids
        for part in event.choices:
            choice = self.choices.get(part.index) or self.choices.setdefault(part.index, Sampled())
            choice.token_ids += part.token_ids or ()
            choice.logprobs += (part.logprobs and part.logprobs.content) or ()
            choice.weight_versions = part.weight_versions or choice.weight_versions
            choice.routed_experts = part.routed_experts or choice.routed_experts
            choice.sampling_mask += part.sampling_mask or ()
            if part.finish_reason:
                choice.finish_reason, choice.stop_reason = part.finish_reason, part.stop_reason
