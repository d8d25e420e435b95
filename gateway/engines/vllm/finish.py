"""How a turn ended, by vLLM's finish reason. The record and every dialect go by this."""

import json

from gateway.engines.reply import Ending

ENDINGS: dict[str, Ending] = {
    "stop": "complete",
    "tool_calls": "complete",
    "length": "truncated",
    "repetition": "truncated",
    "abort": "failed",
    "error": "failed",
}


def ending_of(
    finish_reason: str | None, stop_reason: object, *, at_limit: bool, last_arguments: str | None = None
) -> Ending:
    """`last_arguments` are the arguments of the last tool call.

    Only the recorder passes them. A harness sees for itself that they are malformed.
    """
    if finish_reason is None:
        return "failed"
    # vLLM says "tool_calls" whenever it parsed a call, even if the turn was cut off.
    if finish_reason == "tool_calls" and (
        stop_reason == "repetition_detected"
        or (stop_reason is None and (at_limit or _is_cut(last_arguments)))
    ):
        return "truncated"
    return ENDINGS.get(finish_reason, "truncated")  # nothing says that the model ended such a turn itself


def _is_cut(arguments: str | None) -> bool:
    """Broken JSON is the only sign of two kinds of cut: by a limit that Pane does not know, such as the
    server's own, and (up to vLLM 0.30) by an abort that shared its event with a token.
    """
    try:
        json.loads(arguments or "{}")
    except (ValueError, TypeError, RecursionError):
        return True
    return False
