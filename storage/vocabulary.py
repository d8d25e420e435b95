"""The fixed words that stored turns use. They are part of the stored format: add to them, and never rename one.

This module touches no database, so every process may import it.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Literal

Route = Literal["chat", "completions"]
Status = Literal["complete", "truncated", "aborted", "failed", "client_gone"]
Signal = Literal["routed_experts", "sampling_mask", "top_logprobs"]  # kept beyond ids and logprobs
OnDivergence = Literal["live", "follow", "refuse"]
EndedBy = Literal["cancelled", "max_turns", "max_completion_tokens", "max_seconds"]  # of a rollout
State = Literal["open", "finished", "cancelled", "budget_exhausted"]  # of a rollout
BreakKind = Literal[
    "template",
    "tokenization",
    "harness_edit",
    "tools_changed",
    "model_changed",
    "prompt_truncated",
    "compaction",
    "unexplained",
]

TEMPERED_LOGPROBS = "tempered_logprobs"  # a logprobs mode: after temperature, and before top-k and top-p
# In a stored message, this and an image's SHA-256 stand in place of the image's base64.
IMAGE_MARK = "pane-sha256-"
MAIN = "main"  # the name of a rollout's main agent
ASIDE = "aside"  # the kind of a call that is recorded and never trained on


class Cause(StrEnum):
    """A problem or a note is stored as "cause: detail". Logic reads the cause, and people read the detail."""

    def because(self, detail: object) -> str:
        return f"{self}: {detail}"

    def among(self, remarks: Iterable[str]) -> bool:
        return any(cause_of(remark) == self for remark in remarks)


def cause_of(remark: str) -> str:
    return remark.partition(":")[0]


class Problem(Cause):
    """Why a turn cannot be trained on."""

    # The turn did not run to its end. Each of these is named after the status that goes with it.
    ABORTED = "aborted"
    FAILED = "failed"
    CLIENT_GONE = "client_gone"

    CHOICE_MISSING = "choice_missing"
    PROMPT_IDS_MISSING = "prompt_ids_missing"
    IDS_MISSING = "ids_missing"
    BAD_ID = "bad_id"
    USAGE_MISSING = "usage_missing"
    USAGE_MISMATCH = "usage_mismatch"
    AUDIT_FAILED = "audit_failed"
    AUDIT_PENDING = "audit_pending"

    LOGPROBS_MISSING = "logprobs_missing"
    LOGPROBS_MISMATCH = "logprobs_mismatch"
    BAD_LOGPROB = "bad_logprob"
    NOT_LOGPROBS = "not_logprobs"
    STEERED = "steered"
    MODEL_UNKNOWN = "model_unknown"
    SIGNAL_MISSING = "signal_missing"

    MIXED_VERSIONS = "mixed_versions"  # the one problem that leaves tokens and logprobs beyond doubt


class Note(Cause):
    """What a reader should know of a turn, though it can be trained on."""

    AMBIGUOUS_PARENT = "ambiguous_parent"
    AUDITED = "audited"
    CONSTRAINED = "constrained"
    CONTINUED = "continued"
    ECHO_ALTERED = "echo_altered"
    EDITED = "edited"
    FOLLOWED = "followed"
    FORCED_TOKENS = "forced_tokens"
    LEFT_OUT = "left_out"
    MAX_TOKENS_CLAMPED = "max_tokens_clamped"
    MEDIA_NOT_STORED = "media_not_stored"
    MODEL_MAPPED = "model_mapped"
    NOT_BRIDGED = "not_bridged"
    PROMPT_OVERRIDDEN = "prompt_overridden"
    REDONE = "redone"
    SIGNAL_PARTIAL = "signal_partial"
    STEERED = "steered"
    TEMPERED = "tempered"
    UNKNOWN_FINISH = "unknown_finish"
    UNKNOWN_KEY = "unknown_key"


INHERITED_AUDIT_FAILURE = Problem.AUDIT_FAILED.because("it descends from a turn whose bridge was wrong")
AUDIT_HELD_UP = Problem.AUDIT_PENDING.because(
    "a pause or a drain has held up the audit of a bridge that it rests on"
)
FOLLOWED = Note.FOLLOWED.because(
    "the model saw a recorded history, which differs from what this harness sent"
)
