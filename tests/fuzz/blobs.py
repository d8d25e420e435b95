"""The store's codec: a turn comes back bit for bit, and a damaged blob never passes for another turn."""

import math
import struct

import msgspec
import zstandard

from storage.codec import NewTokens, decode_facts, decode_text, decode_tokens, encode_turn
from storage.rows import Text, Turn


def _plain(tokens):
    return list(tokens.new_prompt_ids), list(tokens.completion_ids), [float(x).hex() for x in tokens.logprobs]


def codec(inputs):
    def ids():
        return inputs.some(lambda: inputs.below(1 << 31), 8)

    def logprob():
        return struct.unpack("<d", inputs.take(8).ljust(8))[0] if inputs.flag() else None

    tokens = NewTokens(ids(), ids(), inputs.some(logprob, 8))
    turn = Turn(trace_id=inputs.text(), session_id=inputs.text(), exchange_id=inputs.text())
    messages = inputs.some(lambda: msgspec.Raw(inputs.spelling()(inputs.value())), 3)
    text = Text(messages, {"content": inputs.value()})
    encoded = encode_turn(turn, tokens, text, None)

    expected = _plain(tokens._replace(logprobs=[math.nan if x is None else x for x in tokens.logprobs]))
    assert decode_facts(encoded.facts) == turn
    assert (_plain(decode_tokens(encoded.tokens)), decode_text(encoded.text)) == (expected, text)
    try:
        assert _plain(decode_tokens(inputs.damaged(encoded.tokens))) == expected
    except zstandard.ZstdError:
        return
