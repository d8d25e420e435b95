"""SGLang as an `Engine`."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from gateway.engines.client import EngineClient
from gateway.engines.key_table import KeyTable
from gateway.engines.protocol import (
    Capture,
    Diagnosis,
    Json,
    Monitor,
    PartialTurn,
    Renderer,
    TokenOrder,
    TokenScorer,
    TokenTurn,
    Wanted,
    WeightControl,
)
from gateway.engines.reply import Ending, Reply, TokenLimits
from gateway.engines.request import Request, RequestHead
from gateway.engines.sglang.capture import add_signal_keys, capture_keys
from gateway.engines.sglang.chat_reader import SglangChatReader, limit_leaves_no_room, reword_overflow
from gateway.engines.sglang.diagnosis import DIAGNOSIS
from gateway.engines.sglang.keys import KEYS
from gateway.engines.sglang.rendering import SglangRenderer
from gateway.engines.sglang.reply import ENDINGS, read_reply
from gateway.engines.sglang.reply_filter import SglangReplyFilter
from gateway.engines.sglang.report import SglangMonitor
from gateway.engines.sglang.scoring import SglangScorer
from gateway.engines.sglang.signals import read_signals
from gateway.engines.sglang.weights import SglangWeights
from gateway.engines.signals import Recording
from gateway.http.pool import Headers

_REASONING, _REASONING_CONTENT = b',"reasoning":"', b',"reasoning_content":"'


class Sglang:
    name: ClassVar[str] = "sglang"
    keys: ClassVar[KeyTable] = KEYS
    endings: ClassVar[Mapping[str, Ending]] = ENDINGS
    diagnosis: ClassVar[Diagnosis] = DIAGNOSIS
    echoes_any_model: ClassVar[bool] = True

    def __init__(self, client: EngineClient) -> None:
        self.client = client
        self.scorer: TokenScorer = SglangScorer(client)
        self.monitor: Monitor = SglangMonitor(client)
        self.weights: WeightControl = SglangWeights(client)

    def renderer(self, model: str | None) -> Renderer:
        return SglangRenderer(self.client)

    @staticmethod
    def rank_headers(rank: int) -> Headers:
        return [(b"x-data-parallel-rank", b"%d" % rank)]

    def capture(self, head: RequestHead, choices: int, limits: TokenLimits, wanted: Wanted) -> Capture:
        unstreamed = head.stream and (wanted.unstreamed or wanted.version_spans or bool(wanted.recording))
        keys, asked = capture_keys(head, wanted, unstreamed=unstreamed)
        experts_from = add_signal_keys(keys, asked, head, wanted) if wanted.recording else 0
        return Capture(keys, SglangReplyFilter(asked, choices), SglangChatReader(), unstreamed, experts_from)

    def needs_token_route(self, head: RequestHead, recording: Recording) -> bool:
        if head.route != "chat" and (recording.sampling_mask or recording.top_logprobs):
            raise ValueError("SGLang gives masks, and top logprobs by id, only on the chat route")
        if recording.routed_experts and not recording.experts_per_token:
            raise ValueError(
                "SGLang does not say how many experts a token goes through, so record routed_experts=K"
            )
        return False

    def may_continue(self, head: RequestHead, recording: Recording) -> bool:
        return False  # a stream that is cut has given no ids

    @staticmethod
    def progress_in(chat_stream: bytes) -> PartialTurn | None:
        return None

    def token_turn(self, order: TokenOrder) -> TokenTurn:
        raise NotImplementedError

    def adapt_request(self, translated_body: bytes) -> bytes:
        """SGLang shows a message's reasoning to the template only under its older name."""
        if _REASONING not in translated_body:
            return translated_body
        fields = msgspec.json.decode(translated_body, type=dict[str, msgspec.Raw])
        fields["messages"] = msgspec.Raw(bytes(fields["messages"]).replace(_REASONING, _REASONING_CONTENT))
        return msgspec.json.encode(fields)

    def prefill_keys(self) -> Json:
        return {"continue_final_message": True}

    def has_own_prompt_ids(self, head: RequestHead) -> bool:
        return head.route == "chat" and head.keys.get("input_ids") is not None

    def own_salt(self, keys: Mapping[str, Any]) -> str | None:
        salt = keys.get("cache_salt")
        return salt if isinstance(salt, str) else None

    def salt_keys(self, own_salt: str | None, worker_salt: str | None) -> Json:
        salt = ".".join(filter(None, (own_salt, worker_salt)))
        return {"cache_salt": salt} if salt else {}

    def reword_overflow(self, error_body: bytes) -> bytes:
        return reword_overflow(error_body)

    def limit_leaves_no_room(self, error_body: bytes) -> bool:
        return limit_leaves_no_room(error_body)

    @staticmethod
    def read_reply(
        raw: bytes, request: Request, limits: TokenLimits, *, streamed: bool, with_signals: bool = False
    ) -> Reply:
        is_chat = bool(request.messages)
        echo = not is_chat and bool(request.options.get("echo"))
        reply = read_reply(raw, is_chat=is_chat, streamed=streamed, echo=echo)
        if with_signals and not streamed:
            read_signals(reply, raw)
        return reply
