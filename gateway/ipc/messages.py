"""How a call and its answer are declared, and how they are put into frames.

    class FindSession(Call[SessionFacts | None]):   # the type of the answer
        session_id: str

An unanswered call is sent again after its answerer restarts, so each must be safe to repeat.
"""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, get_args

import msgspec

Answer = TypeVar("Answer")


class Message(msgspec.Struct, omit_defaults=True, kw_only=True):
    # Up to two fields of raw bytes. They travel beside the JSON, since they may be megabytes long.
    blobs: ClassVar[tuple[str, ...]] = ()


class Handler(NamedTuple):
    kind: "type[Call[Any]]"
    answer: Callable[[Any], Any]


class Call(Message, Generic[Answer], tag=True):
    may_take_long: ClassVar[bool] = False  # if so, its age does not show that the answerer is behind
    has_deadline: ClassVar[bool] = True
    follows_others: ClassVar[bool] = True  # if not, it may overtake any earlier call

    @classmethod
    def answered_by(cls, answer: Callable[[Self], Answer | Awaitable[Answer]]) -> Handler:
        return Handler(cls, answer)


@functools.cache
def answer_reader(kind: "type[Call[Any]]") -> Callable[[bytes], Any]:
    [answer_type] = get_args(kind.__orig_bases__[0])  # type: ignore[attr-defined]
    return msgspec.json.Decoder(answer_type).decode


def pack(value: Any) -> list[bytes]:
    """Its JSON, and then its blobs."""
    if not (isinstance(value, Message) and value.blobs):
        return [msgspec.json.encode(value)]
    bare = msgspec.structs.replace(value, **dict.fromkeys(value.blobs, b""))
    return [msgspec.json.encode(bare), *(getattr(value, name) for name in value.blobs)]


def with_blobs(value: Answer, *blobs: bytes) -> Answer:
    if isinstance(value, Message):
        for name, blob in zip(value.blobs, blobs, strict=False):
            setattr(value, name, blob)
    return value


REFUSED = b"!"  # opens an answer that is a refusal, which no JSON does
