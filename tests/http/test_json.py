"""The JSON writer of the trainer's routes."""

import json

import msgspec
import numpy as np
import pytest

from gateway.http.json import encode


class Holder(msgspec.Struct):
    values: object


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (np.array([1, -2], np.int32), b"[1,-2]"),
        (np.array([0, 1], np.uint8), b"[0,1]"),
        (np.array([]), b"[]"),
        (np.array([-0.5, np.nan, -np.inf]), b"[-0.5,null,null]"),
        (np.arange(6)[::2], b"[0,2,4]"),
        (np.arange(4).reshape(2, 2).T, b"[[0,2],[1,3]]"),
        ([np.int64(3), np.float64(0.5), np.bool_(True), np.array(2), float("nan")], b"[3,0.5,true,2,null]"),
        ({7: Holder(np.arange(2))}, b'{"7":{"values":[0,1]}}'),
        ([msgspec.Raw(b'{"a": 1}')], b'[{"a": 1}]'),
        ({"seed": 10**30}, b'{"seed":1000000000000000000000000000000}'),
    ],
)
def test_what_is_written(value, written):
    assert encode(value) == written


def test_a_logprob_of_any_size_is_read_back_exactly():
    random = np.random.default_rng(0)
    logprobs = -random.random(10_000) * 10.0 ** random.integers(-300, 300, 10_000)
    assert json.loads(encode(logprobs)) == logprobs.tolist()
