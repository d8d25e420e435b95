"""Writing what the token route has sampled as a reply of the chat route: once for the harness, once for the record."""

import re
import time
from collections.abc import Awaitable, Callable

import msgspec

from gateway.dialects.restream import extending
from gateway.engines.protocol import Answered, Json, TokenOrder, Unfit
from gateway.engines.request import is_true
from gateway.engines.values import as_int
from gateway.engines.vllm.generated import Generated

_TEXT_KEYS = ("content", "reasoning")
_OPENING_MARK = re.compile(r"<[^<>\s]+>|\[[A-Z]+\]")  # such as <think> or [THINK]


class Derendered(msgspec.Struct):
    """One choice, after the engine has turned its ids into text."""

    message: Json
    logprobs: Json | None = None


class ChatReplyWriter:
    def __init__(
        self, order: TokenOrder, params: Json, derender: Callable[[Json], Awaitable[Derendered]]
    ) -> None:
        self._asked = order.head.keys | order.keys
        self._shown = order.shown
        self._params = params
        self._derender = derender

    async def write(
        self,
        choices: list[Generated],
        request_id: str,
        model: str | None,
        prompt: bytes,
        image_ranges: list[tuple[int, int]],
    ) -> Answered:
        shown, recorded = [], []
        for index, sampled in enumerate(choices):
            choice = await self._choice(index, sampled)
            recorded.append(choice | await self._for_record(sampled))
            shown.append(choice | await self._for_harness(sampled))
        head = {"id": request_id, "object": "chat.completion", "created": int(time.time()), "model": model}
        # This route runs the ids that it is given. Where it does not echo them, the usage confirms their number.
        prompt_ids = choices[0].echoed_prompt or msgspec.Raw(b"[%s]" % prompt)
        tail = {"usage": _usage(choices), "prompt_token_ids": prompt_ids}
        body = head | {"choices": shown} | tail
        record = head | {"choices": recorded, "image_ranges": image_ranges} | tail
        return Answered(200, msgspec.json.encode(body), msgspec.json.encode(record))

    async def _choice(self, index: int, sampled: Generated) -> Json:
        message = self._after_shown(await self._message(sampled), sampled)
        chose_to_call = message.get("tool_calls") and not isinstance(self._asked.get("tool_choice"), dict)
        ended_with_call = chose_to_call and sampled.finish_reason == "stop"
        return {
            "index": index,
            "message": message,
            "logprobs": None,
            "finish_reason": "tool_calls" if ended_with_call else sampled.finish_reason,
            "stop_reason": sampled.stop_reason,
            "token_ids": sampled.token_ids,
        }

    async def _for_record(self, sampled: Generated) -> Json:
        return {
            "logprobs": {"content": await self._recorded_logprobs(sampled)},
            "weight_versions": sampled.weight_versions,
            "routed_experts": sampled.routed_experts,
            "sampling_mask": sampled.sampling_mask or None,
        }

    async def _for_harness(self, sampled: Generated) -> Json:
        """What the harness has asked to see besides the message."""
        keys: Json = {}
        if is_true(self._asked.get("logprobs")) and sampled.token_ids:
            keys["logprobs"] = await self._spelled_logprobs(sampled)
        if self._asked.get("routed_experts_prompt_start") is not None:
            keys["routed_experts"] = sampled.routed_experts
        return keys

    def _after_shown(self, message: Json, sampled: Generated) -> Json:
        if (shown := self._shown) is None or sampled.finish_reason == "abort":
            return message
        if extended := extending(shown, message) or extending(shown, _with_leaked_mark(shown, message)):
            return extended
        if sampled.finish_reason == "length":  # a call that is cut short parses only in a stream
            return shown
        raise Unfit("the whole turn does not begin with what the harness has had of it")

    async def _message(self, sampled: Generated) -> Json:
        """Derender spells out every token, whereas the chat route leaves out the token or string that stopped it."""
        ids = sampled.token_ids
        if sampled.finish_reason == "stop":
            if self._params.get("stop") and not isinstance(sampled.stop_reason, int):
                message = await self._parse(ids)
                if stop := self._cut_at_stop(message):
                    sampled.stop_reason = stop  # older releases do not name it
                    return message
            ids = ids[:-1]
        if not ids or sampled.finish_reason == "abort":
            return {"role": "assistant", "content": ""}
        return await self._parse(ids)

    def _cut_at_stop(self, message: Json) -> str | None:
        for key in _TEXT_KEYS:
            text = message.get(key) or ""
            if found := [(text.index(stop), stop) for stop in self._params["stop"] if stop in text]:
                at, stop = min(found)
                message[key] = text[:at] + stop * bool(self._params.get("include_stop_str_in_output"))
                return str(stop)
        return None

    async def _parse(self, ids: list[int]) -> Json:
        return (await self._derender({"token_ids": ids})).message

    async def _recorded_logprobs(self, sampled: Generated) -> list[msgspec.Raw] | list[Json]:
        """The tokens that a thinking budget forces are found by their spelling, which generate does not give."""
        if self._params.get("thinking_token_budget") is None or not sampled.logprobs:
            return sampled.logprobs
        spelled = (await self._spelled_logprobs(sampled) or {}).get("content") or []
        if len(spelled) != len(sampled.logprobs):
            return sampled.logprobs
        return [
            msgspec.json.decode(entry) | {"token": named["token"]}
            for entry, named in zip(sampled.logprobs, spelled, strict=True)
        ]

    async def _spelled_logprobs(self, sampled: Generated) -> Json | None:
        choice = {"token_ids": sampled.token_ids, "logprobs": {"content": sampled.logprobs}}
        logprobs = (await self._derender(choice)).logprobs
        count = as_int(self._asked.get("top_logprobs")) or 0
        for entry in logprobs["content"] if logprobs and count >= 0 else ():
            entry["top_logprobs"] = entry["top_logprobs"][:count]
        return logprobs


def _usage(choices: list[Generated]) -> Json | None:
    usages = [each.usage for each in choices if each.usage]
    if len(usages) < len(choices):
        return None
    sampled = sum(usage.get("completion_tokens") or 0 for usage in usages)
    total = usages[0].get("prompt_tokens", 0) + sampled
    return usages[0] | {"completion_tokens": sampled, "total_tokens": total}


def _with_leaked_mark(shown: Json, message: Json) -> Json:
    """A busy vLLM joins tokens into one event, and its stream parser then leaves the opening mark in the reasoning."""
    if mark := _OPENING_MARK.match(shown.get("reasoning") or ""):
        return message | {"reasoning": mark[0] + (message.get("reasoning") or "")}
    return message
