"""What the client's calls return, apart from samples."""

from typing import Any

import msgspec

Cursor = int | str  # opaque, except that 0 is the start


class Rollout(msgspec.Struct, frozen=True, kw_only=True):
    """A finished session. Once it is dealt with, store `cursor` and pass it as `after` to go on from here."""

    session_id: str
    group: str | None
    reward: float | None
    turn_rewards: dict[str, float]  # by trace id
    metadata: dict[str, Any]
    trace_count: int
    may_lack_turns: bool
    finished_at: float
    cursor: Cursor
    train: bool = True  # False for a rollout that gives no samples, such as an evaluation
    # "cancelled", or the name of the limit that stopped it. None if its harness ended it.
    ended_by: str | None = None
    # The weights that sampled its tokens. None if it has no turns.
    oldest_version: int | None = None
    newest_version: int | None = None


class SessionInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What the store holds of a session, finished or not."""

    session_id: str
    created_at: float
    last_turn_at: float | None
    finished_at: float | None
    state: str
    ended_by: str | None
    group: str | None
    metadata: dict[str, Any]
    reward: float | None
    turn_rewards: dict[str, float]  # by trace id
    sampling_params: dict[str, Any]
    policy: list[str]
    train: bool
    record: list[str] | None
    replay: dict[str, Any] | None
    limits: dict[str, Any]
    spent_turns: int
    spent_tokens: int
    worker_id: str | None
    models: list[str]
    oldest_version: int | None
    newest_version: int | None
    trace_count: int
    untrainable_turns: int
    may_lack_turns: bool
    prefix_breaks: int
    context_tokens: int
    completion_tokens: int
    problems: dict[str, int]  # how many turns have each
    notes: dict[str, int]
    logprob_gap: float | None  # the mean gap of its last logprob check


class Paused(msgspec.Struct, frozen=True, kw_only=True):
    """How the running turns came to rest."""

    workers: list[str]
    finished: int
    cut: int
    frozen: int
    open_sessions: int
    elapsed_s: float
    warnings: list[str]


class LogprobCheck(msgspec.Struct, frozen=True, kw_only=True):
    """It is `ok` only if every session is. Means are over all trained tokens."""

    ok: bool
    mean_gap: float
    max_gap: float
    kl: float
    cause: str | None  # that of the session that fared worst
    detail: str | None
    worst: list[dict[str, Any]]  # tokens, those of that session first
    sessions: dict[str, dict[str, Any]]  # the gateway's whole answer for each

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        figures = f"mean_gap={self.mean_gap:.4g}, max_gap={self.max_gap:.4g}, kl={self.kl:.4g}"
        return f"LogprobCheck(ok={self.ok}, {figures}, cause={self.cause!r}, detail={self.detail!r})"
