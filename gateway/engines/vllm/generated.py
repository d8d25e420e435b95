"""What vLLM has sampled so far for one choice, gathered from its events."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.engines.json_search import payloads
from gateway.engines.protocol import ImagePlan, Json, PartialTurn, Rejected
from gateway.http.pool import UpstreamError

_NULL = msgspec.Raw(b"null")


class _Logprobs(msgspec.Struct, gc=False):
    content: list[msgspec.Raw] | None = None


class _Part(msgspec.Struct, gc=False):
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
class Generated:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[msgspec.Raw] = field(default_factory=list)  # each token's entry, as the engine wrote it
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[Json] | None = None
    routed_experts: str | None = None  # all rows come at once, with the last token
    sampling_mask: list[list[int]] = field(default_factory=list)
    usage: Json | None = None
    echoed_prompt: msgspec.Raw | None = None  # older releases echo none
    _unread: list[bytes] = field(default_factory=list)

    def feed(self, chunk: bytes) -> None:
        self._unread.append(chunk)
        if b"\n" in chunk:
            lines, _, rest = b"".join(self._unread).rpartition(b"\n")
            self._unread = [rest]
            for payload in payloads(lines + b"\n"):
                self._take(payload)

    def as_begun(self, prompt: bytes, images: ImagePlan | None = None) -> PartialTurn | None:
        """None unless every token has its logprob, and the model has not ended the turn."""
        count = len(self.token_ids)
        is_whole = len(self.logprobs) == count and len(self.sampling_mask) in (0, count)
        if not (prompt and self.token_ids and is_whole) or self.finish_reason not in (None, "abort"):
            return None
        return PartialTurn(
            prompt, self.token_ids, [entry.copy() for entry in self.logprobs], self.sampling_mask, images
        )

    def put_before(self, begun: PartialTurn) -> None:
        """Makes this the whole turn, as if the earlier tokens had never been part of its prompt."""
        count = len(begun.token_ids)
        self.token_ids, self.logprobs = begun.token_ids + self.token_ids, begun.logprobs + self.logprobs
        self.sampling_mask, self.echoed_prompt = begun.sampling_mask + self.sampling_mask, None
        if usage := self.usage:
            usage["prompt_tokens"] = prompt_tokens = usage.get("prompt_tokens", 0) - count
            usage["completion_tokens"] = (usage.get("completion_tokens") or 0) + count
            if details := usage.get("prompt_tokens_details"):
                details["cached_tokens"] = min(details.get("cached_tokens") or 0, prompt_tokens)

    def end_at(self, end: int, cut: int) -> None:
        """Ends the turn after `end` tokens, at a stop string that the engine missed.

        The engine sampled only the tokens after `cut`, so its version spans count from there.
        """
        if self.usage:
            self.usage["completion_tokens"] -= len(self.token_ids) - end
        del self.token_ids[end:], self.logprobs[end:], self.sampling_mask[end:]
        spans = [span for span in self.weight_versions or () if span["start"] < end - cut]
        self.weight_versions = [span | {"end": min(span["end"], end - cut)} for span in spans]
        self.finish_reason, self.stop_reason = "stop", None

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
            self.token_ids += part.token_ids or ()
            self.logprobs += (part.logprobs and part.logprobs.content) or ()
            self.weight_versions = part.weight_versions or self.weight_versions
            self.routed_experts = part.routed_experts or self.routed_experts
            self.sampling_mask += part.sampling_mask or ()
            if part.finish_reason:
                self.finish_reason, self.stop_reason = part.finish_reason, part.stop_reason
