"""Seeded bytes, in any pieces, for the parsers that Pane wrote."""

import random

import pytest
import zstandard

from gateway.engines.reply import TokenLimits
from gateway.engines.vllm.reply import read_reply
from storage.codec import decode_text, decode_tokens
from tests.fuzz.inputs import Inputs
from tests.fuzz.properties import PROPERTIES


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 10_000), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("name", PROPERTIES)
def test_the_property_holds(name, seeds):
    for seed in seeds:
        try:
            PROPERTIES[name](Inputs(random.Random(seed).randbytes(1024)))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.parametrize("number", [0, -1, 7])
def test_a_number_in_place_of_prompt_ids_is_named(number):
    raw = b'{"choices":[{"index":0,"prompt_token_ids":%d}]}' % number
    with pytest.raises(ValueError, match="prompt_token_ids"):
        read_reply(raw, TokenLimits(), streamed=False)


@pytest.mark.parametrize("decode", [decode_tokens, decode_text])
@pytest.mark.parametrize("size", [0, 1 << 60, (1 << 63) - 1])
def test_a_blob_that_states_an_impossible_size_is_reported_as_damaged(decode, size):
    header = zstandard.FRAME_HEADER + b"\xe4"  # says that there is a checksum, and eight bytes of size
    with pytest.raises(zstandard.ZstdError):
        decode(header + size.to_bytes(8, "little") + b"\x01\x00\x00")


def test_a_blob_without_its_checksum_is_reported_as_damaged():
    with pytest.raises(zstandard.ZstdError, match="checksum"):
        decode_tokens(zstandard.ZstdCompressor(write_checksum=False).compress(bytes(12)))
