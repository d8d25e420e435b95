"""What can be asked of the recorder."""

from typing import Annotated, Any, Literal

import msgspec

from gateway.engines.protocol import ImagePlan, WorkerReport
from gateway.engines.request import RequestHead
from gateway.engines.signals import NOTHING, Recording
from gateway.ipc.messages import Call, Message
from storage.vocabulary import EndedBy, OnDivergence, Route

TokenRoute = Literal["if_needed", "if_any", "required"]  # when a turn is to go by it
Ending = Literal["answered", "client_gone", "broken", "cut", "refused"]


class WorkerRef(msgspec.Struct, frozen=True, array_like=True):
    """How to reach a worker. The relay owns a worker's state, and sends this with every call that concerns one."""

    id: str
    url: str  # with its rank
    api_path: str
    engine: str
    epoch: int  # grows whenever what was learnt about the worker, such as its template, may have changed


# Starting and stopping.


class Limits(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A rollout's budget."""

    max_turns: Annotated[int, msgspec.Meta(ge=1, le=10**15)] | None = None
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1, le=10**15)] | None = None
    max_seconds: Annotated[float, msgspec.Meta(gt=0, le=10**9)] | None = None


NO_LIMITS = Limits()


class SessionFacts(msgspec.Struct, omit_defaults=True):
    """As much of a stored session as routing needs."""

    session_id: str
    group: str | None = None
    sampling_params: dict[str, Any] = {}
    policy: list[str] = []
    record: list[str] | None = None
    limits: Limits = NO_LIMITS
    spent_turns: int = 0
    spent_tokens: int = 0
    ended_by: EndedBy | None = None
    cancelled: bool = False
    replaying: bool = False  # its requests are first offered to the record of another session
    key_nonce: str | None = None
    worker_id: str | None = None
    last_turn_at: float | None = None
    context_tokens: int = 0
    created_at: float = 0.0
    finished_at: float | None = None


class Welcome(Message):
    blobs = ("known_ids",)

    fleet: str | None
    open_sessions: list[SessionFacts]
    known_ids: bytes = b""  # the filter of stored session ids


class Hello(Call[Welcome]):
    """The relay's first call."""

    has_deadline = False

    run_id: str


class Goodbye(Call[None]):
    """The relay's last call. Without it, the next Hello marks the open sessions as perhaps lacking a turn."""

    has_deadline = False


# A request, before it is sent.


class StretchBytes(msgspec.Struct, array_like=True):
    """Where the turns that the next stretch adds lie, in the body that was sent and in its translation."""

    start: int
    end: int
    proof_end: int  # of the item after them, which shows that their last turn is over
    chat_start: int
    chat_end: int


class BodyRead(Message):
    blobs = ("new_body", "next_stretch")

    head: RequestHead
    new_body: bytes = b""  # if it was unpacked or translated
    notes: list[str] = []  # these three are a translation's
    context: dict[str, Any] = {}
    prefill: bool = False
    gap_at: int = 0  # where in `new_body` the messages of the stretch that was left out belong
    next_stretch_bytes: StretchBytes | None = None
    next_stretch: bytes = b""  # encoded, since the relay only hands it back


class ReadBody(Call[BodyRead]):
    """Unpack, translate and skim a body that would hold the relay's loop."""

    blobs = ("body", "left_out")
    follows_others = False

    route: str  # as in the harness's URL
    encoding: str
    body: bytes = b""
    left_out: bytes = b""  # an earlier answer's `next_stretch`, if the body comes without those turns
    gap_at: int = 0  # where in the body they stood


class CountTokens(Call[int]):
    """The length of this chat request's prompt."""

    blobs = ("body",)
    follows_others = False
    may_take_long = True

    worker: WorkerRef
    base_model: str | None
    body: bytes = b""


class Locate(Call[str | None]):
    """The id of the one session that this request continues, if there is one."""

    blobs = ("body",)

    overrides: dict[str, Any] = {}
    body: bytes = b""


class KeepImage(Call[None]):
    """An image that the session's requests only name from now on. Answered once it is committed."""

    blobs = ("data",)

    session_id: str
    created_at: float  # used if the store does not have the session yet
    live: bool  # whether the relay counts the session as open
    sha256: str
    data: bytes = b""


class SentPrompt(msgspec.Struct):
    parent_id: str
    position: int  # of the message that echoes the parent
    digest: bytes  # of the ids' text
    shape: int  # a hash of the shape of the request
    base_model: str | None
    experts_held: int = 0  # the rows of routed experts that the store has for this prompt already
    audit_tail: list[int] = []  # empty unless this bridge is to be audited


class Prepared(Message):
    """With neither `sent` nor `declined`, the request continues no recorded turn."""

    blobs = ("prompt",)

    sent: SentPrompt | None = None
    prompt: bytes = b""  # the encoded key that carries its ids, or for the token route their bare text
    by_tokens: bool = False  # it must go by the engine's token route
    no_token_route: str | None = None  # why not, if the call asked for it
    images: ImagePlan | None = None
    unstreamed: bool = False  # the engine would stream the new reasoning as content
    declined: str | None = None
    may_pass: bool = False  # asking again may succeed
    by_choice: bool = False  # the settings ask for this break


class Prepare(Call[Prepared]):
    """Build the exact prompt for this request."""

    blobs = ("body",)
    may_take_long = True

    session_id: str
    worker: WorkerRef
    base_model: str | None  # whose template and tokenizer the request's model uses
    token_route: TokenRoute = "if_needed"
    overrides: dict[str, Any] = {}
    body: bytes = b""
    images: list[str] = []  # as in a Record


# A request, after it has ended.


class AttemptFacts(msgspec.Struct, omit_defaults=True, kw_only=True):
    """One try at a request, on one worker."""

    worker: WorkerRef
    in_policy: bool | None = None
    logprobs_mode: str | None = None
    context_length: int | None = None
    weight_version: int
    final_version: int | None = None  # if the worker's version changed under it
    version_labels: dict[str, int | None] = {}
    label: str | None = None  # what the engine called its weights at dispatch, if it says
    versions_from_labels: bool = False
    unannounced: str | None = None  # why the worker's weights may have changed without a word
    recording: Recording = NOTHING
    earlier_spans: list[
        tuple[int, int]
    ] = []  # of a continued turn: each earlier try's version, and where it ended
    experts_from: int = 0  # the first row that the engine was asked for
    served_model: str | None = None  # if the reply cannot be trusted to name it
    ended_frozen: bool = False
    sent_prompt: SentPrompt | None = None
    not_bridged: str | None = None
    http_status: int | None = None
    streamed: bool = False


class Record(Call[None]):
    """One model call. Answered once it is committed."""

    blobs = ("body", "reply")

    exchange_id: str
    session_id: str
    route: Route
    timestamp: float
    dialect: str = "openai"
    ending: Ending = "answered"
    error: str | None = None
    choices: int = 1
    overrides: dict[str, Any] = {}
    notes: list[str] = []
    agent: str | None = None
    kind: str | None = None
    marked_by: str | None = None
    pinned: list[str] = []  # the keys among `overrides` that the trainer set
    after_finish: bool = False
    attempt: AttemptFacts | None = None  # the last; None if the request never passed the gate
    latency_ms: float = 0.0
    held_ms: float = 0.0
    first_byte_ms: float | None = None
    images: list[str] = []  # the names that the relay put into the body; any other is the harness's own text
    body: bytes = b""
    reply: bytes = b""


# Workers.


class SelfTest(Call[str | None]):
    """Why the worker cannot be given exact tokens, or None if it can. Refused if the worker's gate closes."""

    may_take_long = True
    has_deadline = False

    worker: WorkerRef
    base_model: str | None


class PollWorker(Call[WorkerReport]):
    may_take_long = True
    follows_others = False

    worker: WorkerRef


class DoubtVersions(Call[None]):
    """These turns may have been sampled after a change of weights that nobody announced."""

    exchanges: list[tuple[str, str]]  # each one's session, and its id
    cause: str
    unless_labelled: bool  # a reply that names its weights is not in doubt


class SaveFleet(Call[None]):
    fleet: str


# Sessions.


class FindSession(Call[SessionFacts | None]):
    session_id: str


class SaveSession(Call[None]):
    session_id: str
    group: str | None = None
    metadata: dict[str, Any] = {}
    sampling_params: dict[str, Any] = {}
    policy: list[str] = []
    train: bool | None = None  # None keeps what the session has
    record: list[str] | None = None  # likewise
    limits: Limits = NO_LIMITS
    key_nonce: str | None = None


class ReplayOrder(msgspec.Struct, forbid_unknown_fields=True):
    session_id: str
    turns: Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None = None
    trace_id: str | None = None
    on_divergence: OnDivergence = "live"
    train: bool = False

    def __post_init__(self) -> None:
        if self.turns is not None and self.trace_id is not None:
            raise ValueError("give turns or trace_id, not both")


class BeginReplay(Call[SessionFacts]):
    """Saves the session, with its own copy of the source's turns."""

    may_take_long = True

    session: SaveSession
    order: ReplayOrder


class Replayed(Message):
    blobs = ("reply",)

    reply: bytes = b""  # a whole chat reply; empty if the request is for an engine
    is_over: bool = False  # so is every later one


class AskReplay(Call[Replayed]):
    """Answer this request from the session's script, and record that. Refused if it differs and must not."""

    blobs = ("body",)
    may_take_long = True

    record: Record  # without its body and its reply
    body: bytes = b""


class SaveBudget(Call[None]):
    """What a session has spent in all, and whether it has been stopped."""

    session_id: str
    spent_turns: int
    spent_tokens: int
    ended_by: EndedBy | None
    cancelled: bool


class PlaceSession(Call[None]):
    session_id: str
    worker_id: str
    created_at: float  # used if the store does not have the session yet


class ReleaseSession(Call[None]):
    """The relay has stopped counting it as open."""

    session_id: str


class FinishSession(Call[None]):
    may_take_long = True

    session_id: str
    reward: float | None = None
    turn_rewards: dict[str, float] = {}
    metadata: dict[str, Any] = {}


class DeleteSessions(Call[int]):
    """Answered with how many turns went with them."""

    has_deadline = False  # the relay keeps the ids out of use until the answer comes

    session_ids: list[str]


class TurnTokens(Message):
    blobs = ("ids_json",)

    model: str | None = None
    ids_json: bytes = b""  # empty if there is no such turn


class LastTokens(Call[TurnTokens]):
    """The prompt and completion of the session's latest turn."""

    session_id: str


class Flush(Call[None]):
    """Answered once the earlier calls of this session, or of all, are committed, and their audits are in."""

    may_take_long = True

    session_id: str | None = None


# The store itself.


class MarkHandedOut(Call[None]):
    """The feed has given a reader the rollouts at these places."""

    places: list[int]


class SaveGap(Call[None]):
    """A logprob check of this session found this mean gap."""

    session_id: str
    gap: float | None


class PinSnapshot(Call[None]):
    blobs = ("packed",)

    snapshot_id: str
    sample_id: str
    session_id: str
    cause: str
    packed: bytes = b""


class DeleteSnapshot(Call[int]):
    """Answered with how many were deleted."""

    snapshot_id: str


class Reclaimed(msgspec.Struct):
    before: dict[str, int]
    after: dict[str, int]
    wal_truncated: bool


class Reclaim(Call[Reclaimed]):
    """Answered once free pages are given back and the WAL is empty."""

    may_take_long = True
    has_deadline = False


class SetAsideFault(Call[str | None]):
    """Says so if one exchange after another is being set aside."""

    may_take_long = True
    follows_others = False
    has_deadline = False


class Scraped(Message):
    blobs = ("text",)

    text: bytes = b""


class Scrape(Call[Scraped]):
    """The recorder's metrics."""
