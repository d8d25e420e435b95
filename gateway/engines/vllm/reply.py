"""Reading vLLM's raw reply, streamed or not, into one result per choice."""

from collections import defaultdict
from typing import Any

import msgspec

from gateway.dialects.chat import merge_deltas, words_of
from gateway.engines.json_search import lift_prompt_ids, payloads
from gateway.engines.reply import Choice, LabelSpan, Reply, TokenLimits, Usage
from gateway.engines.vllm.finish import ending_of

MISSING_LOGPROB = -9999.0  # what vLLM writes for a logprob that is absent or floored

PROMPT_KEY = b'"prompt_token_ids"'


class _Entry(msgspec.Struct, gc=False):
    logprob: float | None = None


class _Logprobs(msgspec.Struct, gc=False):
    content: list[_Entry] | None = None
    token_logprobs: list[float | None] | None = None


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    message: dict[str, Any] | None = None
    delta: dict[str, Any] | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: int | None = None  # an index into the arrays that were lifted out
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[dict[str, Any]] | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct, gc=False):
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    prompt_token_ids: int | None = None
    error: Any = None
    image_ranges: list[tuple[int, int]] | None = None  # in a token turn's record


# Few turns need their tokens' spellings, so those are read apart.
class _SpelledEntry(msgspec.Struct, gc=False):
    token: str | None = None


class _SpelledLogprobs(msgspec.Struct, gc=False):
    content: list[_SpelledEntry] | None = None
    tokens: list[str] | None = None


class _SpelledChoice(msgspec.Struct, gc=False):
    index: int = 0
    logprobs: _SpelledLogprobs | None = None


class _SpelledEvent(msgspec.Struct, gc=False):
    choices: list[_SpelledChoice] | None = None


_read_event = msgspec.json.Decoder(_Event).decode
_read_spelled_event = msgspec.json.Decoder(_SpelledEvent).decode


def read_reply(raw: bytes, limits: TokenLimits, *, streamed: bool, echo: bool = False) -> Reply:
    rest, prompts = lift_prompt_ids(raw, PROMPT_KEY)
    reply = Reply()
    deltas: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)
    for payload in payloads(rest) if streamed else [rest]:
        event = _read_event(payload)
        reply.model, reply.image_ranges = event.model or reply.model, event.image_ranges
        if usage := event.usage:
            cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
            reply.usage = Usage(usage.prompt_tokens, usage.completion_tokens, cached)
        if event.error is not None:
            reply.error = words_of(event.error)
        for part in event.choices or ():
            if (choice := reply.choices.get(part.index)) is None:
                choice = reply.choices[part.index] = Choice(logprob_floor=MISSING_LOGPROB)
            prompt = event.prompt_token_ids if part.prompt_token_ids is None else part.prompt_token_ids
            if prompt is not None and not choice.prompt_ids:
                if not 0 <= prompt < len(prompts):
                    raise ValueError("prompt_token_ids is a number, not a list")
                choice.prompt_ids = prompts[prompt]
            _absorb(choice, deltas[part.index], part, echo)
    prompt_tokens = (reply.usage and reply.usage.prompt_tokens) or 0
    for index, choice in reply.choices.items():
        if deltas[index]:
            choice.message = merge_deltas(deltas[index])
        choice.ending = ending_of(
            choice.finish_reason,
            choice.stop_reason,
            at_limit=limits.reached(prompt_tokens, len(choice.token_ids)),
            last_arguments=_last_arguments(choice.message),
        )
    return reply


def read_spellings(raw: bytes, *, streamed: bool) -> dict[int, list[str | None]]:
    """Each choice's tokens, as its logprobs name them."""
    spellings: defaultdict[int, list[str | None]] = defaultdict(list)
    for payload in payloads(raw) if streamed else [raw]:
        for part in _read_spelled_event(payload).choices or ():
            if logprobs := part.logprobs:
                spellings[part.index] += logprobs.tokens or [entry.token for entry in logprobs.content or ()]
    return spellings


def _absorb(choice: Choice, deltas: list[dict[str, Any]], part: _Choice, echo: bool) -> None:
    ids = part.token_ids or []
    logprobs: list[float | None] = []
    if part.logprobs is not None:
        entries = part.logprobs.content
        logprobs = [entry.logprob for entry in entries] if entries else part.logprobs.token_logprobs or []
    if echo and not deltas and choice.prompt_ids:  # the prompt's own logprobs come first
        echoed = choice.prompt_ids.count()
        logprobs = logprobs[echoed:] if len(logprobs) == echoed + len(ids) else logprobs
    choice.token_ids += ids
    choice.logprobs += logprobs
    choice.misaligned |= len(ids) != len(logprobs)
    if part.message is not None:
        choice.message = {key: value for key, value in part.message.items() if value or key == "content"}
    elif part.delta:
        deltas.append(part.delta)
    elif part.text is not None:
        deltas.append({"content": part.text})
    if part.finish_reason is not None:
        choice.finish_reason, choice.stop_reason = part.finish_reason, part.stop_reason
    if part.weight_versions:
        choice.label_spans = list(map(LabelSpan.of, part.weight_versions))


def _last_arguments(message: dict[str, Any]) -> Any:
    try:
        return message["tool_calls"][-1]["function"]["arguments"]
    except (LookupError, TypeError):
        return None
