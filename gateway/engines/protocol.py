"""What Pane needs of an inference engine. Each coroutine raises EngineError unless it says otherwise."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import msgspec

from gateway.dialects.chat import ChatReader
from gateway.engines.client import EngineClient
from gateway.engines.key_table import KeyTable
from gateway.engines.reply import Ending, Reply, TokenLimits
from gateway.engines.request import Request, RequestHead
from gateway.engines.signals import NOTHING, Recording
from gateway.http.pool import Headers

Json = dict[str, Any]
Pieces = Sequence[bytes | memoryview]


class ReplyFilter(Protocol):
    """Turns one reply's bytes into those that the harness would have got without Pane, and follows its progress."""

    failed: bool  # the stream held an error
    aborted: bool  # the engine gave the turn up, though it answered 200
    overloaded: bool  # the stream's error was a 503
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


class Wanted(NamedTuple):
    """What Pane needs of one turn, beyond its ids and logprobs."""

    unstreamed: bool = False  # a stream would be wrong or incomplete
    version_spans: bool = False  # even if the engine gives them only unstreamed
    adapter: str | None = None  # the request's model, if that is an adapter
    recording: Recording = NOTHING
    experts_from: int = 0  # the first row of routed experts that Pane lacks


class Capture(NamedTuple):
    """How one request is made to give its ids and logprobs, without the harness noticing."""

    keys: Json  # spliced in after all others, so they win
    filter: ReplyFilter  # takes what those keys added out of the reply
    reader: ChatReader  # reads what is left, for a dialect that translates it
    unstreamed: bool = False  # the keys turn the harness's stream off, so it gets its events at the end
    experts_from: int = 0  # the first row that the engine will give


class Answered(NamedTuple):
    """A chat reply or an error that was put together from several calls, in the form of the chat route's."""

    status: int
    body: bytes  # to be filtered for the harness
    record: bytes  # for `read_reply`


class Rejected(Exception):
    """The engine answered a call of a token turn with an error."""

    def __init__(self, status: int, body: bytes) -> None:
        self.answer = Answered(status, body, body)


# Sends a POST to the worker, and yields the reply's bytes as they come. Raises Rejected.
Post = Callable[[str, Pieces], AsyncGenerator[bytes, None]]


class Unfit(Exception):
    """The token route cannot be shown to do this turn right. The message says why."""


class ImagePlan(msgspec.Struct):
    """How a prompt's images go by the token route."""

    token: int  # the id that stands for an image until the engine expands it
    urls: list[str]  # of every image, in order
    ranges: list[tuple[int, int]] = []  # the offset and length of each in the exact prompt, if there is one


class PartialTurn(NamedTuple):
    """What a turn of one choice had sampled when it was cut."""

    prompt: bytes  # its ids, as "1,2,3"
    token_ids: list[int]
    logprobs: list[msgspec.Raw]  # each token's entry, as the engine wrote it
    sampling_mask: list[list[int]]
    images: ImagePlan | None = None


async def _unchanged(body: bytes) -> bytes:
    return body


class TokenOrder(NamedTuple):
    """A chat request that is to go by a route that takes and gives token ids."""

    head: RequestHead
    body: bytes
    keys: Json  # laid over the body
    limits: TokenLimits
    prompt: bytes = b""  # its exact ids, as "1,2,3". If there are none, the engine renders the messages.
    wanted: Wanted = Wanted()
    images: ImagePlan | None = None
    with_images: Callable[[Pieces], Pieces] = list  # puts back the images that the body only names
    # Makes a body strict JSON without holding the event loop. A body that Pane wrote is strict already.
    mend: Callable[[bytes], Awaitable[bytes]] = _unchanged
    begun: PartialTurn | None = None  # the turn goes on from these tokens
    shown: Json | None = None  # the part of its message that the harness has had


class TokenTurn(Protocol):
    async def run(self, post: Post) -> Answered:
        """Raises Rejected, Unfit, or UpstreamError if a reply breaks off."""

    def progress(self) -> PartialTurn | None:
        """For when `run` did not end, or the engine aborted the turn."""


class Rendered(NamedTuple):
    ids: list[int]
    context_length: int | None
    image_ranges: Sequence[tuple[int, int]] = ()  # the offset and length of each, from `render_with_images`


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
    engine: str | None = None  # the name that the server gives its own kind
    named_by_path: bool = False  # it lists the folder of its weights, and so gets a new name with each update
    streams_lose_logprobs: bool = False


class Finding(NamedTuple):
    supported: bool | None  # None: it could not be found out
    detail: str
    remedy: str = ""


class Diagnosis(NamedTuple):
    """For `pane doctor`: the engine's own checks by name, and its advice."""

    reading: Mapping[str, Callable[[EngineClient], Awaitable[Finding]]]
    if_too_old: str
    if_no_tool_parser: str
    if_no_cache_count: str
    if_no_cache: str
    if_ids_are_ignored: str
    if_template_fails: str


class Misread(NamedTuple):
    """In which replies the model's new reasoning would pass for content."""

    streamed: bool = False
    unstreamed: bool = False


class Renderer(Protocol):
    """From messages to token ids, and from ids to a prompt: all that exact tokens need."""

    render_path: str  # the route behind `render`, for messages that name it

    def why_ids_do_not_apply(self, request: Request) -> str | None:
        """Why this request's prompt cannot be given as ids, if it cannot."""

    def prompt_key(self, request: Request, id_text: Sequence[bytes | memoryview]) -> tuple[bytes, slice]:
        """The encoded key that gives the prompt as ids, and where the ids' text lies in it."""

    async def why_ids_are_ignored(self, ids: list[int], messages: list[Json]) -> str | None:
        """Tries whether the engine takes `ids` in place of `messages`. Runs the model."""

    async def why_no_token_route(self, ids: list[int], messages: list[Json]) -> str | None:
        """Tries a `TokenTurn` on `ids`. Runs the model."""

    async def misreads_kept_reasoning(self, ids: list[int], at: int, template_arguments: Json) -> Misread:
        """Puts a thought into the prompt `ids` at `at`, and sees whether that misleads the parser. Runs the model."""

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

    async def image_token(self) -> int | None:
        """The id that the token route expands to an image's tokens, if a trial proves one. Runs the model."""

    async def render_with_images(
        self, messages: Sequence[Any], template_arguments: Json, tools: Any
    ) -> Rendered:
        """As `render`, with the range of each image. Only for a worker whose `image_token` is known."""

    async def chat_prompt(self, body: Json) -> list[int]:
        """The prompt that the chat route really builds from this request's messages. Runs the model."""


class TokenScorer(Protocol):
    """Runs the model on given ids."""

    probes_logprobs_mode: bool  # if not, only the server's flags say what its logprobs include

    async def warm(self, model: str | None, ids_json: bytes, salt_keys: Json) -> None:
        """Fills the prefix cache."""

    async def score(self, model: str | None, ids: list[int], timeout_s: float) -> list[float | None]:
        """Position i describes token i, and is None where the worker gave nothing. No cached state is used.

        Raises NotANumber if the model computes NaN.
        """

    async def logprobs_mode(self) -> str | None:
        """What the sampler's logprobs include, if a probe shows it."""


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
    # Whether the base model answers a request for an unknown model, in a reply that keeps the unknown name.
    echoes_any_model: ClassVar[bool]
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

    def capture(self, head: RequestHead, choices: int, limits: TokenLimits, wanted: Wanted) -> Capture: ...

    def needs_token_route(self, head: RequestHead, recording: Recording) -> bool:
        """Whether only the token route gives these signals. Raises ValueError, naming the cause, if no route does."""

    def may_continue(self, head: RequestHead, recording: Recording) -> bool:
        """Whether a `TokenTurn` could go on with this request after a cut. It checks the sampling keys itself."""

    @staticmethod  # a helper process may run it
    def progress_in(chat_stream: bytes) -> PartialTurn | None: ...

    def token_turn(self, order: TokenOrder) -> TokenTurn:
        """Only for a worker whose renderer has shown that it has such a route."""

    def adapt_request(self, translated_body: bytes) -> bytes:
        """A chat request that a dialect has written, as this engine reads it."""

    def prefill_keys(self) -> Json:
        """What makes the model go on with the last message, which is the assistant's."""

    def has_own_prompt_ids(self, head: RequestHead) -> bool:
        """Whether the harness gives ids that the engine takes in place of the messages."""

    def own_salt(self, keys: Mapping[str, Any]) -> str | None:
        """The cache salt among a request's keys."""

    def salt_keys(self, own_salt: str | None, worker_salt: str | None) -> Json:
        """The keys that salt the cache with both the harness's salt and the worker's."""

    def reword_overflow(self, error_body: bytes) -> bytes:
        """An error, with an overlong prompt described in the words that harnesses compact on."""

    def limit_leaves_no_room(self, error_body: bytes) -> bool:
        """Whether the request was refused because its prompt and its `max_tokens` do not fit together."""

    # A turn, in the recorder.

    @staticmethod  # a helper process may run it
    def read_reply(
        raw: bytes, request: Request, limits: TokenLimits, *, streamed: bool, with_signals: bool = False
    ) -> Reply:
        """Raises ValueError if the bytes are not a reply. A stream may stop anywhere."""
