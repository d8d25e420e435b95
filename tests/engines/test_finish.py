"""How a turn ended, by what vLLM says of it."""

import pytest

from gateway.engines.reply import TokenLimits
from gateway.engines.vllm.finish import ending_of


@pytest.mark.parametrize(
    ("finish_reason", "stop_reason", "at_limit", "arguments", "ending"),
    [
        ("stop", None, False, None, "complete"),
        ("stop", None, True, None, "complete"),
        ("length", None, True, None, "truncated"),
        ("tool_calls", None, False, '{"a": 1}', "complete"),
        ("tool_calls", None, True, '{"a": 1}', "truncated"),
        ("tool_calls", None, False, '{"a": ', "truncated"),
        ("tool_calls", "</call>", True, '{"a": ', "complete"),
        ("repetition", "repetition_detected", False, None, "truncated"),
        ("tool_calls", "repetition_detected", False, "{}", "truncated"),
        ("stop", "repetition_detected", False, None, "complete"),
        ("unheard_of", None, False, None, "truncated"),
        ("abort", None, False, None, "failed"),
        ("error", None, False, None, "failed"),
        (None, None, False, None, "failed"),
    ],
)
def test_endings(finish_reason, stop_reason, at_limit, arguments, ending):
    assert ending_of(finish_reason, stop_reason, at_limit=at_limit, last_arguments=arguments) == ending


@pytest.mark.parametrize(
    ("limits", "reached"),
    [
        (TokenLimits(), False),
        (TokenLimits(10), True),
        (TokenLimits(11, 101), False),
        (TokenLimits(11, 100), True),
    ],
)
def test_either_limit_cuts_a_turn(limits, reached):
    assert limits.reached(prompt_tokens=90, completion_tokens=10) is reached
