"""What the store holds.

Field names are part of the stored format, and so are defaults, since a value that equals its default is not written.
Add fields; never rename one or change its default.
"""

from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from storage.vocabulary import (
    ASIDE,
    BreakKind,
    EndedBy,
    OnDivergence,
    Problem,
    Route,
    Signal,
    State,
    Status,
    cause_of,
)

Ids = NDArray[np.int32]
Logprobs = NDArray[np.float64]


class PrefixBreak(msgspec.Struct):
    """Where a prompt stops extending the tokens of the turn that it follows."""

    kind: BreakKind
    against: str  # that turn's trace id
    position: int
    expected_ids: list[int]  # both windows start a few tokens before `position`
    found_ids: list[int]
    expected: str | None = None
    found: str | None = None


class VersionSpan(msgspec.Struct):
    """Completion tokens `start` to `end` (exclusive) came from these weights."""

    version: int
    start: int
    end: int


class Media(msgspec.Struct, frozen=True):
    """An image, or another part of a prompt that is not text."""

    sha256: str | None  # None if Pane does not have its bytes
    mime: str  # such as "image/png", or "audio/*" if only its kind is known
    offset: int | None = None  # its tokens, if the engine has said where they lie
    length: int | None = None


class Turn(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The facts of one choice of one model call, without its tokens and text."""

    trace_id: str
    session_id: str
    exchange_id: str
    choice: int = 0
    route: Route = "chat"
    dialect: str = "openai"
    model: str = ""  # as the request named it
    served_model: str | None = None  # if the reply named another
    timestamp: float = 0.0

    status: Status = "complete"
    problems: list[str] = []  # why it cannot be trained on, each as "cause: detail"
    notes: list[str] = []  # what else a reader should know, in the same form
    http_status: int | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    worker_id: str | None = None
    weight_version: int | None = None  # at dispatch
    final_version: int | None = None  # set only if the worker's weights changed under the turn
    version_spans: list[VersionSpan] = []
    labelled: bool = False  # the reply itself named the weights of each token
    sampling: dict[str, Any] = {}
    prompt_tokens: int = 0  # these two count stored ids, whatever the usage claimed
    completion_tokens: int = 0
    cached_tokens: int | None = None
    latency_ms: float = 0.0
    held_ms: float = 0.0
    first_byte_ms: float | None = None

    parent_id: str | None = None  # the turn whose conversation this one continues
    extends_id: str | None = None  # the turn whose prompt and completion open this prompt
    prefix_break: PrefixBreak | None = None
    bridged: bool = False
    request_digest: int = 0  # equal for repeats of one request
    opening: int = 0  # of a turn without a parent: equal for conversations that begin alike
    with_tools: bool = False
    # A hash of the images and other media in its prompt. Two images of one size have the same token ids.
    media_digest: int = 0
    summary_id: str | None = None  # the turn whose reply this conversation opens by quoting
    agent: str | None = None  # these three as the request's headers gave them
    kind: str | None = None
    marked_by: str | None = None
    # Whether its model is one that is being trained. None if no policy was declared.
    in_policy: bool | None = None
    # Whether the session was finished before the harness could have this reply. None in data of schema version 1.
    after_finish: bool | None = None
    # The start and end of each range of completion tokens that the engine put in without sampling them.
    forced: list[tuple[int, int]] = []
    # The turn of another session that this one repeats, with no call to an engine.
    replay_of: str | None = None
    trained_in: str | None = None  # the session that trains these tokens, if this one must not
    resumed: bool = False  # that session took them over from this one
    signals: list[Signal] = []  # those that are stored for it

    # Content is stored as a delta: the first so many tokens and messages are another turn's.
    token_base_id: str | None = None
    shared_tokens: int = 0
    message_base_id: str | None = None
    shared_messages: int = 0
    preamble_base_id: str | None = None
    experts_base_id: str | None = None  # that turn has the rows of routed experts before `experts_start`
    experts_start: int = 0
    experts_shape: tuple[int, int] | None = None  # the layers and experts in each row
    media_base_id: str | None = None  # its prompt has all of that turn's media, and then `new_media`
    new_media: list[Media] = []

    @property
    def trainable(self) -> bool:
        return not self.problems

    @property
    def is_exact(self) -> bool:
        """Whether its tokens and logprobs are proved, even if its versions are not."""
        return all(cause_of(problem) == Problem.MIXED_VERSIONS for problem in self.problems)

    @property
    def outside_rollout(self) -> Literal["aside", "other_model"] | None:
        """Why this call is no part of what the policy did in the rollout, if it is not."""
        if self.kind == ASIDE:
            return "aside"
        return "other_model" if self.in_policy is False else None

    @property
    def answering_model(self) -> str:
        """The model's name as the reply gave it, or else as the request did."""
        return self.served_model or self.model

    @property
    def oldest_version(self) -> int:
        if self.version_spans:
            return min(span.version for span in self.version_spans)
        return min((v for v in (self.weight_version, self.final_version) if v is not None), default=0)

    @property
    def expert_rows(self) -> int:
        """How many rows of routed experts the turn has, counting those that are stored with its base."""
        return self.total_tokens - 1 if "routed_experts" in self.signals else 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Tokens(msgspec.Struct):
    new_prompt_ids: Ids
    completion_ids: Ids
    logprobs: Logprobs  # as received, so perhaps of another length; NaN stands for a null


class Signals(msgspec.Struct):
    """What is kept of a turn's sampling beyond ids and logprobs."""

    # (rows, layers, k). The row of a position has the experts that its token went through. The rows run from the
    # turn's `experts_start` to its last token but one, since the last was never fed to the model.
    routed_experts: NDArray[np.unsignedinteger[Any]] | None = None
    top_token_ids: Ids | None = None  # (completion tokens, K), the likeliest first
    top_logprobs: NDArray[np.float32] | None = None
    mask_ids: Ids | None = None  # the ids that the sampler kept, token after token
    mask_sizes: Ids | None = None  # how many of those belong to each completion token


class Text(msgspec.Struct, omit_defaults=True):
    """A turn's messages as raw JSON. A text prompt of the completions route is a list of string pieces."""

    new_messages: list[msgspec.Raw]
    response: dict[str, Any]
    preamble: dict[str, Any] | None = None  # tools and template arguments, unless another turn has them


class Difference(msgspec.Struct, kw_only=True):
    """Where a replayed session's request first differs from the recorded one."""

    turn: int  # how many calls had been replayed before it
    trace_id: str  # of the recorded turn
    message: int | None  # its position; None if the difference lies in the tools or the options
    recorded: str  # both excerpts start a little before the difference
    received: str
    outcome: Literal["live", "followed", "refused"]


class Replay(msgspec.Struct, kw_only=True):
    """How a session is answered from another's record, and how far that has come."""

    session_id: str
    on_divergence: OnDivergence
    train: bool
    turns: int  # the calls that can be replayed
    replayed: int = 0
    live: bool = False  # whether every further request goes to an engine
    difference_count: int = 0
    differences: list[Difference] = []  # only the first few


class StoredSession(msgspec.Struct, kw_only=True):
    session_id: str
    created_at: float
    group: str | None = None
    metadata: dict[str, Any] = {}
    sampling_params: dict[str, Any] = {}
    policy: list[str] = []  # the models that it trains, in place of the gateway's `--policy`
    train: bool = True
    record: list[str] | None = None  # its signals, in place of the gateway's `--record`
    replay: Replay | None = None
    limits: dict[str, float] = {}
    spent_turns: int = 0  # these two count only while it has limits
    spent_tokens: int = 0
    ended_by: EndedBy | None = None  # what first stopped it, if that came before its finish
    cancelled: bool = False  # at any time
    key_nonce: str | None = None
    worker_id: str | None = None
    last_turn_at: float | None = None
    trace_count: int = 0
    prefix_breaks: int = 0
    context_tokens: int = 0
    finished_at: float | None = None
    reward: float | None = None
    turn_rewards: dict[str, float] = {}  # by trace id
    may_lack_turns: bool = False
    live: bool = False  # whether the relay counts it as open, so that a turn may be on its way
    logprob_gap: float | None = None  # the mean gap in its last logprob check

    # The summary of its turns. It is None for a session of schema version 1, until the recorder has come to it.
    oldest_version: int | None = None
    newest_version: int | None = None
    untrainable_turns: int | None = None
    completion_tokens: int | None = None
    models: list[str] | None = None
    problems: dict[str, int] | None = None  # how many turns have each
    notes: dict[str, int] | None = None

    @property
    def state(self) -> State:
        """A rollout that was stopped keeps that state after its finish. storage/queries.py has this rule in SQL."""
        if self.ended_by:
            return "cancelled" if self.ended_by == "cancelled" else "budget_exhausted"
        return "open" if self.finished_at is None else "finished"

    @property
    def replaying(self) -> bool:
        return self.replay is not None and not self.replay.live and self.finished_at is None


class LostRollout(msgspec.Struct):
    """A finished session that retention removed, as the feed tells of it."""

    session_id: str
    group: str | None
    finished_at: float
    rule: str
    cursor: int  # its place in the feed
    train: bool
