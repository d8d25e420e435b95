"""What makes two conversations the same, as digests that are cheap to compare.

Harnesses reformat what they send back, so messages are compared by meaning:

    {"role": "user", "content": "Hi"}                                raw 1, meaning 7
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]}    raw 2, meaning 7
    {"role": "user", "content": "Hi!"}                               raw 3, meaning 8

Each prefix of a conversation has both digests. Parents are found by meaning, and stored messages are shared by raw
bytes. A cache leads from the raw digest to the meaning, so only new messages are parsed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest as digest_of

from gateway.dialects.inline_images import named_url
from gateway.engines.request import Request
from gateway.http.body import canonical

PIECE_CHARS = 2048  # a text prompt is cut into pieces, so that it is stored as a delta like messages are
MAX_PARSED_ARGUMENT_CHARS = 1 << 20  # longer tool arguments are compared as text
TEXT_PARTS = ("text", "input_text", "output_text")
_CACHE_ENTRIES = 250_000


class Prefix(NamedTuple):
    """The digests of a conversation's first messages."""

    raw: int
    meaning: int
    said: int | None  # `said_by` of the last message, or None if that message is not the assistant's
    media: int  # covers the images and other parts that are not text, or 0 if there are none
    echoes: int  # covers the assistant's reasoning and tool arguments, which `meaning` leaves out
    verbatim: int  # as `echoes`, and also the assistant's text with all its white space
    replies: int  # how many of the messages are the assistant's

    @property
    def has_media(self) -> bool:
        return self.media != 0


EMPTY = Prefix(0, 0, None, 0, 0, 0, 0)


class _Cache(dict[int, Any]):
    """A cache in two generations, which acts much like an LRU cache and is as fast as a dict.

    When it is full, its entries become the older generation. Those that are not read before it fills again are lost.
    """

    def __init__(self) -> None:
        self._older: dict[int, Any] = {}

    def __missing__(self, key: int) -> Any:
        value = self._older.get(key)
        return None if value is None else self.keep(key, value)

    def keep(self, key: int, value: Any) -> Any:
        if len(self) >= _CACHE_ENTRIES:
            self._older = dict(self)
            self.clear()
        self[key] = value
        return value


_prefixes, _tool_digests = _Cache(), _Cache()


@dataclass(slots=True)
class Conversation:
    messages: Sequence[msgspec.Raw]
    prefixes: list[Prefix]  # prefixes[i] covers messages[:i]
    setting: int  # a digest of the model, the tools and the template arguments
    model: str
    max_prompt_tokens: int | None  # the engine cuts the prompt to this; if negative, to what the model holds

    @property
    def whole(self) -> Prefix:
        return self.prefixes[-1]

    def reply_positions(self) -> Iterator[int]:
        """The positions of the assistant's messages, from last to first."""
        return (at - 1 for at in range(len(self.messages), 0, -1) if self.prefixes[at].said is not None)

    def message(self, position: int) -> dict[str, Any]:
        message = msgspec.json.decode(self.messages[position])
        return message if isinstance(message, dict) else {}


def conversation_of(
    request: Request, messages: Sequence[msgspec.Raw], prefixes: list[Prefix] | None = None
) -> Conversation:
    """Pass the messages' `prefixes` if they are known already."""
    setting = setting_of(request.model, request.tools, request.template_arguments)
    try:
        limit = int(request.options["truncate_prompt_tokens"])
    except (KeyError, TypeError, ValueError, OverflowError):
        limit = None
    return Conversation(
        messages, prefixes or extend_prefixes([EMPTY], messages), setting, request.model, limit
    )


def pieces_of(prompt: str) -> list[msgspec.Raw]:
    cuts = range(0, len(prompt), PIECE_CHARS)
    return [msgspec.Raw(msgspec.json.encode(prompt[at : at + PIECE_CHARS])) for at in cuts]


def setting_of(model: str, tools: msgspec.Raw | None, template_arguments: dict[str, Any]) -> int:
    seed = 0
    if tools is not None:
        raw = digest_of(tools)
        seed = _tool_digests[raw]
        if seed is None:
            parsed = msgspec.json.decode(tools)
            seed = _tool_digests.keep(raw, digest_of(canonical(parsed)) if parsed else 0)
    return digest_of(canonical((model, template_arguments)), seed)


def extend_prefixes(prefixes: list[Prefix], messages: Sequence[msgspec.Raw]) -> list[Prefix]:
    last = prefixes[-1]
    for message in messages:
        raw = digest_of(message, last.raw)
        last = _prefixes[raw] or _prefixes.keep(raw, _read_prefix(last, raw, msgspec.json.decode(message)))
        prefixes.append(last)
    return prefixes


def _read_prefix(before: Prefix, raw: int, message: Any) -> Prefix:
    if not isinstance(message, dict):
        meaning = follow(before.meaning, digest_of(canonical(message)))
        return before._replace(raw=raw, meaning=meaning, said=None)
    content = _content(message)
    media = before.media
    if isinstance(content, list):
        media = digest_of(canonical([part for part in content if not isinstance(part, str)]), media)
    if message.get("role") == "assistant":
        said, echo = said_by(message), echo_of(message)
        echoes = digest_of(canonical((before.replies, echo)), before.echoes) if any(echo) else before.echoes
        verbatim = follow(before.verbatim, verbatim_of(message, echo))
        return Prefix(raw, follow(before.meaning, said), said, media, echoes, verbatim, before.replies + 1)
    ignored = ("cache_control", "name") if message.get("role") == "tool" else ("cache_control",)
    kept = {key: value for key, value in message.items() if value is not None and key not in ignored}
    meaning = digest_of(canonical(kept | {"content": content}))
    return before._replace(raw=raw, meaning=follow(before.meaning, meaning), said=None, media=media)


def follow(context: int, message: int) -> int:
    """The digest of a conversation with one more message."""
    return digest_of(message.to_bytes(8), context)


def said_by(message: dict[str, Any], *, with_text: bool = True) -> int:
    """A digest of an assistant message's call ids and text.

    It leaves out tool arguments and reasoning, because harnesses often rewrite or drop them.
    """
    calls = [call.id or call.name for call in calls_of(message)]
    return digest_of(canonical((calls, text_of(message) if with_text or not calls else "")))


def continuation_key(setting: int, context: int, reply: dict[str, Any]) -> int:
    """The key by which the store finds a turn when its session is unknown. It fits SQLite's signed integers."""
    return (setting ^ follow(context, said_by(reply, with_text=False))) - (1 << 63)


class EchoedCall(NamedTuple):
    id: str
    name: str
    arguments: Any


def calls_of(message: dict[str, Any]) -> list[EchoedCall]:
    listed = message.get("tool_calls")
    calls = []
    for call in listed if isinstance(listed, list) else ():
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict):
            calls.append(
                EchoedCall(str(call.get("id") or ""), str(function.get("name")), function.get("arguments"))
            )
    return calls


def text_of(message: dict[str, Any]) -> str:
    """The message's text, without any reasoning that is written inline."""
    return str(_content(message)).split("</think>", 1)[-1].strip()


class Echo(NamedTuple):
    """Digests of a reply's reasoning and tool arguments, or 0 if it has none. They tell like replies apart."""

    reasoning: int
    arguments: int


def echo_of(message: dict[str, Any]) -> Echo:
    inline, closed, _ = str(_content(message)).partition("</think>")
    reasoning = message.get("reasoning") or message.get("reasoning_content") or (inline if closed else "")
    reasoning = str(reasoning).strip().removeprefix("<think>").strip()
    arguments = [(call.name, _parsed(call.arguments)) for call in calls_of(message)]
    return Echo(
        digest_of(reasoning.encode()) if reasoning else 0,
        digest_of(canonical(arguments)) if arguments else 0,
    )


def verbatim_of(message: dict[str, Any], echo: Echo) -> int:
    """A digest of an assistant message that changes with any edit, even of white space. `echo` is the message's."""
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    return digest_of(canonical((_content(message), reasoning, echo.arguments)))


def _parsed(arguments: Any) -> Any:
    if not isinstance(arguments, str) or len(arguments) > MAX_PARSED_ARGUMENT_CHARS:
        return arguments
    try:
        return _parse_numbers_alike(arguments)
    except (ValueError, RecursionError):
        return arguments


def _whole_as_int(text: str) -> float | int:
    number = float(text)
    return int(number) if number.is_integer() else number


_parse_numbers_alike = msgspec.json.Decoder(float_hook=_whole_as_int).decode


def _content(message: dict[str, Any]) -> Any:
    """Text, joined as vLLM joins it, or the list of parts if one of them is not text."""
    content = message.get("content") or ""
    if not isinstance(content, list):
        return content
    parts = [
        _part(part) for part in content if not (isinstance(part, dict) and part.get("type") == "thinking")
    ]
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts


def _part(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    if part.get("type") in TEXT_PARTS:
        return part.get("text")
    # An image means the same whether it was lifted or not. Schema version 1 stored every image inline.
    if isinstance(image := part.get("image_url"), dict) and isinstance(url := image.get("url"), str):
        part = part | {"image_url": image | {"url": named_url(url)}}
    return {key: value for key, value in part.items() if key != "cache_control"}
