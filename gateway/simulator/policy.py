"""The simulated model: what it says, as which tokens, and with which logprobs."""

import codecs
import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Any

from xxhash import xxh3_64, xxh3_64_intdigest

from gateway.simulator.options import Options
from gateway.simulator.prompts import checked_ids, gives_ids
from gateway.simulator.protocol import GenerationRequest, Json, Script
from gateway.simulator.signals import Candidate
from gateway.simulator.template import turn_opening
from gateway.simulator.tokenizer import WORDS, Tokenizer

_OPENING_SLACK_TOKENS = 16  # that a template's arguments may add to the generation prompt
_LONGEST_RAW_TURN_TOKENS = 256  # how far back a turn is looked for in a prompt that no template made


class Scorer:
    """Gives each next token a logprob that depends on the weights, all earlier tokens and itself."""

    def __init__(self, context: list[int]) -> None:
        self._context = xxh3_64(array("I", context).tobytes())

    def score(self, token: int, weights: str) -> float:
        self._context.update(array("I", [token]).tobytes())
        uniform = xxh3_64_intdigest(weights.encode(), self._context.intdigest()) / 2**64
        return array("f", [-0.001 - 4 * uniform**2])[0]


@dataclass(slots=True)
class Step:
    """One sampled token. `token` is None in the step that reports an abort."""

    token: int | None
    text: str = ""  # what it adds to the reply
    spelling: str = ""  # how logprobs name it
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    logprob: float = 0.0
    candidates: list[Candidate] = field(default_factory=list)  # itself first, if the call needs any
    mask: list[Candidate] = field(default_factory=list)  # with the logprobs among these tokens


def _sentence(random: Random, words: int) -> str:
    return " ".join(random.choices(WORDS, k=words)).capitalize() + "."


def _value(schema: Any, random: Random) -> Any:
    if not isinstance(schema, dict):
        return random.choice(WORDS)
    if "const" in schema:
        return schema["const"]
    if schema.get("enum"):
        return random.choice(schema["enum"])
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        return _value(alternatives[0], random)
    kind = schema.get("type", "object" if "properties" in schema else "string")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            return {name: _value(field, random) for name, field in schema.get("properties", {}).items()}
        case "array":
            return [_value(schema.get("items"), random) for _ in range(schema.get("minItems", 1))]
        case "boolean":
            return random.random() < 0.5
        case "integer" | "number":
            return schema.get("minimum", schema.get("maximum", random.randint(1, 9)))
        case "null":
            return None
    return random.choice(WORDS)


def _tool_to_call(options: Options, call: GenerationRequest, turns: int, random: Random) -> Json | None:
    if not call.uses_tools:
        return None
    functions: list[Json] = [tool["function"] for tool in call.tools or ()]
    if isinstance(call.tool_choice, dict):
        name = call.tool_choice.get("function", {}).get("name")
        return next((function for function in functions if function["name"] == name), None)
    return random.choice(functions) if turns < options.tool_turns or call.tool_choice == "required" else None


def _compose(options: Options, call: GenerationRequest, turns: int, random: Random) -> str:
    thought = f"<think>{_sentence(random, options.reply_words)}</think>" if options.thinking else ""
    function = _tool_to_call(options, call, turns, random)
    if function is None:
        return thought + _sentence(random, options.reply_words)
    arguments = _value({**(function.get("parameters") or {}), "type": "object"}, random)
    # No space after the colons of the arguments: a template that re-renders the call adds one.
    written = json.dumps(arguments, separators=(", ", ":"))
    body = f'{{"name": {json.dumps(function["name"])}, "arguments": {written}}}'
    return f"{thought}{_sentence(random, options.reply_words)}<tool_call>\n{body}\n</tool_call>"


def _tokens(options: Options, tokenizer: Tokenizer, text: str, random: Random) -> Iterator[int]:
    yield from tokenizer.sample(text, options.noncanonical, random)
    yield tokenizer.special_ids[options.eos_token]
    while True:  # reached under ignore_eos alone
        yield from tokenizer.sample(" " + _sentence(random, 32), options.noncanonical, random)


def _within_budget(tokens: Iterator[int], tokenizer: Tokenizer, budget: int | None) -> Iterator[int]:
    """Ends a thought that the reply opens after `budget` tokens, and leaves the rest of that thought out."""
    start, end = map(tokenizer.special_ids.get, ("<think>", "</think>"))
    for token in tokens:
        yield token
        if token == start and end is not None and budget is not None and budget >= 0:
            for count, thought in enumerate(tokens):
                if count == budget:
                    yield end
                elif count < budget:
                    yield thought
                if thought == end or thought in tokenizer.hidden_ids:
                    break


def _turns_with_calls(
    options: Options, tokenizer: Tokenizer, call: GenerationRequest, prompt: list[int]
) -> int:
    if call.messages or not call.uses_tools:
        return sum(bool(message.get("tool_calls")) for message in call.messages or ())
    # The token route has no messages.
    turns = tokenizer.decode(prompt).split(turn_opening(options) or options.eos_token)[1:-1]
    return sum("<tool_call>" in turn.partition(options.eos_token)[0] for turn in turns)


def _possible_starts(options: Options, tokenizer: Tokenizer, prompt: list[int]) -> range:
    """Where a turn may have begun, if the prompt ends inside it."""
    opening = array("I", tokenizer.encode(turn_opening(options)))
    at = array("I", prompt).tobytes().rfind(opening.tobytes()) if opening else -1
    if at < 0:
        return range(max(len(prompt) - _LONGEST_RAW_TURN_TOKENS, 1), len(prompt))
    start = at // opening.itemsize + len(opening)
    return range(start, min(start + _OPENING_SLACK_TOKENS, len(prompt)))


def _turn(
    options: Options,
    tokenizer: Tokenizer,
    call: GenerationRequest,
    script: Script,
    prompt: list[int],
    index: int,
) -> Iterator[int]:
    """The tokens that follow the prompt. A prompt that ends inside a greedy or scripted turn gets the rest of it."""
    if call.token_limit == 1 and len(call.allowed_token_ids or ()) == 1:
        return iter(checked_ids(tokenizer, call.allowed_token_ids))
    greedy, turns = call.temperature == 0, _turns_with_calls(options, tokenizer, call, prompt)
    context = memoryview(array("I", prompt))

    def begun_at(start: int) -> Iterator[int]:
        draw = "None 0" if greedy else f"{call.seed} {index}"
        random = Random(f"{xxh3_64_intdigest(context[:start])} {draw}")
        if script.text is None:
            text = _compose(options, call, turns, random)
        else:
            text = script.text if isinstance(script.text, str) else script.text[index % len(script.text)]
        return _within_budget(
            _tokens(options, tokenizer, text, random), tokenizer, call.thinking_token_budget
        )

    if (greedy or script.text is not None) and gives_ids(options, call):
        for start in _possible_starts(options, tokenizer, prompt):
            tokens = begun_at(start)
            if all(given == next(tokens) for given in prompt[start:]):
                return tokens
    return begun_at(len(prompt))


def plan_reply(
    options: Options,
    tokenizer: Tokenizer,
    call: GenerationRequest,
    script: Script,
    prompt: list[int],
    index: int,
) -> list[Step]:
    """Every step of one choice, up to its finish reason. Logprobs are added as the steps are taken."""
    room = options.max_model_len - len(prompt)
    limit = room if call.token_limit is None else min(room, max(call.token_limit, 1))
    eos = tokenizer.special_ids[options.eos_token]
    stop_ids = set(call.stop_token_ids or ())
    if not call.ignore_eos:
        stop_ids |= {eos, *(tokenizer.special_ids[token] for token in options.stop_tokens)}
    stops = [stop for stop in ([call.stop] if isinstance(call.stop, str) else call.stop or ()) if stop]
    withheld = max(map(len, stops), default=1) - 1  # this many characters might begin a stop string
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    steps: list[Step] = []
    pending = ""
    for token in _turn(options, tokenizer, call, script, prompt, index):
        step = Step(token, spelling=decoder.decode(tokenizer.vocabulary[token]))
        steps.append(step)
        if token in stop_ids:
            step.finish_reason, step.stop_reason = "stop", None if token == eos else token
        elif not (call.skip_special_tokens and token in tokenizer.hidden_ids):
            pending += step.spelling
        if found := [(pending.index(stop), stop) for stop in stops if stop in pending]:
            at, stop = min(found)
            step.finish_reason, step.stop_reason = "stop", stop
            pending = pending[:at] + (stop if call.include_stop_str_in_output else "")
        if step.finish_reason and script.finish_reason:
            step.finish_reason = script.finish_reason
            step.stop_reason = "repetition_detected" if script.finish_reason == "repetition" else None
        if len(steps) >= limit:
            step.finish_reason = step.finish_reason or "length"
        if step.finish_reason:
            step.text = pending
            break
        cut = max(len(pending) - withheld, 0)
        step.text, pending = pending[:cut], pending[cut:]
    return steps
