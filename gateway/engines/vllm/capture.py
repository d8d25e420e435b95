"""The keys that make vLLM give ids, logprobs and usage, and which of those the harness asked for itself."""

from dataclasses import dataclass
from typing import Any

from gateway.engines.request import RequestHead, is_true
from gateway.engines.vllm.keys import has_grammar


@dataclass(slots=True)
class Asked:
    """What the harness wants to see in the reply."""

    ids: bool = False
    logprobs: bool = False
    usage: bool = False
    versions: bool = False
    hides_reasoning: bool = False


def capture_keys(head: RequestHead) -> tuple[dict[str, Any], Asked]:
    own = head.keys
    asked = Asked(
        ids=is_true(own.get("return_token_ids")), versions=is_true(own.get("return_weight_versions"))
    )
    added: dict[str, Any] = {"return_token_ids": True, "return_weight_versions": True}
    if head.route == "chat":
        added |= _for_chat(own, asked)
    elif is_true(own.get("echo")):
        # Asked for ids, vLLM leaves the echoed text out, and asked for logprobs it scores the whole prompt.
        # So the reply stays as the harness wanted it, and is trainable only if the harness asked for both.
        added, asked.ids, asked.logprobs = {"echo": True}, True, True
    else:
        asked.logprobs = own.get("logprobs") is not None
        added |= {} if asked.logprobs else {"logprobs": 0}
    options = own.get("stream_options") or {}
    if head.stream and isinstance(options, dict):
        asked.usage = is_true(options.get("include_usage"))
        if not asked.usage:
            added["stream_options"] = options | {"include_usage": True, "continuous_usage_stats": False}
    return added, asked


def _for_chat(own: dict[str, Any], asked: Asked) -> dict[str, Any]:
    added: dict[str, Any] = {"logprobs": True}
    # A null top_logprobs switches logprobs off, even beside "logprobs": true.
    if own.get("top_logprobs", 0) is None:
        added["top_logprobs"] = 0
    else:
        asked.logprobs = is_true(own.get("logprobs"))
    # Turning include_reasoning off also strips ids and logprobs, so Pane turns it on and hides the reasoning itself.
    # Under a grammar the key moves where the grammar starts, so there it must stand, and the turn is untrainable.
    shown = own.get("include_reasoning")
    if shown is not None and not is_true(shown) and not has_grammar(own):
        asked.hides_reasoning = added["include_reasoning"] = True
    return added
