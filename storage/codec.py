"""Turns to blobs and back.

A turn's token blob is, before compression: three counts (new prompt ids, completion ids, logprobs), then all
the ids, then the logprobs. Its signals blob is MessagePack: each array's name, with its type, shape and bytes.
"""

import math
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from gateway.columns import COLUMNS
from storage.rows import Signals, Text, Tokens, Turn

_COUNTS = struct.Struct("<III")
_ID = np.dtype(COLUMNS["token_ids"].dtype).newbyteorder("<")
_LOGPROB = np.dtype(COLUMNS["logprobs"].dtype).newbyteorder("<")
_turn_decoder = msgspec.json.Decoder(Turn)
_text_decoder = msgspec.json.Decoder(Text)


class _Zstd(threading.local):
    """A zstd context is costly to make and unsafe to share."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstd()


class EncodedTurn(NamedTuple):
    turn: Turn
    continuation: int | None
    facts: str
    tokens: bytes
    text: bytes
    signals: bytes | None = None

    @property
    def size_bytes(self) -> int:
        return len(self.facts) + len(self.tokens) + len(self.text) + len(self.signals or b"")


class NewTokens(NamedTuple):
    """The fields of `Tokens` before they are stored: plain sequences, with None for a missing logprob."""

    new_prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    logprobs: Sequence[float | None]


def encode_turn(turn: Turn, tokens: NewTokens, text: Text, continuation: int | None) -> EncodedTurn:
    ids = [*tokens.new_prompt_ids, *tokens.completion_ids]
    logprobs = [math.nan if logprob is None else logprob for logprob in tokens.logprobs]
    numbers = _COUNTS.pack(*map(len, tokens)) + _to_planes(ids, _ID) + _to_planes(logprobs, _LOGPROB)
    return EncodedTurn(
        turn, continuation, to_json(turn), _zstd.compress(numbers), _zstd.compress(msgspec.json.encode(text))
    )


def encode_signals(signals: Signals) -> bytes:
    arrays = {name: array for name, array in msgspec.structs.asdict(signals).items() if array is not None}
    described = {name: (array.dtype.str, array.shape, array.tobytes()) for name, array in arrays.items()}
    return _zstd.compress(msgspec.msgpack.encode(described))


def decode_signals(blob: bytes) -> Signals:
    described = msgspec.msgpack.decode(_decompress(blob), type=dict[str, tuple[str, list[int], memoryview]])
    return Signals(
        **{name: np.frombuffer(data, kind).reshape(shape) for name, (kind, shape, data) in described.items()}
    )


def decode_facts(facts: str) -> Turn:
    return _turn_decoder.decode(facts)


def decode_tokens(blob: bytes) -> Tokens:
    numbers = np.frombuffer(_decompress(blob), np.uint8)
    new, sampled, _ = _COUNTS.unpack_from(numbers.data)
    ids_end = _COUNTS.size + _ID.itemsize * (new + sampled)
    ids = _from_planes(numbers[_COUNTS.size : ids_end], _ID)
    return Tokens(ids[:new], ids[new:], _from_planes(numbers[ids_end:], _LOGPROB))


def decode_text(blob: bytes) -> Text:
    return _text_decoder.decode(_decompress(blob))


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _decompress(blob: bytes) -> bytes:
    """The checksum does not cover a blob's header, so damage to that is caught here."""
    if not zstandard.get_frame_parameters(blob).has_checksum:
        raise zstandard.ZstdError("the blob has lost its checksum")
    try:
        data = _zstd.decompress(blob)
    except (MemoryError, OverflowError) as error:
        raise zstandard.ZstdError("the blob states a size that does not fit in memory") from error
    if not data:
        raise zstandard.ZstdError("the blob states a size of zero")
    return data


def _to_planes(values: Sequence[float], dtype: np.dtype[Any]) -> bytes:
    """All first bytes, then all second bytes, and so on: the high bytes are alike and compress away."""
    packed, width = struct.pack(f"<{len(values)}{dtype.char}", *values), dtype.itemsize
    return b"".join([packed[byte::width] for byte in range(width)])


def _from_planes(planes: NDArray[np.uint8], dtype: np.dtype[Any]) -> NDArray[Any]:
    interleaved = np.empty(len(planes), np.uint8)
    values = interleaved.view(dtype)
    width, count = values.itemsize, len(values)
    for byte in range(width):  # faster than np.stack, which counts when a batch has thousands of turns
        interleaved[byte::width] = planes[byte * count : (byte + 1) * count]
    return values
