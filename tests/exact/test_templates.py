"""Every chat template in the `trl` package is bridged exactly or declined.

The right answer is read from the text of the whole conversation, as the simulator renders it. The only other
knowledge used is which token each family of models stops with. `pytest -s` prints the counts.
"""

import asyncio
import functools
import json
from collections import Counter
from importlib.metadata import distribution
from typing import NamedTuple

import msgspec
import pytest

from gateway.engines.client import EngineError
from gateway.engines.parsing import read_request
from gateway.engines.vllm.rendering import VllmRenderer
from gateway.exact import bridge
from gateway.exact.probe_messages import MARKER
from gateway.exact.self_test import TemplateProofs
from gateway.exact.turn_boundary import Declined
from gateway.simulator import Options, prompts, special_tokens_in
from gateway.simulator.protocol import ApiError, GenerationRequest, RenderRequest, parse
from gateway.simulator.template import render
from gateway.simulator.tokenizer import Tokenizer

FOLDER = distribution("trl").locate_file("trl/chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MUST_BRIDGE = """qwen2_5 qwen3 qwen3_5_think qwen3_5_nothink qwen3_coder glm4moe glm5 llama3_1 gptoss
    deepseekv4_1_flash nemotron_3_nano nemotron_3_super nemotron_3_ultra mistral_large_4 gemma4""".split()

# By the start of a template's name: how the model ends an answer, and how it ends a tool call.
# A pair is the token that it samples and the one that the template writes there in an earlier turn.
IM_END, EOT = "<|im_end|>", "<|eot_id|>"
STOPS = {
    "": ([IM_END], [IM_END]),
    "cohere": (["<|END_OF_TURN_TOKEN|>"],) * 2,
    "deepseek": (["<\uff5cend\u2581of\u2581sentence\uff5c>"],) * 2,
    "gemma": (["<end_of_turn>"],) * 2,
    "gemma4": (["<turn|>"], ["<|tool_response>"]),
    "gemma4_v2": (["<turn|>"],) * 2,
    "gemma4_v6": (["<turn|>"],) * 2,
    "diffusion_gemma": (["<turn|>"], ["<|tool_response>"]),
    "glm": (["<|user|>"], ["<|observation|>"]),
    "gptoss": ([("<|return|>", "<|end|>")], ["<|call|>"]),
    "idefics": (["<end_of_utterance>"],) * 2,
    "inkling": (["<|content_model_end_sampling|>"],) * 2,
    "laguna": (["</assistant>"],) * 2,
    "llama3": ([EOT], [EOT, ("<|eom_id|>", EOT)]),
    "llava": (["</s>"],) * 2,
    "mistral": (["</s>"],) * 2,
    "muse": (["<|eot|>"],) * 2,
    "olmo3": ([IM_END, ("</s>", IM_END)],) * 2,
    "phi": (["<|end|>"],) * 2,
    "phi4": ([IM_END],) * 2,
    "phi4_mini": (["<|end|>"],) * 2,
    "smolvlm": (["<end_of_utterance>"],) * 2,
}

LAST_WORD = "zebra"  # ends what the model wrote in the turn that is continued
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": PARAMETERS}}
    for name in ("read_file", "list_dir")
]


def say(role, text):
    return {"role": role, "content": text}


def calling(*calls):
    made = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps({"path": path})}}
        for id_, name, path in calls
    ]
    return say("assistant", "") | {"tool_calls": made}


def result(call_id, text):
    return say("tool", text) | {"tool_call_id": call_id}


SYSTEM = say("system", "You test.")
TALK = [say("user", "One?"), say("assistant", "Yes."), say("user", "Two?"), say("assistant", "No.")]
WORK = [TALK[0], calling(("aaaaaaaa1", "list_dir", "src")), result("aaaaaaaa1", "a.py"), *TALK[1:]]
ANSWER = say("assistant", f"It is a {LAST_WORD}")
CALL = calling(("bbbbbbbb1", "read_file", LAST_WORD))
CALLS = calling(("bbbbbbbb1", "list_dir", "docs"), ("bbbbbbbb2", "read_file", LAST_WORD))
USER, RESULT = say("user", "NEW question"), result("bbbbbbbb1", "NEW output")


class Case(NamedTuple):
    turn: dict
    new: list
    ending: str = "itself"  # or "cut": by the length or a stop string; "asked": by stop_token_ids


def cases(stop_text):
    return {
        "user": Case(ANSWER, [USER]),
        "user quoting the end of turn": Case(ANSWER, [say("user", f"NEW {stop_text} NEW")]),
        "truncated": Case(ANSWER, [say("user", f"NEW {stop_text} NEW")], "cut"),
        "own stop token as a stop": Case(ANSWER, [USER], "asked"),
        "tool": Case(CALL, [RESULT]),
        "tool quoting the end of turn": Case(CALL, [result("bbbbbbbb1", f"NEW {stop_text} NEW")]),
        "several tools": Case(CALLS, [RESULT, result("bbbbbbbb2", "NEW too")]),
        "tool then user": Case(CALL, [RESULT, USER]),
        "tool quoting the marker": Case(CALLS, [result("bbbbbbbb1", f"NEW {MARKER} {stop_text} NEW")]),
        "truncated call": Case(CALL, [result("bbbbbbbb1", f"NEW {stop_text} NEW")], "cut"),
        "system": Case(ANSWER, [say("system", "NEW rule"), USER]),
    }


REQUIRED = list(cases(""))[:6]


class Worker:
    """The simulator's renderer and tokenizer behind the interface of `EngineClient`, with no socket."""

    api_path = "/v1"

    def __init__(self, source, stops):
        self.options = Options(chat_template=source, bos_token="<s>", eos_token="</s>")
        self.tokenizer = Tokenizer((*special_tokens_in(source), *stops, "<s>", "</s>"))

    async def fetch(self, method, path, body, timeout_s=None):
        options, tokenizer, raw = self.options, self.tokenizer, msgspec.json.encode(body)
        try:
            if path == "/detokenize":
                answer = {"prompt": tokenizer.decode(body["tokens"])}
            elif path == "/tokenize":
                answer = {"tokens": prompts.tokenize(options, tokenizer, parse(raw, RenderRequest), {})}
            else:
                answer = {
                    "prompt_token_ids": prompts.chat_prompt(options, tokenizer, parse(raw, GenerationRequest))
                }
        except ApiError as error:
            raise EngineError(str(error), error.status) from error
        return msgspec.json.encode(answer)

    async def compute(self, path, body, timeout_s):
        return await self.fetch("POST", path, body)

    def whole(self, case):
        """The longest conversation around this case that the template takes, and its text."""
        tools = TOOLS if "tool_calls" in case.turn else None
        for history in ([SYSTEM, *WORK], WORK, [SYSTEM, *TALK], TALK)[0 if tools else 2 :]:
            body = {"messages": [*history, say("user", "Three?"), case.turn, *case.new], "tools": tools}
            try:
                return body, render(self.options, RenderRequest(**body), {})
            except ApiError:
                pass
        return body, ""

    def alone(self, case):
        body = {"messages": [say("user", "Three?"), case.turn], "add_generation_prompt": False}
        return render(self.options, RenderRequest(**body), {}) + self.whole(case)[1]


def right_bridge(text, case, written_stop):
    """None if no bridge can be right: the turn has no end, or a new message does not stand after it."""
    _, found, rest = text.partition(LAST_WORD)
    lead, stop, after = rest.partition(written_stop)
    if case.ending == "cut" and case.turn is ANSWER:
        expected = rest
    elif not stop or "NEW" in lead:
        return None
    else:
        inner_close = "<|end_message|>" * lead.endswith("<|end_message|>")  # inkling closes twice
        expected = inner_close + stop + after if case.ending == "cut" else after
    whole = expected.count("NEW") == sum(message["content"].count("NEW") for message in case.new)
    return expected if found and whole else None


async def as_it_is(text):
    return text


async def try_cases(name):
    family = STOPS[max((start for start in STOPS if name.startswith(start)), key=len)]
    pairs = [[(stop, stop) if isinstance(stop, str) else stop for stop in stops] for stops in family]
    tokens = sorted({token for stops in pairs for pair in stops for token in pair})
    worker = Worker((FOLDER / f"{name}.jinja").read_text(), tokens)
    template, outcomes = TemplateProofs(VllmRenderer(worker)), {}
    for label, case in cases(" ".join(tokens)).items():
        body, text = worker.whole(case)
        request = read_request(json.dumps(body).encode(), {})
        calls = [(call["id"], call["function"]["name"]) for call in case.turn.get("tool_calls", ())]
        for stop, written in pairs[bool(calls)]:
            last_id = worker.tokenizer.encode(LAST_WORD if case.ending == "cut" else stop)[-1]
            sampled = bridge.Sampled(calls, last_id, case.ending == "itself", case.ending == "asked")
            try:
                built = await bridge.build(
                    template, request, -len(case.new) - 1, sampled, as_it_is, has_images=False
                )
            except Declined as why:
                outcomes[label, stop] = f"declined: {why}"
                continue
            # A requested stop that this template never writes is text like any other, and is closed after.
            foreign = case.ending == "asked" and stop not in worker.alone(case)
            expected = right_bridge(text, case._replace(ending="cut") if foreign else case, written)
            exact = expected is not None and built.ids == worker.tokenizer.encode(expected)
            wrong = f"wrong: {worker.tokenizer.decode(built.ids)!r} for {expected!r}"
            outcomes[label, stop] = "exact" if exact else wrong
    return outcomes


@functools.cache
def outcomes_of(name):
    return asyncio.run(try_cases(name))


@pytest.mark.parametrize("name", MUST_BRIDGE)
def test_the_main_families_are_bridged(name):
    outcomes = outcomes_of(name)
    # These two models make one call a turn.
    required = [*REQUIRED, "tool then user", *([] if name in ("llama3_1", "gptoss") else ["several tools"])]
    assert {key: how for key, how in outcomes.items() if key[0] in required and how != "exact"} == {}


@pytest.mark.slow
def test_no_template_is_bridged_wrongly():
    assert len(NAMES) > 200
    outcomes = {(name, *key): how for name in NAMES for key, how in outcomes_of(name).items()}
    wrong = [f"{key} {how}" for key, how in outcomes.items() if how.startswith("wrong")]
    assert not wrong, "\n".join(wrong)
    declined = Counter(label for _, label in {key[:2] for key, how in outcomes.items() if how != "exact"})
    for label in cases(""):
        print(f"{label}: {len(NAMES) - declined[label]} bridged, {declined[label]} declined")


def test_a_system_message_is_bridged_in_place_and_declined_when_hoisted():
    assert outcomes_of("qwen3")["system", IM_END] == "exact"
    [hoisted] = [how for (label, _), how in outcomes_of("deepseekv3").items() if label == "system"]
    assert hoisted.startswith("declined")
