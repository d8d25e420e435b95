"""What the recorder can ask of the relay, which owns the workers' state and their gate."""

from gateway.ipc.messages import Call, Message


class Computed(Message):
    """The worker's answer, or the fields of the EngineError that the call ended in."""

    blobs = ("answer",)

    answer: bytes = b""
    error: str | None = None
    status: int | None = None
    gate_closed: bool = False


class Compute(Call[Computed]):
    """Send a call that runs the model, if the worker's gate lets it."""

    blobs = ("body",)
    has_deadline = False  # the relay applies `timeout_s`

    worker_id: str
    path: str
    timeout_s: float
    body: bytes = b""


class BridgeFailed(Call[None]):
    """A bridge on this worker proved wrong, so its self-test is due again."""

    worker_id: str


class TakesProbes(Call[bool]):
    """Whether a Compute would pass the worker's gate now. Asking spares sending a long body in vain."""

    has_deadline = False

    worker_id: str


class SessionFull(Call[None]):
    """The session takes `max_session_bytes` in the store, so its further requests are to be refused."""

    session_id: str
