"""The routes of the canned upstream: a request's bytes in, its reply out."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
import numpy as np

from bench.upstream import sglang, vllm
from bench.upstream.completion import Completion, Wanted
from bench.upstream.launch import MODEL, ROOMY_LIMIT, ROOMY_REPLY_TOKENS
from bench.upstream.metrics import metrics_page
from bench.upstream.template import Template, Tokens
from bench.vocabulary import Vocabulary

_MAX_MODEL_LEN = 2**21
_IDS_KEYS = {"vllm": b'"prompt_token_ids":[', "sglang": b'"input_ids":['}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _KvTransfer(msgspec.Struct):
    prompt_token_ids: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class _Request(msgspec.Struct):
    """Of duplicate keys the last wins, and "false" is read as false, as in vLLM."""

    messages: list[msgspec.Raw] = []
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    stop: Annotated[str, msgspec.Meta(max_length=100_000)] | list[str] | None = None
    n: int | None = None
    top_logprobs: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | None = None
    return_token_ids: bool | None = None
    kv_transfer_params: _KvTransfer | None = None
    return_input_ids_in_sglext: bool | None = None
    input_ids: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    prompt: str | list[int] | None = None
    return_token_strs: bool | None = None
    tokens: list[int] = []

    @property
    def given_ids(self) -> bytes:
        return bytes(self.kv_transfer_params.prompt_token_ids if self.kv_transfer_params else self.input_ids)


@dataclass
class Stream:
    events: list[bytes]
    token_count: int
    # When each token's event was written, by the machine's monotonic clock.
    sent_at: list[float] = field(default_factory=list)


class Engine:
    def __init__(
        self, vocabulary: Vocabulary, model: str = MODEL, kv_tokens: int = 0, name: str = "vllm"
    ) -> None:
        self._name = name
        self._model = model
        self._metrics = metrics_page(kv_tokens) if kv_tokens else None
        self._calls: Counter[str] = Counter()
        self._sick = False
        self._vocabulary = vocabulary
        self._template = Template(self._vocabulary)
        self._sent_at: dict[str, list[float]] = {}

    def answer(
        self, path: str, body: bytes, always_capture: bool, may_fall_sick: bool = False
    ) -> tuple[int, bytes | Stream]:
        if not path.startswith("/bench/"):
            self._calls[path] += 1
        if self._sick and may_fall_sick and path.endswith("/completions"):
            return 503, _error(503, "ServiceUnavailableError", "The engine is not available.")
        try:
            request = _read(body or b"{}", _IDS_KEYS[self._name])
            if path == "/v1/chat/completions":
                return 200, self._chat(request, always_capture)
            return 200, self._other(path, request)
        except msgspec.DecodeError as error:
            return 400, _error(400, "BadRequestError", str(error))
        except LookupError as error:
            return 404, _error(404, "NotFoundError", str(error))

    def _chat(self, request: _Request, always_capture: bool) -> bytes | Stream:
        limit = request.max_completion_tokens or request.max_tokens or 64
        length = ROOMY_REPLY_TOKENS if limit == ROOMY_LIMIT else limit
        tool = request.tools[0]["function"]["name"] if request.tools else None
        completion = Completion(self._vocabulary, self._model, self._prompt(request), length, tool)
        wanted = Wanted(
            ids=always_capture or bool(request.return_token_ids or request.return_input_ids_in_sglext),
            logprobs=always_capture or bool(request.logprobs),
            usage=always_capture or bool(request.stream_options and request.stream_options.include_usage),
            choices=request.n or 1,
            alternatives=request.top_logprobs or 0,
        )
        if not request.stream:
            return (sglang.whole if self._name == "sglang" else vllm.whole)(completion, wanted)
        events = (sglang.events if self._name == "sglang" else vllm.events)(completion, wanted)
        stream = Stream(events, token_count=len(completion.ids))
        self._sent_at[completion.id] = stream.sent_at
        return stream

    def _prompt(self, request: _Request) -> Tokens:
        if (given := request.given_ids).startswith(b"["):
            listed = given[1:-1].replace(b" ", b"")
            return Tokens(listed, int(np.count_nonzero(np.frombuffer(listed, np.uint8) == ord(","))) + 1)
        return self._template.render(request.messages, request.tools, request.add_generation_prompt)

    def _other(self, path: str, request: _Request) -> bytes:
        reply: object
        match path:
            case "/health":
                return b""
            case "/v1/models":
                card = {
                    "id": self._model,
                    "object": "model",
                    "created": 0,
                    "owned_by": self._name,
                    "root": self._model,
                }
                reply = {"object": "list", "data": [{**card, "max_model_len": _MAX_MODEL_LEN}]}
            case "/metrics" if self._metrics:
                return self._metrics
            case "/weight_info":
                reply = {"weight_version": "default"}
            case "/v1/completions" if isinstance(request.prompt, list):
                scores = [{token: {"logprob": -(token % 97 + 1) / 16}} for token in request.prompt[1:]]
                reply = {"choices": [{"index": 0, "text": "", "prompt_logprobs": [None, *scores]}]}
            case "/model_info" if self._name == "sglang":
                reply = sglang.MODEL_INFO
            case "/generate" if self._name == "sglang":
                reply = sglang.scores(msgspec.json.decode(request.given_ids))
            case "/tokenize":
                reply = self._tokenize(request)
            case "/detokenize":
                reply = {
                    "text" if self._name == "sglang" else "prompt": self._vocabulary.decode(request.tokens)
                }
            case "/reset_prefix_cache":
                self._template.forget()
                self._sent_at.clear()
                reply = {"success": True}
            case "/bench/sent_at":
                reply = self._sent_at
            case "/bench/calls":
                reply = self._calls
            case "/bench/fall_sick" | "/bench/recover":
                reply = self._sick = path == "/bench/fall_sick"
            case _:
                raise LookupError(f"The canned upstream does not serve {path}.")
        return msgspec.json.encode(reply)

    def _tokenize(self, request: _Request) -> dict[str, object]:
        if isinstance(request.prompt, str):
            ids = self._vocabulary.encode(request.prompt)
        else:
            rendered = self._template.render(request.messages, request.tools, request.add_generation_prompt)
            ids = msgspec.json.decode(b"[%b]" % rendered.listed)
        pieces = [self._vocabulary.pieces[i] for i in ids] if request.return_token_strs else None
        return {"count": len(ids), "max_model_len": _MAX_MODEL_LEN, "tokens": ids, "token_strs": pieces}


def _read(body: bytes, ids_key: bytes) -> _Request:
    """Cuts given prompt ids out first, as even skipping 100k numbers costs the decoder a millisecond."""
    if (key := body.find(ids_key)) >= 0:
        start = key + len(ids_key)
        end = body.find(b"]", start)
        request = msgspec.json.decode(body[:start] + body[end:], type=_Request, strict=False)
        if request.given_ids == b"[]":
            request.kv_transfer_params = None
            request.input_ids = msgspec.Raw(memoryview(body)[start - 1 : end + 1])
            return request
    return msgspec.json.decode(body, type=_Request, strict=False)


def _error(code: int, kind: str, message: str) -> bytes:
    return msgspec.json.encode({"error": {"message": message, "type": kind, "param": None, "code": code}})
