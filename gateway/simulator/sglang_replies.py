"""SGLang's reply bodies and stream events."""

import base64
import secrets

import msgspec

from gateway.simulator.engine import Generation, SimulatedChoice, SimulatedEngine
from gateway.simulator.parsers import StreamParser, starts_in_thought
from gateway.simulator.policy import Scorer
from gateway.simulator.protocol import Count, GenerationRequest, Json, parse
from gateway.simulator.replies import CompletionReply, Reported, SimulatedReply, parsed_message
from gateway.simulator.signals import likeliest


class SglangReply(SimulatedReply):
    """What its routes share."""

    id_prefix = ""

    def __init__(self, engine: SimulatedEngine, generation: Generation, request_id: str | None) -> None:
        super().__init__(engine, generation, request_id)
        self.id = secrets.token_hex(16)

    def usage_event(self) -> Json:
        return self._head(self.event_object, []) | {"usage": self._usage()}

    def _head(self, kind: str, choices: list[Json]) -> Json:
        return super()._head(kind, choices) | {"model": self.generation.named_model or "default"}

    def _body(self, kind: str, choices: list[Json]) -> Json:
        spans = self.generation.choices[0].weight_versions
        metadata = {"weight_version": self.options.weight_version, "weight_versions": spans}
        return self._head(kind, choices) | {"usage": self._usage(), "metadata": metadata}

    def _usage(self) -> Json:
        return super()._usage() | {"reasoning_tokens": 0, "completion_tokens_details": None}

    def _cache_details(self) -> Json:
        """Without the key that `CompletionReply` adds for vLLM."""
        return {"cached_tokens": self.generation.cached_tokens}

    def _flat_experts(self, choice: SimulatedChoice) -> Json:
        """SGLang gives them only when asked, as 32-bit numbers with no shape."""
        if not (self.call.return_routed_experts and self.options.expert_layers):
            return {}
        rows = self._expert_rows(choice, self.call.routed_experts_start_len)
        return {"routed_experts": base64.b64encode(rows.astype("<i4").tobytes()).decode()}

    def _stop(self, choice: SimulatedChoice) -> Json:
        last = choice.steps[-1]
        matched = (last.stop_reason or last.token) if last.finish_reason == "stop" else None
        return {"finish_reason": last.finish_reason, "matched_stop": matched}


class SglangChatReply(SglangReply):
    event_object = "chat.completion.chunk"

    def __init__(self, engine: SimulatedEngine, generation: Generation, request_id: str | None) -> None:
        super().__init__(engine, generation, request_id)
        self._parsers: dict[int, StreamParser] = {}
        self._parses_calls = self.options.parsers and self.call.uses_tools

    def whole(self) -> Json:
        choices = [self._whole_choice(choice) for choice in self.choices.values()]
        return self._body("chat.completion", choices) | self._extension()

    def closing_events(self) -> list[Json]:
        extension = self._extension()
        ids = [self._head(self.event_object, []) | {"usage": None} | extension] if extension else []
        return ids + super().closing_events()

    def _extension(self) -> Json:
        ids = self._flat_experts(self.generation.choices[0])
        if self.call.return_input_ids_in_sglext:
            ids["input_ids"] = self.generation.prompts[0]
        if self.call.return_output_ids_in_sglext:
            ids["output_ids"] = [
                [step.token for step, _ in self._reported(choice, 0)] for choice in self.generation.choices
            ]
        return {"sglext": ids} if ids and self.fault != "no_ids" else {}

    def _whole_choice(self, choice: SimulatedChoice) -> Json:
        parsed: Json = (
            parsed_message(choice.text, self.call, _call_id)
            if self.options.parsers
            else {"content": choice.text}
        )
        message = {
            "role": "assistant",
            "content": parsed["content"],
            "reasoning_content": parsed.get("reasoning"),
        }
        if calls := parsed.get("tool_calls"):
            message["tool_calls"] = [{"id": call["id"], "index": at} | call for at, call in enumerate(calls)]
        entry = {
            "index": choice.index,
            "message": message,
            "logprobs": self._logprobs(self._reported(choice, 0)),
        }
        entry |= self._stop(choice)
        if calls and choice.finish_reason == "stop":
            entry |= {"finish_reason": "tool_calls", "matched_stop": None}
        if self.shows_ids:
            entry |= {"prompt_token_ids": choice.prompt, "response_token_ids": choice.token_ids}
        return entry | {"meta_info": self._meta_info(choice)} if self.call.return_meta_info else entry

    def _meta_info(self, choice: SimulatedChoice) -> Json:
        steps = [step for step, _ in self._reported(choice, 0)]
        meta: Json = {"id": self.id, "prompt_tokens": len(choice.prompt), "completion_tokens": len(steps)}
        if self.call.logprobs:
            meta["output_token_logprobs"] = [[step.logprob, step.token, step.spelling] for step in steps]
        if self.call.logprobs and (count := self.call.top_count):
            meta["output_top_logprobs"] = [
                [
                    [value, token, self._name(step, token)]
                    for token, value in likeliest(step.candidates, count)
                ]
                for step in steps
            ]
        if all(step.mask for step in steps):
            meta["output_token_sampling_mask"] = [[token for token, _ in step.mask] for step in steps]
            meta["output_token_sampling_logprobs"] = [step.mask[0][1] for step in steps]
        return meta | self._flat_experts(choice)

    def _events_from(self, choice: SimulatedChoice, start: int) -> list[Json]:
        events = []
        if not start:
            in_thought = starts_in_thought("".join(step.text for step in choice.plan))
            call_id = _call_id if self._parses_calls else None
            self._parsers[choice.index] = StreamParser(call_id, in_thought, self.options.parsers)
            events.append(self._chunk(choice, {"role": "assistant", "content": ""}))
        parser = self._parsers[choice.index]
        delta = parser.feed("".join(step.text for step in choice.steps[start:]), bool(choice.finish_reason))
        if "reasoning" in delta:
            delta["reasoning_content"] = delta.pop("reasoning")
        logprobs = self._logprobs(self._reported(choice, start))
        if delta and self._parses_calls:  # the tool parser's events never carry logprobs
            parsed = {"role": None, "content": None, "reasoning_content": None} | delta
            events.append(self._chunk(choice, {}, delta=parsed) | {"usage": None})
            delta = {}
        if delta or (logprobs and self.options.parsers):
            events.append(self._chunk(choice, delta, logprobs=logprobs))
        if choice.finish_reason:
            called = parser.calls and choice.finish_reason == "stop"
            ending = self._stop(choice) | ({"finish_reason": "tool_calls"} if called else {})
            events.append(self._chunk(choice, {}, **ending))
        return events

    def _chunk(self, choice: SimulatedChoice, said: Json, **keys: object) -> Json:
        entry = {"index": choice.index, "delta": {"reasoning_content": None} | said}
        unset = dict.fromkeys(("logprobs", "finish_reason", "matched_stop"))
        return self._head(self.event_object, [entry | unset | keys])

    def _logprobs(self, reported: Reported) -> Json | None:
        if not (self.call.logprobs and reported) or self.fault == "no_logprobs":
            return None
        entries = [
            {
                "token": step.spelling,
                "bytes": list(step.spelling.encode()),
                "logprob": logprob,
                "top_logprobs": [
                    self._named(step, *each) for each in likeliest(step.candidates, self.call.top_count)
                ],
            }
            for step, logprob in reported
        ]
        return {"content": entries}


def _call_id(position: int) -> str:
    return f"call_{secrets.token_hex(12)}"


class SglangCompletionReply(SglangReply, CompletionReply):
    def whole(self) -> Json:
        body = self._body("text_completion", [self._part(choice, 0) for choice in self.choices.values()])
        experts = self._flat_experts(self.generation.choices[0])
        return body | {"sglext": experts} if experts else body

    def _events_from(self, choice: SimulatedChoice, start: int) -> list[Json]:
        return [self._head(self.event_object, [self._part(choice, start)]) | {"usage": None}]

    def _part(self, choice: SimulatedChoice, start: int) -> Json:
        entry = self._entry(choice, start) | self._stop(choice)
        del entry["stop_reason"]
        if self.shows_ids:
            entry["token_ids"] = self._ids(self._reported(choice, start))
            entry |= {} if start else {"prompt_token_ids": choice.prompt}
        return entry


class _Native(msgspec.Struct):
    input_ids: list[int]
    sampling_params: Json = {}
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: Count = 0
    cache_salt: str | None = None
    lora_path: str | None = None


def read_native(body: bytes) -> GenerationRequest:
    """The body of /generate."""
    asked = parse(body, _Native)
    return GenerationRequest(
        prompt=asked.input_ids,
        max_tokens=asked.sampling_params.get("max_new_tokens", 128),
        temperature=asked.sampling_params.get("temperature"),
        logprobs=asked.top_logprobs_num if asked.return_logprob else None,
        prompt_logprobs=0 if asked.return_logprob and asked.logprob_start_len == 0 else None,
        cache_salt=asked.cache_salt,
        lora_path=asked.lora_path,
    )


class SglangNativeReply(SglangReply):
    def whole(self) -> Json:
        choice = self.generation.choices[0]
        meta: Json = {
            "id": self.id,
            "finish_reason": {"type": choice.finish_reason},
            "prompt_tokens": len(choice.prompt),
            "weight_version": self.options.weight_version,
            "completion_tokens": len(choice.token_ids),
            "cached_tokens": self.generation.cached_tokens,
            "weight_versions": choice.weight_versions,
        }
        if self.call.logprobs is not None:
            scored = self._prompt_steps(choice.prompt) if self.call.prompt_logprobs is not None else []
            meta["input_token_logprobs"] = [
                [step.logprob if at else None, step.token, None] for at, step in enumerate(scored)
            ]
            meta["output_token_logprobs"] = [
                [logprob, step.token, None] for step, logprob in self._reported(choice, 0)
            ]
        if self.call.logprobs:
            meta["output_top_logprobs"] = [
                self._rivals(choice.prompt + choice.token_ids[:at]) for at in range(len(choice.token_ids))
            ]
        return {"text": choice.text, "output_ids": choice.token_ids, "meta_info": meta}

    def _rivals(self, context: list[int]) -> list[tuple[float, int, None]]:
        """The first tokens of the vocabulary stand in for the likeliest."""
        tokens = range(int(self.call.logprobs or 0))
        return sorted(
            ((Scorer(context).score(id_, self.generation.weights), id_, None) for id_ in tokens), reverse=True
        )
