"""How a turn ended, and whether it is proved fit to train on."""

import json

from gateway.engines.vllm.reply import Choice, Reply
from gateway.ipc.calls import Record
from storage.rows import VersionSpan
from storage.vocabulary import Problem, Status

_STATUS_BY_ENDING: dict[str, Status] = {
    "client_gone": "client_gone",
    "cut": "aborted",
    "broken": "failed",
    "refused": "failed",
}


def status_of(record: Record, reply: Reply, choice: Choice | None) -> tuple[Status, str | None]:
    """The status, and its cause unless the turn ran to its end."""
    if record.ending != "answered":
        return _STATUS_BY_ENDING[record.ending], record.error
    if record.http_status != 200:
        return "failed", f"the worker answered {record.http_status}: {reply.error}"
    if reply.error is not None:
        return "failed", f"the worker reported an error: {reply.error}"
    if choice is None:
        return "failed", None
    if choice.finish_reason in (None, "error"):
        return "failed", f"the finish reason is {choice.finish_reason or 'missing'}"
    return "truncated" if choice.finish_reason == "length" else "complete", None


def was_cut_short(choice: Choice, max_tokens: object, end_ids: set[int]) -> bool:
    """Unless it streams, vLLM says "tool_calls" whenever it parsed a call, even one that the limit cut."""
    at_limit = isinstance(max_tokens, int) and len(choice.token_ids) >= max_tokens > 0
    stopped = choice.stop_reason is not None or not end_ids.isdisjoint(choice.token_ids[-1:])
    if choice.finish_reason != "tool_calls" or stopped:
        return False
    try:  # the limit may also be the context's, which the reply does not tell
        json.loads(choice.message["tool_calls"][-1]["function"]["arguments"] or "{}")
    except (ValueError, LookupError, TypeError, RecursionError):
        return True
    return at_limit


def usage_problems(reply: Reply, prompt_tokens: int) -> list[str]:
    """Usage is counted for the whole call, so a disagreement taints every choice."""
    usage = reply.usage
    if usage is None:
        return [Problem.USAGE_MISSING.because("nothing confirms the number of tokens")]
    problems = []
    arrived = sum(len(choice.token_ids) for choice in reply.choices.values())
    if arrived != usage.completion_tokens:
        problems.append(
            Problem.USAGE_MISMATCH.because(
                f"{arrived} completion ids arrived, usage says {usage.completion_tokens}"
            )
        )
    if prompt_tokens != usage.prompt_tokens:
        problems.append(
            Problem.USAGE_MISMATCH.because(
                f"{prompt_tokens} prompt ids arrived, usage says {usage.prompt_tokens}"
            )
        )
    return problems


def mode_problems(logprobs_mode: str | None) -> list[str]:
    if logprobs_mode and logprobs_mode.endswith("logits"):
        return [Problem.NOT_LOGPROBS.because(f"the worker is declared to return {logprobs_mode}")]
    return []


def versions_of(record: Record, choice: Choice | None) -> tuple[list[VersionSpan], list[str]]:
    """Which weights sampled which tokens, if they changed under the turn; or the problem that nobody knows."""
    reported = (choice and choice.weight_versions) or []
    if record.ended_frozen and record.ending == "answered":
        return [], [
            Problem.MIXED_VERSIONS.because(
                f"from {record.weight_version} to unknown, as the engine ran on during a pause"
            )
        ]
    if record.final_version is None:
        relabelled = len({str(span.get("version")) for span in reported}) > 1
        if relabelled and not record.version_labels:
            return [], [
                Problem.MIXED_VERSIONS.because(
                    f"from {record.weight_version} to unknown, as the engine reports a change"
                )
            ]
        return [], []
    spans, position = [], 0
    for span in reported:
        version, end = record.version_labels.get(str(span.get("version"))), span.get("end")
        if version is None or span.get("start") != position or not isinstance(end, int) or end < position:
            break
        spans.append(VersionSpan(version, position, end))
        position = end
    # The change must have gone through a freeze, or the engine's labels say nothing of it.
    labelled = {record.weight_version, record.final_version} <= set(record.version_labels.values())
    if choice and spans and labelled and position == len(choice.token_ids):
        return spans, []
    return [], [Problem.MIXED_VERSIONS.because(f"from {record.weight_version} to {record.final_version}")]
