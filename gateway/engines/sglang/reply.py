"""Reading SGLang's raw reply, streamed or not, into one result per choice.

A chat reply has its ids in `sglext`, which a stream sends once, after its last finish reason. So a stream that breaks
off has no ids at all. A completions reply has them in each choice.
"""

from collections import defaultdict
from typing import Any

import msgspec

from gateway.dialects.chat import merge_deltas, words_of
from gateway.engines.json_search import lift_prompt_ids, payloads
from gateway.engines.prompt_ids import PromptIds
from gateway.engines.reply import Choice, Ending, LabelSpan, Reply, Usage

ENDINGS: dict[str, Ending] = {
    "stop": "complete",
    "tool_calls": "complete",  # only ever in place of "stop"
    "function_call": "complete",
    "length": "truncated",
    "content_filter": "truncated",
    "abort": "failed",
}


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
    prompt_token_ids: Any = None  # in a completions reply, an index into the arrays that were lifted out
    finish_reason: str | None = None
    matched_stop: Any = None


class _Extension(msgspec.Struct):
    input_ids: int | None = None  # such an index too
    output_ids: list[list[int]] | None = None


class _Metadata(msgspec.Struct):
    weight_versions: list[dict[str, Any]] | None = None  # of the first choice


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: dict[str, Any] | None = None


class _Event(msgspec.Struct, gc=False):
    object: str | None = None
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    sglext: _Extension | None = None
    metadata: _Metadata | None = None
    error: Any = None
    message: Any = None  # of an error that is not nested


_read_event = msgspec.json.Decoder(_Event).decode


def read_reply(raw: bytes, *, is_chat: bool, streamed: bool, echo: bool = False) -> Reply:
    rest, prompts = lift_prompt_ids(raw, b'"input_ids"' if is_chat else b'"prompt_token_ids"')
    reply = Reply()
    deltas: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)
    for payload in payloads(rest) if streamed else [rest]:
        event = _read_event(payload)
        reply.model = event.model or reply.model
        if usage := event.usage:
            cached = (usage.prompt_tokens_details or {}).get("cached_tokens")
            reply.usage = Usage(usage.prompt_tokens, usage.completion_tokens, cached)
        if event.error is not None or event.object == "error":
            reply.error = words_of(event.error or event.message)
        for part in event.choices or ():
            choice = reply.choices.get(part.index) or reply.choices.setdefault(part.index, Choice())
            if not is_chat and part.prompt_token_ids is not None:
                choice.prompt_ids = _prompt_at(part.prompt_token_ids, prompts)
            _absorb(choice, deltas[part.index], part)
        if event.sglext:
            _take_ids(reply, event.sglext, prompts)
        if event.metadata and 0 in reply.choices:
            reply.choices[0].label_spans = list(map(LabelSpan.of, event.metadata.weight_versions or ()))
    for index, choice in reply.choices.items():
        choice.ending = ENDINGS.get(choice.finish_reason, "truncated") if choice.finish_reason else "failed"
        if deltas[index]:
            choice.message = merge_deltas(deltas[index])
        if echo and len(choice.logprobs) == choice.prompt_ids.count() + len(choice.token_ids):
            del choice.logprobs[: choice.prompt_ids.count()]
    return reply


def _absorb(choice: Choice, deltas: list[dict[str, Any]], part: _Choice) -> None:
    choice.token_ids += part.token_ids or ()
    if part.logprobs is not None:
        entries = part.logprobs.content
        choice.logprobs += (
            [entry.logprob for entry in entries] if entries else part.logprobs.token_logprobs or ()
        )
    if part.message is not None:
        choice.message = {key: value for key, value in part.message.items() if value or key == "content"}
    elif part.delta:
        deltas.append(part.delta)
    elif part.text is not None:
        deltas.append({"content": part.text})
    if part.finish_reason is not None:
        choice.finish_reason = part.finish_reason
        choice.stop_reason = part.matched_stop if isinstance(part.matched_stop, int | str) else None


def _take_ids(reply: Reply, extension: _Extension, prompts: list[PromptIds]) -> None:
    output_ids = extension.output_ids or []
    for index, choice in reply.choices.items():
        if extension.input_ids is not None:
            choice.prompt_ids = _prompt_at(extension.input_ids, prompts)
        if 0 <= index < len(output_ids):
            choice.token_ids = output_ids[index]


def _prompt_at(index: object, prompts: list[PromptIds]) -> PromptIds:
    if not (isinstance(index, int) and 0 <= index < len(prompts)):
        raise ValueError("the prompt's ids are not a list")
    return prompts[index]
