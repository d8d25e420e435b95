"""The keys that make vLLM give ids, logprobs and usage, and which of those the harness asked for itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gateway.engines.protocol import Wanted
from gateway.engines.request import RequestHead, is_true
from gateway.engines.splice import NO_STREAM
from gateway.engines.values import as_bool, as_int
from gateway.engines.vllm.keys import has_grammar


@dataclass(slots=True)
class Asked:
    """What the harness wants to see in the reply."""

    ids: bool = False
    logprobs: bool = False
    usage: bool = False
    versions: bool = False
    hides_reasoning: bool = False
    hides_experts: bool = False


def capture_keys(head: RequestHead, *, unstreamed: bool) -> tuple[dict[str, Any], Asked]:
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
    if unstreamed:
        added |= NO_STREAM
    elif head.stream and isinstance(options, dict):
        asked.usage = is_true(options.get("include_usage"))
        if not asked.usage:
            added["stream_options"] = options | {"include_usage": True, "continuous_usage_stats": False}
    for name in _refused_keys(head):
        added.pop(name, None)
    return added, asked


def add_signal_keys(added: dict[str, Any], asked: Asked, head: RequestHead, wanted: Wanted) -> int:
    """Returns the first row of routed experts that the engine will give."""
    if (count := wanted.recording.top_logprobs) and not asked.logprobs:
        added["top_logprobs" if head.route == "chat" else "logprobs"] = candidates_to_ask(count)
        added["return_tokens_as_token_ids"] = True
    if not wanted.recording.routed_experts:
        return 0
    if (own_start := as_int(head.keys.get("routed_experts_prompt_start"))) is not None:
        return own_start
    asked.hides_experts, added["routed_experts_prompt_start"] = True, wanted.experts_from
    return wanted.experts_from


def candidates_to_ask(count: int) -> int:
    """vLLM lists the sampled token first, however unlikely it is, and that takes up one of the places."""
    return count + 1


def _refused_keys(head: RequestHead) -> Iterator[str]:
    """The keys that make vLLM refuse this request. Pane does not override them, so the harness sees its error."""
    own, logprobs = head.keys, head.keys.get("logprobs")
    if _is_no_bool(own.get("return_token_ids")):
        yield "return_token_ids"
    if head.route == "chat":
        # vLLM makes this check before it reads the values, so here "false" counts as true.
        lacks_logprobs = not logprobs and (own.get("top_logprobs") or own.get("logprob_token_ids"))
        if lacks_logprobs or _is_no_bool(logprobs):
            yield "logprobs"
    elif logprobs is None and own.get("logprob_token_ids"):
        yield "logprobs"


def _is_no_bool(value: Any) -> bool:
    return value is not None and as_bool(value) is None


def _for_chat(own: dict[str, Any], asked: Asked) -> dict[str, Any]:
    added: dict[str, Any] = {"logprobs": True}
    asked.logprobs = is_true(own.get("logprobs"))
    # Turning include_reasoning off also strips ids and logprobs, so Pane turns it on and hides the reasoning itself.
    # Under a grammar the key moves where the grammar starts, so there it stays off, and the turn is untrainable.
    if as_bool(own.get("include_reasoning")) is False and not has_grammar(own):
        asked.hides_reasoning = added["include_reasoning"] = True
    return added
