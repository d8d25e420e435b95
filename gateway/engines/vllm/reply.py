"""Reading a worker's raw reply, streamed or not, into one result per choice."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.engines.prompt_ids import PromptIds, arrays_in

MISSING_LOGPROB = -9999.0  # what vLLM writes for a logprob that is absent or floored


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


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct, gc=False):
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    prompt_token_ids: int | None = None
    error: Any = None


_read_event = msgspec.json.Decoder(_Event).decode
_NO_IDS = PromptIds()


@dataclass(slots=True)
class Choice:
    prompt_ids: PromptIds = _NO_IDS
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    message: dict[str, Any] = field(default_factory=dict)
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[dict[str, Any]] | None = None
    misaligned: bool = False  # some event carried unequal numbers of ids and logprobs
    deltas: list[dict[str, Any]] = field(default_factory=list)


@dataclass(slots=True)
class Reply:
    model: str | None = None
    choices: dict[int, Choice] = field(default_factory=dict)
    usage: Usage | None = None
    error: str | None = None


def read_reply(raw: bytes, *, streamed: bool, echo: bool = False) -> Reply:
    """Raises msgspec.DecodeError if the bytes are not a reply. A stream may stop anywhere."""
    rest, prompts = _lift_prompt_ids(raw)
    reply = Reply()
    for payload in _payloads(rest) if streamed else [rest]:
        event = _read_event(payload)
        reply.model = event.model or reply.model
        reply.usage = event.usage or reply.usage
        if event.error is not None:
            reply.error = _message_of(event.error)
        for part in event.choices or ():
            choice = reply.choices.get(part.index) or reply.choices.setdefault(part.index, Choice())
            prompt = event.prompt_token_ids if part.prompt_token_ids is None else part.prompt_token_ids
            if prompt is not None and not choice.prompt_ids:
                choice.prompt_ids = prompts[prompt]
            _absorb(choice, part, echo)
    for choice in reply.choices.values():
        if choice.deltas:
            choice.message = merge_deltas(choice.deltas)
    return reply


def error_message(raw: bytes) -> str:
    """The words of an error reply, whatever its form."""
    try:
        document = msgspec.json.decode(raw)
    except ValueError:
        return raw[:500].decode(errors="replace")
    return _message_of(document.get("error", document) if isinstance(document, dict) else document)


def _message_of(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)[:500]


def _lift_prompt_ids(raw: bytes) -> tuple[bytes, list[PromptIds]]:
    rest: list[bytes] = []
    prompts: list[PromptIds] = []
    position = 0
    for start, end in arrays_in(raw):
        rest += (raw[position:start], b"%d" % len(prompts))
        prompts.append(PromptIds(raw, start + 1, end - 1))
        position = end
    return b"".join([*rest, raw[position:]]), prompts


def _payloads(stream: bytes) -> list[bytes]:
    lines = stream.split(b"\n")[:-1]  # what follows the last line end was cut short
    return [line[5:] for line in lines if line.startswith(b"data:") and line[5:13].strip() != b"[DONE]"]


def _absorb(choice: Choice, part: _Choice, echo: bool) -> None:
    ids = part.token_ids or []
    logprobs: list[float | None] = []
    if part.logprobs is not None:
        entries = part.logprobs.content
        logprobs = [entry.logprob for entry in entries] if entries else part.logprobs.token_logprobs or []
    if echo and not choice.deltas and choice.prompt_ids:  # the prompt's own logprobs come first
        echoed = choice.prompt_ids.count()
        logprobs = logprobs[echoed:] if len(logprobs) == echoed + len(ids) else logprobs
    choice.token_ids += ids
    choice.logprobs += logprobs
    choice.misaligned |= len(ids) != len(logprobs)
    if part.message is not None:
        choice.message = {key: value for key, value in part.message.items() if value or key == "content"}
    elif part.delta:
        choice.deltas.append(part.delta)
    elif part.text is not None:
        choice.deltas.append({"content": part.text})
    if part.finish_reason is not None:
        choice.finish_reason, choice.stop_reason = part.finish_reason, part.stop_reason
    if part.weight_versions:
        choice.weight_versions = part.weight_versions


def merge_deltas(deltas: list[dict[str, Any]]) -> dict[str, Any]:
    """The message that an unstreamed call would have returned."""
    texts: dict[str, list[str]] = {}
    calls: dict[int, dict[str, Any]] = {}
    for delta in deltas:
        for key, value in delta.items():
            if key == "tool_calls":
                for piece in value or ():
                    _merge_call(calls, piece)
            elif value and key != "role" and isinstance(value, str):
                texts.setdefault(key, []).append(value)
    message: dict[str, Any] = {"role": "assistant", "content": None}
    message.update((key, "".join(pieces)) for key, pieces in texts.items())
    if calls:
        message["tool_calls"] = [calls[index] for index in sorted(calls)]
    return message


def _merge_call(calls: dict[int, dict[str, Any]], piece: dict[str, Any]) -> None:
    blank = {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
    call = calls.setdefault(piece.get("index") or 0, blank)
    call["id"] = call["id"] or piece.get("id")
    function = piece.get("function") or {}
    if (name := function.get("name")) and name != call["function"]["name"]:  # some parsers repeat it
        call["function"]["name"] += name
    call["function"]["arguments"] += function.get("arguments") or ""
