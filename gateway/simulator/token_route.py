"""vLLM's token route: render, generate and derender."""

import secrets
import time
from typing import Any

import msgspec

from gateway.simulator import prompts
from gateway.simulator.engine import SimulatedChoice
from gateway.simulator.images import images_in
from gateway.simulator.options import Options
from gateway.simulator.policy import Step
from gateway.simulator.protocol import GenerationRequest, Json, StreamOptions, parse
from gateway.simulator.replies import SimulatedReply, parsed_message
from gateway.simulator.signals import MAX_RIVALS, likeliest
from gateway.simulator.tokenizer import Tokenizer

GENERATE_PATH = "/inference/v1/generate"
_SAMPLING_KEYS = """n seed temperature top_k stop_token_ids include_stop_str_in_output ignore_eos skip_special_tokens
    allowed_token_ids thinking_token_budget""".split()
_IGNORED_SAMPLING_KEYS = ("presence_penalty", "frequency_penalty", "min_tokens", "structured_outputs")
# A real model reads its tools in the prompt. The simulated one is handed them, and its script.
_HANDED_TO_MODEL = ("tools", "tool_choice", "sim")
_DEFAULT_LIMIT = 16


class _Generate(msgspec.Struct):
    token_ids: list[int]
    sampling_params: Json
    model: str | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    return_token_ids: bool | None = False
    content_parts: list[Json] | None = None


class _Entry(msgspec.Struct):
    token_id: int
    logprob: float
    top_logprobs: "list[_Entry]" = []


class _Logprobs(msgspec.Struct):
    content: list[_Entry]


class _Choice(msgspec.Struct):
    index: int
    token_ids: list[int]
    logprobs: _Logprobs | None = None
    finish_reason: str | None = "stop"


class _Generated(msgspec.Struct):
    choices: list[_Choice]
    request_id: str = ""


class _Derender(msgspec.Struct):
    model: str
    generate_response: _Generated
    prompt_tokens: int = 0
    chat_request: GenerationRequest | None = None


def render(options: Options, tokenizer: Tokenizer, body: bytes) -> Json:
    call = parse(body, GenerationRequest)
    prompts.check_call(options, call, chat=True)
    ids = prompts.chat_prompt(options, tokenizer, call)
    params = {key: value for key in _SAMPLING_KEYS if (value := getattr(call, key)) is not None}
    params |= {key: value for key, value in parse(body, Json).items() if key in _IGNORED_SAMPLING_KEYS}
    params["stop"] = [call.stop] if isinstance(call.stop, str) else call.stop or []
    room = options.max_model_len - len(ids)
    if (limit := min(call.token_limit or room, room)) != _DEFAULT_LIMIT:  # vLLM leaves defaults out
        params["max_tokens"] = limit
    if call.logprobs:
        params["logprobs"] = call.top_logprobs or 0
    params["extra_args"] = {key: getattr(call, key) for key in _HANDED_TO_MODEL}
    return {
        "request_id": f"chatcmpl-{secrets.token_hex(8)}",
        "token_ids": ids,
        "features": _features(ids),
        "sampling_params": params,
        "model": call.model,
        "stream": bool(call.stream),
        "stream_options": call.stream_options,
        "cache_salt": call.cache_salt,
        "priority": 0,
    }


def _features(prompt: list[int]) -> Json | None:
    if not (images := images_in(prompt)):
        return None
    ranges = [{"offset": image.offset, "length": image.length} for image in images]
    return {"mm_hashes": {"image": [image.sha256 for image in images]}, "mm_placeholders": {"image": ranges}}


def read_generate(body: bytes) -> GenerationRequest:
    fields: dict[str, Any] = msgspec.to_builtins(parse(body, _Generate))
    params = fields.pop("sampling_params")
    fields |= {"prompt": fields.pop("token_ids"), "return_weight_versions": True}
    return parse(msgspec.json.encode(params | (params.get("extra_args") or {}) | fields), GenerationRequest)


class GenerateReply(SimulatedReply):
    id_prefix = "generate-tokens"

    def whole(self) -> Json:
        head = {
            "request_id": self.id,
            "model": self.call.model,
            "created": self.created,
            "usage": self._usage(),
        }
        choices = [self._entry(choice, 0) for choice in self.choices.values()]
        return head | {"prompt_token_ids": self._echo(), "output_mode": "tokens", "choices": choices}

    def _events_from(self, choice: SimulatedChoice, start: int) -> list[Json]:
        event = self._chunk([self._entry(choice, start)], None)
        return [event | {"prompt_token_ids": self._echo()} if self.shows_ids and not start else event]

    def usage_event(self) -> Json:
        return self._chunk([], self._usage())

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        return {"request_id": self.id, "usage": usage, "output_mode": "tokens", "choices": choices}

    def _echo(self) -> list[int] | None:
        return self.generation.prompts[0] if self.shows_ids else None

    def _entry(self, choice: SimulatedChoice, start: int) -> Json:
        reported, last = self._reported(choice, start), choice.steps[-1]
        entries = [self._ranked(step, logprob) for step, logprob in reported]
        masks = [sorted(token for token, _ in step.mask) for step, _ in reported if step.mask]
        shows_logprobs = self.call.logprobs is not None and self.fault != "no_logprobs"
        return {
            "index": choice.index,
            "finish_reason": last.finish_reason,
            "stop_reason": last.stop_reason,
            "token_ids": None if self.fault == "no_ids" else [step.token for step, _ in reported],
            "routed_experts": self._experts(choice),
            "sampling_mask": masks or None,
            "weight_versions": choice.weight_versions if last.finish_reason else None,
            "logprobs": {"content": entries} if shows_logprobs else None,
        }

    def _ranked(self, step: Step, logprob: float | None) -> Json:
        ranks = {token: rank for rank, (token, _) in enumerate(likeliest(step.candidates, MAX_RIVALS + 1), 1)}
        listed = [
            {"token_id": token, "logprob": value, "rank": ranks.get(token or 0, 1)}
            for token, value in self._listed(step, logprob, self.call.top_count)
        ]
        return listed[0] | {"top_logprobs": listed}


def derender(options: Options, tokenizer: Tokenizer, body: bytes) -> Json:
    asked = parse(body, _Derender)
    prompts.check_model(options, asked.model)
    response = asked.generate_response
    choices = [_derendered(tokenizer, choice, asked.chat_request) for choice in response.choices]
    sampled = sum(len(choice.token_ids) for choice in response.choices)
    usage = {"prompt_tokens": asked.prompt_tokens, "total_tokens": asked.prompt_tokens + sampled}
    head = {"id": response.request_id, "object": "chat.completion", "created": int(time.time())}
    return head | {"model": asked.model, "choices": choices, "usage": usage | {"completion_tokens": sampled}}


def _derendered(tokenizer: Tokenizer, choice: _Choice, call: GenerationRequest | None) -> Json:
    ids = prompts.checked_ids(tokenizer, choice.token_ids)
    message: Json
    if call is None:
        text = tokenizer.decode(id_ for id_ in ids if id_ not in tokenizer.hidden_ids)
        message = {"role": "assistant", "content": text}
    else:  # the parsers are shown every token, even the one that ended the turn
        message = parsed_message(tokenizer.decode(ids), call, lambda _: secrets.token_hex(8))
    entries = [
        _spelled(tokenizer, entry)
        | {"top_logprobs": [_spelled(tokenizer, each) for each in entry.top_logprobs]}
        for entry in (choice.logprobs.content if choice.logprobs else ())
    ]
    return {
        "index": choice.index,
        "message": message,
        "logprobs": choice.logprobs and {"content": entries},
        "finish_reason": choice.finish_reason,
        "stop_reason": None,
        "token_ids": ids,
        "routed_experts": None,
    }


def _spelled(tokenizer: Tokenizer, entry: _Entry) -> Json:
    token = tokenizer.decode(prompts.checked_ids(tokenizer, [entry.token_id]))
    return {"token": token, "logprob": entry.logprob, "bytes": list(token.encode())}
