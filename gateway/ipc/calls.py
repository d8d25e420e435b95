"""What can be asked of the recorder. A call travels with up to two raw blobs, and so does its answer.

An unanswered call is sent again after the recorder restarts, so each must be safe to repeat.
"""

from typing import Any, ClassVar, Literal

import msgspec

from gateway.engines.splice import Asked, Route

Ending = Literal["answered", "client_gone", "broken", "cut", "refused"]


class Call(msgspec.Struct, tag=True, omit_defaults=True, kw_only=True):
    may_take_long: ClassVar[bool] = False  # so that its age says nothing of the recorder
    has_deadline: ClassVar[bool] = True


class SessionFacts(msgspec.Struct, omit_defaults=True):
    """As much of a stored session as routing needs."""

    session_id: str
    group: str | None = None
    sampling_params: dict[str, Any] = {}
    key_nonce: str | None = None
    worker_id: str | None = None
    last_turn_at: float | None = None
    context_tokens: int = 0
    created_at: float = 0.0
    finished_at: float | None = None


class WorkerAddress(msgspec.Struct, array_like=True):
    url: str
    api_path: str


class SentPrompt(msgspec.Struct):
    parent_id: str
    position: int  # of the message that echoes the parent
    digest: bytes  # of the ids' text
    shape: int  # its hash
    audit_tail: list[int] = []  # empty unless this bridge is to be audited


class Hello(Call):
    """The relay's first call. Answered with a Welcome and the filter of stored session ids."""

    has_deadline = False

    run_id: str


class Goodbye(Call):
    """The relay's last call. Without it, the next Hello marks the open sessions as perhaps lacking a turn."""

    has_deadline = False


class Welcome(msgspec.Struct):
    fleet: str | None
    open_sessions: list[SessionFacts]


class Record(Call):
    """One model call, with the request body and the raw reply. Answered once it is committed."""

    exchange_id: str
    session_id: str
    route: Route
    timestamp: float
    dialect: str = "openai"
    ending: Ending = "answered"
    error: str | None = None
    http_status: int | None = None
    streamed: bool = False
    choices: int = 1
    overrides: dict[str, Any] = {}
    notes: list[str] = []
    agent: str | None = None
    kind: str | None = None
    marked_by: str | None = None
    sent_prompt: SentPrompt | None = None
    not_bridged: str | None = None
    worker_id: str | None = None
    worker: WorkerAddress | None = None
    logprobs_mode: str | None = None
    weight_version: int | None = None
    final_version: int | None = None
    version_labels: dict[str, int | None] = {}
    ended_frozen: bool = False
    latency_ms: float = 0.0
    held_ms: float = 0.0
    first_byte_ms: float | None = None


class ReadBody(Call):
    """Unpack, translate and skim a body for the relay. Answered with a BodyRead, and the body if new."""

    route: str  # as in the harness's URL
    encoding: str


class BodyRead(msgspec.Struct):
    asked: Asked
    notes: list[str] = []  # these three of a translated request
    context: dict[str, Any] = {}
    max_tokens: int | None = None


class CountTokens(Call):
    """Answered with the length of this chat request's prompt."""

    may_take_long = True

    worker: WorkerAddress


class Prepare(Call):
    """Build the exact prompt for this request body. Answered with a Prepared and the key to splice in."""

    may_take_long = True
    session_id: str
    worker: WorkerAddress
    overrides: dict[str, Any] = {}


class Prepared(msgspec.Struct, omit_defaults=True):
    """With neither `sent` nor `declined`, the request continues no recorded turn."""

    sent: SentPrompt | None = None
    declined: str | None = None
    may_pass: bool = False
    by_choice: bool = False
    worker_fault: str | None = None


class TestWorker(Call):
    """Answered with why the worker cannot be given exact tokens, or with None."""

    may_take_long = True
    has_deadline = False
    worker: WorkerAddress
    trust_again: bool = False


class PollWorker(Call):
    """Answered with the worker's Report."""

    may_take_long = True

    worker: WorkerAddress
    rank: int | None = None


class LastTokens(Call):
    """Answered with the model of the session's latest turn, and that turn's ids as a JSON array."""

    session_id: str


class Locate(Call):
    """Answered with the id of the one session that this request body continues, or with None."""

    overrides: dict[str, Any] = {}


class FindSession(Call):
    session_id: str


class SaveSession(Call):
    session_id: str
    group: str | None = None
    metadata: dict[str, Any] = {}
    sampling_params: dict[str, Any] = {}
    key_nonce: str | None = None


class PlaceSession(Call):
    session_id: str
    worker_id: str
    created_at: float  # if the store does not have it yet


class ReleaseSession(Call):
    """The relay no longer counts it as open."""

    session_id: str


class FinishSession(Call):
    may_take_long = True

    session_id: str
    reward: float | None = None
    turn_rewards: dict[str, float] = {}
    metadata: dict[str, Any] = {}


class DeleteSessions(Call):
    session_ids: list[str]


class PinSnapshot(Call):
    """Keep the packed document that comes with it."""

    snapshot_id: str
    sample_id: str
    of_session: str
    cause: str


class DeleteSnapshot(Call):
    """Answered with how many were deleted."""

    snapshot_id: str


class SaveFleet(Call):
    fleet: str


class Flush(Call):
    """Answered once the earlier calls of this session, or of all, are committed, and their audits are in."""

    may_take_long = True
    session_id: str | None = None


class Reclaim(Call):
    """Answered with the sizes before and after, once free pages are given back and the WAL is empty."""

    may_take_long = True
    has_deadline = False


class Scrape(Call):
    """Answered with the recorder's metrics as a blob."""


AnyCall = (
    Hello
    | Goodbye
    | Record
    | Prepare
    | TestWorker
    | PollWorker
    | LastTokens
    | Locate
    | ReadBody
    | CountTokens
    | FindSession
    | SaveSession
    | PlaceSession
    | ReleaseSession
    | FinishSession
    | DeleteSessions
    | PinSnapshot
    | DeleteSnapshot
    | SaveFleet
    | Flush
    | Reclaim
    | Scrape
)


class Answer(msgspec.Struct, array_like=True):
    value: Any = None
    refusal: tuple[int, str, str] | None = None
