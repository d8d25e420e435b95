"""What Pane needs of an inference engine. Each coroutine raises EngineError unless it says otherwise."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import msgspec

from gateway.dialects.chat import ChatReader
from gateway.engines.client import EngineClient
from gateway.engines.key_table import KeyTable
from gateway.engines.reply import Ending, Reply, TokenLimits
from gateway.engines.request import Request, RequestHead
from gateway.http.pool import Headers

Json = dict[str, Any]


class ReplyFilter(Protocol):
    """Turns one reply's bytes into those that the harness would have got without Pane, and follows its progress."""

    failed: bool  # the stream held an error
    aborted: bool  # the engine gave the turn up, though it answered 200
    overloaded: bool  # that error was a 503
    context_tokens: int | None  # of the prompt and one choice, once the reply has said so

    @property
    def finished(self) -> bool:
        """Whether every choice has its finish reason."""

    @property
    def ended_early(self) -> bool:
        """Whether a stream that stops here would pass for a good turn without being one."""

    def whole(self, body: bytes) -> bytes: ...

    def events(self, chunk: bytes) -> bytes:
        """The events that `chunk` completes. A partial event waits for the rest."""

    def plain_event(self, chunk: bytes) -> bytes | None:
        """As `events`, for the usual chunk: one whole event that ends nothing. Otherwise None, and no effect."""


class Capture(NamedTuple):
    """How one request is made to give its ids and logprobs, without the harness noticing."""

    keys: Json  # spliced in after all others, so they win
    filter: ReplyFilter  # takes what those keys added out of the reply
    reader: ChatReader  # reads what is left, for a dialect that translates it


class Rendered(NamedTuple):
    ids: list[int]
    context_length: int | None


class WorkerReport(msgspec.Struct):
    """What a worker says of itself. Any of it may be missing."""

    models: dict[str, int | None] = {}  # each name, with its context length
    parents: dict[str, str] = {}  # the base model of each name that is an adapter's
    aliases: dict[str, str] = {}  # for each further name of a base model, its first
    label: str | None = None  # as `version_label` gives it
    kv_tokens: int | None = None
    queued: int = 0
    tokens_computed: float | None = None  # since it started; only its growth means anything
    paused: bool = False  # or asleep: it would queue a request without a word
    started_at: float | None = None


class Finding(NamedTuple):
    supported: bool | None  # None: it could not be found out
    detail: str
    remedy: str = ""


class Diagnosis(NamedTuple):
    """The checks of `pane doctor`, by name, and its advice where exact tokens fail."""

    generating: Mapping[str, Callable[[EngineClient], Awaitable[Finding]]]
    reading: Mapping[str, Callable[[EngineClient], Awaitable[Finding]]]
    if_ids_are_ignored: str
    if_template_fails: str


class Renderer(Protocol):
    """From messages to token ids, and from ids to a prompt: all that exact tokens need."""

    render_path: str  # the route behind `render`, for messages that name it

    def why_ids_do_not_apply(self, request: Request) -> str | None:
        """Why this request's prompt cannot be given as ids, if it cannot."""

    def prompt_key(self, request: Request, id_text: Sequence[bytes | memoryview]) -> tuple[bytes, slice]:
        """The encoded key that gives the prompt as ids, and where the ids' text lies in it."""

    async def why_ids_are_ignored(self, ids: list[int], messages: list[Json]) -> str | None:
        """Tries whether the engine takes `ids` in place of `messages`. Runs the model."""

    async def tokenize(self, text: str) -> list[int]:
        """With no special tokens added."""

    async def detokenize(self, ids: list[int]) -> str: ...

    async def render(
        self,
        messages: Sequence[Any],
        template_arguments: Json,
        tools: Any = None,
        *,
        generation_prompt: bool = True,
    ) -> Rendered:
        """Applies the served chat template, without running the model."""

    async def chat_prompt(self, body: Json) -> list[int]:
        """The prompt that the chat route really builds from this request's messages. Runs the model."""


class TokenScorer(Protocol):
    """Runs the model on given ids."""

    async def warm(self, model: str | None, ids_json: bytes, salt_keys: Json) -> None:
        """Fills the prefix cache."""

    async def score(self, model: str | None, ids: list[int], timeout_s: float) -> list[float | None]:
        """Position i describes token i, and is None where the worker gave nothing. No cached state is used.

        Raises NotANumber if the model computes NaN.
        """


class Monitor(Protocol):
    async def check_health(self, timeout_s: float) -> None: ...

    async def models(self) -> dict[str, int | None]:
        """Each name that is served, with its context length."""

    async def report(self, rank: int | None) -> WorkerReport:
        """Never raises: what cannot be read is left out."""


class WeightControl(Protocol):
    """The engine's part in a change of weights."""

    unset_label: str  # what a reply's version spans say before a label is set

    async def is_paused(self) -> bool:
        """False also where the worker cannot say."""

    async def freeze(self) -> None:
        """Stops the running requests where they are, and keeps them."""

    async def thaw(self) -> None: ...

    async def reset_cache(self, *, of_running_requests: bool) -> bool:
        """Whether it worked."""

    async def version_label(self) -> str | None:
        """What the engine calls its present weights: "" until somebody sets that, and None if it cannot say."""

    async def set_version_label(self, label: str) -> bool:
        """Whether it worked."""


class Engine(Protocol):
    """One worker's engine."""

    name: ClassVar[str]
    keys: ClassVar[KeyTable]
    endings: ClassVar[Mapping[str, Ending]]  # by finish reason
    diagnosis: ClassVar[Diagnosis]
    client: EngineClient
    scorer: TokenScorer
    monitor: Monitor
    weights: WeightControl

    def __init__(self, client: EngineClient) -> None: ...

    def renderer(self, model: str | None) -> Renderer:
        """For the template and tokenizer of this model, or of the worker's first."""

    @staticmethod
    def rank_headers(rank: int) -> Headers:
        """What sends a request to one data-parallel rank."""

    # A turn, in the relay. Nothing here may take long.

    def capture(self, head: RequestHead, choices: int, limits: TokenLimits) -> Capture: ...

    def prefill_keys(self) -> Json:
        """What makes the model go on with the last message, which is the assistant's."""

    def has_own_prompt_ids(self, head: RequestHead) -> bool:
        """Whether the harness gives ids that the engine takes in place of the messages."""

    def own_salt(self, keys: Mapping[str, Any]) -> str | None:
        """The cache salt among a request's keys."""

    def salt_keys(self, own_salt: str | None, worker_salt: str | None) -> Json:
        """What keeps apart the cache entries that either salt keeps apart."""

    def in_usual_words(self, error_body: bytes) -> bytes:
        """An error, with an overlong prompt described in the words that harnesses compact on."""

    # A turn, in the recorder.

    @staticmethod  # a helper process may run it
    def read_reply(raw: bytes, request: Request, limits: TokenLimits, *, streamed: bool) -> Reply:
        """Raises ValueError if the bytes are not a reply. A stream may stop anywhere."""
