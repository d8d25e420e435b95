"""vLLM as an `Engine`."""

import contextlib
from collections.abc import Mapping
from typing import Any, ClassVar

import xxhash

from gateway.engines.client import EngineClient
from gateway.engines.key_table import KeyTable
from gateway.engines.protocol import (
    Capture,
    Diagnosis,
    Json,
    Monitor,
    PartialTurn,
    Rejected,
    Renderer,
    TokenOrder,
    TokenScorer,
    TokenTurn,
    Wanted,
    WeightControl,
)
from gateway.engines.reply import Ending, Reply, TokenLimits
from gateway.engines.request import Request, RequestHead, is_true
from gateway.engines.signals import Recording
from gateway.engines.values import as_bool
from gateway.engines.vllm.capture import add_signal_keys, capture_keys
from gateway.engines.vllm.chat_reader import VllmChatReader, limit_leaves_no_room, reword_overflow
from gateway.engines.vllm.diagnosis import DIAGNOSIS
from gateway.engines.vllm.finish import ENDINGS
from gateway.engines.vllm.forced import forced_ranges
from gateway.engines.vllm.generated import Generated
from gateway.engines.vllm.keys import KEYS, has_own_prompt_ids
from gateway.engines.vllm.rendering import VllmRenderer
from gateway.engines.vllm.reply import read_reply, read_spellings
from gateway.engines.vllm.reply_filter import ServerId, VllmReplyFilter
from gateway.engines.vllm.report import VllmMonitor
from gateway.engines.vllm.scoring import VllmScorer
from gateway.engines.vllm.signals import read_signals
from gateway.engines.vllm.token_turn import VllmTokenTurn
from gateway.engines.vllm.weights import VllmWeights
from gateway.http.pool import Headers, UpstreamError

_MAX_SALT_CHARS = 128  # vLLM's limit


class Vllm:
    name: ClassVar[str] = "vllm"
    keys: ClassVar[KeyTable] = KEYS
    endings: ClassVar[Mapping[str, Ending]] = ENDINGS
    diagnosis: ClassVar[Diagnosis] = DIAGNOSIS
    echoes_any_model: ClassVar[bool] = False

    def __init__(self, client: EngineClient) -> None:
        self.client = client
        self.scorer: TokenScorer = VllmScorer(client)
        self.monitor: Monitor = VllmMonitor(client)
        self.weights: WeightControl = VllmWeights(client)
        self._server_id = ServerId()

    def renderer(self, model: str | None) -> Renderer:
        return VllmRenderer(self.client, model)

    @staticmethod
    def rank_headers(rank: int) -> Headers:
        return [(b"x-data-parallel-rank", b"%d" % rank)]

    def capture(self, head: RequestHead, choices: int, limits: TokenLimits, wanted: Wanted) -> Capture:
        unstreamed = head.stream and (wanted.unstreamed or wanted.recording.routed_experts)
        keys, asked = capture_keys(head, unstreamed=unstreamed)
        experts_from = add_signal_keys(keys, asked, head, wanted) if wanted.recording else 0
        shown = VllmReplyFilter(asked, choices, self._server_id)
        return Capture(keys, shown, VllmChatReader(limits), unstreamed, experts_from)

    def needs_token_route(self, head: RequestHead, recording: Recording) -> bool:
        # The chat route gives ids for the top logprobs only by writing every token as an id. A harness that
        # has asked for logprobs itself would see that.
        own_logprobs = head.keys.get("logprobs")
        shows_logprobs = is_true(own_logprobs) if head.route == "chat" else own_logprobs is not None
        is_needed = recording.sampling_mask or bool(recording.top_logprobs and shows_logprobs)
        if is_needed and head.route != "chat":
            raise ValueError(
                "vLLM gives no masks on the completions route, nor top logprobs beside the harness's own"
            )
        return is_needed

    def may_continue(self, head: RequestHead, recording: Recording) -> bool:
        # A cut turn has no routed experts, since they come with the last token. And a harness that asked for
        # ids or logprobs would miss those from before the cut.
        reads_tokens = any(is_true(head.keys.get(name)) for name in ("logprobs", "return_token_ids", "echo"))
        hides_reasoning = as_bool(head.keys.get("include_reasoning")) is False
        return head.route == "chat" and not (recording.routed_experts or reads_tokens or hides_reasoning)

    @staticmethod
    def progress_in(chat_stream: bytes) -> PartialTurn | None:
        generated = Generated()
        with contextlib.suppress(Rejected, UpstreamError):  # the tokens before an error stand
            generated.feed(chat_stream)
        return generated.as_begun(bytes(generated.echoed_prompt or b"")[1:-1])

    def token_turn(self, order: TokenOrder) -> TokenTurn:
        return VllmTokenTurn(self.client.api_path, order)

    def adapt_request(self, translated_body: bytes) -> bytes:
        return translated_body

    def prefill_keys(self) -> Json:
        return {"continue_final_message": True, "add_generation_prompt": False}

    def has_own_prompt_ids(self, head: RequestHead) -> bool:
        return head.route == "chat" and has_own_prompt_ids(head.keys)

    def own_salt(self, keys: Mapping[str, Any]) -> str | None:
        salt = keys.get("cache_salt")
        return salt if isinstance(salt, str) else None

    def salt_keys(self, own_salt: str | None, worker_salt: str | None) -> Json:
        salt = ".".join(filter(None, (own_salt, worker_salt)))
        if worker_salt and len(salt) > _MAX_SALT_CHARS:
            salt = f"{xxhash.xxh3_128_hexdigest(salt.encode())}.{worker_salt}"
        return {"cache_salt": salt} if salt else {}

    def reword_overflow(self, error_body: bytes) -> bytes:
        return reword_overflow(error_body)

    def limit_leaves_no_room(self, error_body: bytes) -> bool:
        return limit_leaves_no_room(error_body)

    @staticmethod
    def read_reply(
        raw: bytes, request: Request, limits: TokenLimits, *, streamed: bool, with_signals: bool = False
    ) -> Reply:
        echo = not request.messages and bool(request.options.get("echo"))
        reply = read_reply(raw, limits, streamed=streamed, echo=echo)
        if with_signals:
            read_signals(reply, raw, streamed=streamed)
        budget = request.options.get("thinking_token_budget")
        if isinstance(budget, int) and budget >= 0:
            for index, spellings in read_spellings(raw, streamed=streamed).items():
                if len(spellings) == len(reply.choices[index].token_ids):
                    reply.choices[index].forced = forced_ranges(spellings, budget)
        return reply
