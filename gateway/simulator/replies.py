"""vLLM's reply bodies and stream events, key for key, with the faults that spoil their contents."""

import base64
import io
import secrets
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gateway.simulator.engine import Generation, SimulatedChoice, SimulatedEngine
from gateway.simulator.parsers import StreamParser, split_reasoning, split_tool_calls, starts_in_thought
from gateway.simulator.policy import Scorer, Step
from gateway.simulator.protocol import GenerationRequest, Json
from gateway.simulator.signals import MISSING_LOGPROB, Candidate, likeliest, routed_experts

VERSION = "0.32.0"
_FINGERPRINT = {"system_fingerprint": f"vllm-{VERSION}-simulated"}
_TRAILER = {"kv_transfer_params": None, "ec_transfer_params": None, "metrics": None}
_BAD_LOGPROBS = {"floored_logprob": MISSING_LOGPROB, "null_logprob": None, "positive_logprob": 0.5}

Reported = list[tuple[Step, float | None]]


def parsed_message(text: str, call: GenerationRequest, call_id: Callable[[int], str]) -> Json:
    reasoning, content = split_reasoning(text)
    content, functions = split_tool_calls(content) if content and call.uses_tools else (content, [])
    message: Json = {"role": "assistant", "content": content}
    message |= dict.fromkeys(("refusal", "annotations", "audio", "function_call"))
    if functions:
        message["tool_calls"] = [
            {"id": call_id(at), "type": "function", "function": function}
            for at, function in enumerate(functions)
        ]
    return message | {"reasoning": reasoning if call.include_reasoning else None}


class SimulatedReply:
    """What chat and text completions share."""

    id_prefix: str
    event_object: str

    def __init__(self, engine: SimulatedEngine, generation: Generation, request_id: str | None) -> None:
        self.generation, self.call, self.fault = generation, generation.call, generation.script.fault
        self.tokenizer, self.options = engine.tokenizer, engine.options
        self.id = f"{self.id_prefix}-{request_id or secrets.token_hex(8)}"
        self.created = int(time.time())
        self.shows_ids = bool(self.call.return_token_ids) and self.fault != "no_ids"
        self.shows_usage = bool(self.call.stream_options and self.call.stream_options.include_usage)
        missing = min(1, len(generation.choices) - 1) if self.fault == "missing_choice" else None
        self.choices = {choice.index: choice for choice in generation.choices if choice.index != missing}
        self._sent = dict.fromkeys(self.choices, 0)  # steps, by choice

    def whole(self) -> Json:
        raise NotImplementedError

    def events(self, choice: SimulatedChoice) -> list[Json]:
        """The events that are due now that `choice` has taken a step. The first and the last never wait."""
        start, end = self._sent[choice.index], len(choice.steps)
        if start and not choice.finish_reason and end - start < (self.call.stream_interval or 1):
            return []
        self._sent[choice.index] = end
        return self._events_from(choice, start)

    def _events_from(self, choice: SimulatedChoice, start: int) -> list[Json]:
        raise NotImplementedError

    def closing_events(self) -> list[Json]:
        return [self.usage_event()] if self.shows_usage else []

    def usage_event(self) -> Json:
        return self._head(self.event_object, []) | {"usage": self._usage()} | _FINGERPRINT

    def _head(self, kind: str, choices: list[Json]) -> Json:
        named = self.generation.call.model
        model = named if self.options.adapter_path(named) else self.options.model
        return {"id": self.id, "object": kind, "created": self.created, "model": model, "choices": choices}

    def _event(self, choice: SimulatedChoice, entry: Json) -> Json:
        transfer = {"kv_transfer_params": None} if self.options.events_name_transfer else {}
        if not choice.finish_reason:
            return self._head(self.event_object, [entry]) | transfer
        event = self._head(self.event_object, [entry | self._weight_versions(choice)]) | transfer
        return event if self.shows_usage else event | _FINGERPRINT

    def _body(self, kind: str, choices: list[Json]) -> Json:
        usage: Json = self._usage() | {"completion_tokens_details": None}
        usage["prompt_tokens_details"]["multimodal_tokens"] = None
        return self._head(kind, choices) | {"service_tier": None} | _FINGERPRINT | {"usage": usage}

    def _usage(self) -> Json:
        prompt = sum(map(len, self.generation.prompts))
        completion = sum(len(choice.token_ids) for choice in self.generation.choices)
        return {
            "prompt_tokens": prompt,
            "total_tokens": prompt + completion,
            "completion_tokens": completion,
            "prompt_tokens_details": self._cache_details(),
        }

    def _cache_details(self) -> Json:
        return {"cached_tokens": self.generation.cached_tokens}

    def _weight_versions(self, choice: SimulatedChoice) -> Json:
        shown = self.options.return_weight_versions and self.call.return_weight_versions
        return {"weight_versions": choice.weight_versions} if shown else {}

    def _reported(self, choice: SimulatedChoice, start: int) -> Reported:
        """The tokens from `start` on, with their logprobs, as the fault leaves them."""
        end = self.generation.script.after if self.fault == "drop_ids" else None
        spoiled = min(1, len(choice.plan) - 1)
        return [
            (step, _BAD_LOGPROBS.get(self.fault or "", step.logprob) if at == spoiled else step.logprob)
            for at, step in enumerate(choice.steps[start:end], start)
            if step.token is not None
        ]

    def _ids(self, reported: Reported) -> list[int | None] | None:
        return [step.token for step, _ in reported] if self.shows_ids else None

    def _expert_rows(self, choice: SimulatedChoice, start: int) -> NDArray[np.uint8]:
        layers, per_token = self.options.expert_layers, self.options.experts_per_token
        return routed_experts(self.generation.weights, choice.context, layers, per_token, start)

    def _experts(self, choice: SimulatedChoice) -> str | None:
        """vLLM gives them unasked, as an .npy file."""
        if not (self.options.expert_layers and choice.finish_reason):
            return None
        file = io.BytesIO()
        np.save(file, self._expert_rows(choice, self.call.routed_experts_prompt_start))
        return base64.b64encode(file.getvalue()).decode()

    def _listed(
        self, step: Step, logprob: float | None, places: int
    ) -> list[tuple[int | None, float | None]]:
        """The sampled token takes the first place, however unlikely it is."""
        rivals: list[Candidate] = likeliest(step.candidates, self.call.top_count)
        return [(step.token, logprob), *(each for each in rivals if each[0] != step.token)][: max(places, 1)]

    def _name(self, step: Step, token: int | None) -> str:
        if self.call.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return step.spelling if token is None or token == step.token else self.tokenizer.decode([token])

    def _named(self, step: Step, token: int | None, logprob: float | None) -> Json:
        name = self._name(step, token)
        return {"token": name, "logprob": logprob, "bytes": list(name.encode())}

    def _prompt_steps(self, prompt: list[int]) -> list[Step]:
        scorer, weights = Scorer([]), self.generation.weights
        return [
            Step(token, spelling=self.tokenizer.decode([token]), logprob=scorer.score(token, weights))
            for token in prompt
        ]

    def _prompt_logprobs(self, prompt: list[int]) -> list[Json | None] | None:
        if self.call.prompt_logprobs is None:
            return None
        scored = (
            {str(step.token): {"logprob": step.logprob, "rank": 1, "decoded_token": step.spelling}}
            for step in self._prompt_steps(prompt)[1:]
        )
        return [None, *scored]


class ChatReply(SimulatedReply):
    id_prefix = "chatcmpl"
    event_object = "chat.completion.chunk"

    def __init__(self, engine: SimulatedEngine, generation: Generation, request_id: str | None) -> None:
        super().__init__(engine, generation, request_id)
        self._prompt_ids = generation.prompts[0] if self.shows_ids else None
        self.shows_ids = self.shows_ids and self.call.include_reasoning
        self._parsers: dict[int, StreamParser] = {}

    def whole(self) -> Json:
        body = self._body("chat.completion", [self._whole_choice(choice) for choice in self.choices.values()])
        body["prompt_logprobs"] = self._prompt_logprobs(self.generation.prompts[0])
        return body | {"prompt_token_ids": self._prompt_ids, "prompt_text": None} | _TRAILER

    def _events_from(self, choice: SimulatedChoice, start: int) -> list[Json]:
        events = [] if self._parsers else [self._open(each) for each in self.choices.values()]
        parser = self._parsers[choice.index]
        step, text = choice.steps[-1], "".join(step.text for step in choice.steps[start:])
        delta = parser.feed(text, final=step.finish_reason is not None)
        if not self.call.include_reasoning:
            delta.pop("reasoning", None)
        if not (delta or step.finish_reason or self.shows_ids):
            return events
        reported = self._reported(choice, start)
        entry = {"index": choice.index, "delta": delta, "logprobs": self._logprobs(reported)}
        entry |= self._ending(step, parser.calls > 0) if step.finish_reason else {"finish_reason": None}
        return [*events, self._event(choice, entry | {"token_ids": self._ids(reported)})]

    def _open(self, choice: SimulatedChoice) -> Json:
        in_thought = starts_in_thought("".join(step.text for step in choice.plan))
        self._parsers[choice.index] = StreamParser(
            self._call_id if self.call.uses_tools else None,
            in_thought,
            reads_thoughts=not self._is_misled(choice.prompt),
            leaks_mark=self.options.leaks_opening_mark,
        )
        delta = {"role": "assistant", "content": ""}
        entry = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
        prompt = {"prompt_token_ids": self._prompt_ids, "prompt_text": None}
        return self._head(self.event_object, [entry]) | prompt

    def _is_misled(self, prompt: list[int]) -> bool:
        if not self.options.parser_scans_prompt:
            return False
        text = self.tokenizer.decode(prompt)
        return text.rfind("</think>") > text.rfind("<think>")

    def _whole_choice(self, choice: SimulatedChoice) -> Json:
        message = parsed_message(choice.text, self.call, self._call_id)
        reported = self._reported(choice, 0)
        return (
            {"index": choice.index, "message": message, "logprobs": self._logprobs(reported)}
            | self._ending(choice.steps[-1], "tool_calls" in message)
            | {"token_ids": self._ids(reported), "routed_experts": self._experts(choice)}
            | self._weight_versions(choice)
        )

    def _ending(self, step: Step, called: bool) -> Json:
        # A whole reply hides the limit behind a call that the model chose to make.
        hides_limit = not self.call.stream and self.call.tool_choice != "required"
        ended = step.finish_reason == "stop" or (
            step.finish_reason in ("length", "repetition") and hides_limit
        )
        ended |= bool(self.call.stream) and self.options.streams_hide_cuts
        by_call = called and ended and not isinstance(self.call.tool_choice, dict)
        return {
            "finish_reason": "tool_calls" if by_call else step.finish_reason,
            "stop_reason": step.stop_reason,
        }

    def _call_id(self, position: int) -> str:
        return (
            f"call_{position}" if self.fault == "repeat_call_ids" else f"chatcmpl-tool-{secrets.token_hex(8)}"
        )

    def _cache_details(self) -> Json:
        return super()._cache_details() | {"created_cache_tokens": self.generation.created_cache_tokens}

    def _logprobs(self, reported: Reported) -> Json | None:
        if not self.call.logprobs or not self.call.include_reasoning or self.fault == "no_logprobs":
            return None
        places = self.call.top_logprobs or len(self.call.logprob_token_ids or ())
        entries = []
        for step, logprob in reported:
            listed = [self._named(step, *each) for each in self._listed(step, logprob, places)]
            entries.append(listed[0] | {"top_logprobs": listed if places else []})
        return {"content": entries}


class CompletionReply(SimulatedReply):
    id_prefix = "cmpl"
    event_object = "text_completion"

    def __init__(self, engine: SimulatedEngine, generation: Generation, request_id: str | None) -> None:
        super().__init__(engine, generation, request_id)
        self._text_offsets = dict.fromkeys(self.choices, 0)

    def whole(self) -> Json:
        choices = [
            self._entry(choice, 0)
            | {
                "token_ids": self._ids(self._reported(choice, 0)),
                "prompt_logprobs": self._prompt_logprobs(choice.prompt),
                "prompt_token_ids": choice.prompt if self.shows_ids else None,
                "routed_experts": self._experts(choice),
            }
            | self._weight_versions(choice)
            for choice in self.choices.values()
        ]
        return self._body("text_completion", choices) | _TRAILER

    def _events_from(self, choice: SimulatedChoice, start: int) -> list[Json]:
        entry = self._entry(choice, start)
        entry["prompt_token_ids"] = choice.prompt if self.shows_ids and start == 0 else None
        return [self._event(choice, entry | {"token_ids": self._ids(self._reported(choice, start))})]

    def _entry(self, choice: SimulatedChoice, start: int) -> Json:
        last = choice.steps[-1]
        text, reported = "".join(step.text for step in choice.steps[start:]), self._reported(choice, start)
        if self.call.token_limit == 0:
            text, reported, last = "", [], replace(last, finish_reason="length")
        if self.call.echo and start == 0:
            if not self.call.return_token_ids:
                text = self.tokenizer.decode(choice.prompt) + text
            first, *rest = self._prompt_steps(choice.prompt)
            reported = [(first, None), *((step, step.logprob) for step in rest), *reported]
        return {
            "index": choice.index,
            "text": text,
            "logprobs": self._logprobs(choice, reported),
            "finish_reason": last.finish_reason,
            "stop_reason": last.stop_reason,
        }

    def _cache_details(self) -> Json:
        return super()._cache_details() | ({} if self.call.stream else {"created_cache_tokens": None})

    def _logprobs(self, choice: SimulatedChoice, reported: Reported) -> Json | None:
        if self.call.logprobs is None or self.fault == "no_logprobs":
            return None
        offsets = []
        for step, _ in reported:
            offsets.append(self._text_offsets[choice.index])
            self._text_offsets[choice.index] += len(step.spelling)
        return {
            "text_offset": offsets,
            "token_logprobs": [logprob for _, logprob in reported],
            "tokens": [self._name(step, step.token) for step, _ in reported],
            "top_logprobs": [
                None if logprob is None else self._by_name(step, logprob) for step, logprob in reported
            ],
        }

    def _by_name(self, step: Step, logprob: float) -> Json:
        listed = self._listed(step, logprob, self.call.top_count + 1)
        return {self._name(step, token): value for token, value in listed}
