"""Which turn a request continues, held against the prompts that the worker really saw."""

import copy
import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from gateway.simulator import Options, running
from tests.support.calls import documents_in, tapped
from tests.support.gateway import Gateway


def tool(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}


TOOLS = [tool("look")]
SYSTEM = {"role": "system", "content": "Be careful."}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def user(content):
    return {"role": "user", "content": content}


def calling(text="Looking.", thought="Where is it?", arguments='{"path":"cd a && ls", "depth":1.0}'):
    call = f'<tool_call>\n{{"name": "look", "arguments": {arguments}}}\n</tool_call>'
    return f"<think>{thought}</think>{text}{call}"


@dataclass
class Turn:
    asked: list
    reply: dict
    prompt: list
    ids: list
    logprobs: list
    seen: str  # the prompt, decoded
    call: dict  # from the simulator's tap

    def then(self, content="Go on."):
        """A fresh copy of the conversation, with this reply and an answer to it."""
        calls = self.reply.get("tool_calls") or []
        results = [{"role": "tool", "tool_call_id": call["id"], "content": content} for call in calls]
        return copy.deepcopy([*self.asked, self.reply, *(results or [user(content)])])

    def extends(self, earlier):
        return self.prompt[: len(earlier.prompt) + len(earlier.ids)] == earlier.prompt + earlier.ids


def replies_in(documents):
    replies = {}
    for choice in (choice for each in documents if each != "[DONE]" for choice in each["choices"]):
        reply = replies.setdefault(choice["index"], choice.get("message") or {"role": "assistant"})
        delta = choice.get("delta", {})
        for key in ("content", "reasoning"):
            if delta.get(key):
                reply[key] = reply.get(key, "") + delta[key]
        for part in delta.get("tool_calls") or []:
            calls = reply.setdefault("tool_calls", [])
            if part["index"] == len(calls):
                function = {"name": part["function"]["name"], "arguments": ""}
                calls.append({"id": part["id"], "type": "function", "function": function})
            calls[part["index"]]["function"]["arguments"] += part["function"].get("arguments") or ""
    return [replies[index] for index in sorted(replies)]


class Harness:
    def __init__(self, gateway, sim, named=True):
        self.gateway, self.sim = gateway, sim
        self.session_id = uuid.uuid4().hex
        self.path = (f"/sessions/{self.session_id}" if named else "") + "/v1/chat/completions"

    def post(self, messages, headers=None, **body):
        body = {"messages": messages, "tools": TOOLS} | body
        return self.gateway.http.post(self.path, json=body, headers=headers)

    def choices(self, messages, says=None, headers=None, script=None, **body):
        marker = uuid.uuid4().hex
        headers = {"x-request-id": marker} | (headers or {})
        response = self.post(messages, headers, sim={"text": says} | (script or {}), **body)
        assert response.status_code == 200, response.text
        [call] = tapped(self.sim, marker)
        prompt = call["prompt_token_ids"]
        seen = self.sim.tokenizer.decode(prompt)
        return [
            Turn(messages, reply, prompt, made["token_ids"], made["logprobs"], seen, call)
            for reply, made in zip(replies_in(documents_in(response.content)), call["choices"], strict=True)
        ]

    def ask(self, *args, **keys):
        [turn] = self.choices(*args, **keys)
        return turn

    def traces(self):
        return self.gateway.traces(self.session_id)

    def samples(self, **options):
        return self.gateway.samples(self.session_id, **options)

    def breaks(self):
        return [trace["prefix_break"] and trace["prefix_break"]["kind"] for trace in self.traces()]

    def trained(self, **options):
        """For each sample, the numbers of the turns that it trains."""
        numbers = {trace["trace_id"]: number for number, trace in enumerate(self.traces())}
        return sorted([numbers[each] for each in sample["trace_ids"]] for sample in self.samples(**options))


@pytest.fixture(scope="module")
def sim():
    """Its sampled tokens are not those that its text encodes to, so no rendered prompt passes as exact."""
    with running(Options(noncanonical=0.5)) as simulator:
        yield simulator


@pytest.fixture
def harness(gateway, sim):
    return Harness(gateway, sim)


def function_of(messages):
    return messages[2]["tool_calls"][0]["function"]


def as_parts(message, **keys):
    message["content"] = [{"type": "text", "text": message["content"], **keys}]


REFORMATS = {
    "nothing": lambda m: None,
    "arguments re-serialised": lambda m: function_of(m).update(arguments='{"depth":1,"path":"cd a && ls"}'),
    "arguments changed": lambda m: function_of(m).update(arguments='{"path":"ls","timeout":5}'),
    "call renamed": lambda m: function_of(m).update(name="invalid"),
    "content null": lambda m: m[2].update(content=None),
    "content empty": lambda m: m[2].update(content=""),
    "content absent": lambda m: m[2].pop("content"),
    "content padded": lambda m: m[2].update(content="\nLooking.\n\n"),
    "content in parts": lambda m: as_parts(m[2]),
    "reasoning dropped": lambda m: m[2].pop("reasoning"),
    "reasoning renamed": lambda m: m[2].update(reasoning_content=m[2].pop("reasoning")),
    "reasoning inline": lambda m: m[2].update(content=f"<think>{m[2].pop('reasoning')}</think>Looking."),
    "stream helper's keys": lambda m: (
        m[2].update(parsed=None),
        m[2]["tool_calls"][0].update(index=0),
        function_of(m).update(parsed_arguments=None),
    ),
    "system as a list": lambda m: as_parts(m[0]),
    "cache_control": lambda m: as_parts(m[1], cache_control={"type": "ephemeral"}),
    "system in the middle": lambda m: m.append({"role": "system", "content": "A reminder."}),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", REFORMATS)
def test_a_reformatted_turn_keeps_its_tokens(harness, name, stream):
    first = harness.ask([SYSTEM, user("Find it")], calling(), stream=stream)
    messages = first.then("A door")
    REFORMATS[name](messages)
    second = harness.ask(messages, stream=stream)
    assert second.extends(first) and second.seen.count("A door") == 1
    assert json.loads(second.call["body"])["messages"] == messages
    assert (harness.breaks(), harness.trained()) == ([None, None], [[0, 1]])


def three_turns(harness):
    first = harness.ask([SYSTEM, user("Find it")], calling())
    second = harness.ask(first.then("A door"), calling("Again."))
    return first, second, harness.ask(second.then("A key"), "It is behind the door.")


def assert_explained(harness, turn, against, kind):
    broken = harness.traces()[-1]["prefix_break"]
    expected, at = against.prompt + against.ids, broken["position"]
    assert broken["kind"] == kind
    assert turn.prompt[:at] == expected[:at] and turn.prompt[at] != expected[at]
    decode = harness.sim.tokenizer.decode
    assert decode(expected[at : at + 4]) in broken["expected"]
    assert decode(turn.prompt[at : at + 4]) in broken["found"]


@pytest.mark.parametrize("position", range(7))
def test_an_edit_to_any_message_reaches_the_model_and_is_explained(harness, position):
    *_, third = three_turns(harness)
    messages = third.then()
    messages[position]["content"] = "Something else"
    edited = harness.ask(messages)
    assert "Something else" in edited.seen
    assert_explained(harness, edited, third, "harness_edit")
    assert harness.ask(edited.then()).extends(edited)
    # Turns before the edit are shared, and train in the longer branch.
    assert harness.trained() == ([[0, 1, 2], [3, 4]] if position < 5 else [[0, 1, 3, 4], [2]])


def test_other_tools_reach_the_model(harness):
    *_, third = three_turns(harness)
    changed = harness.ask(third.then(), tools=[*TOOLS, tool("unlock")])
    assert "unlock" in changed.seen
    assert_explained(harness, changed, third, "tools_changed")


def test_dropping_old_turns_is_compaction(harness):
    *_, third = three_turns(harness)
    messages = third.then()
    del messages[2:4]
    shorter = harness.ask(messages)
    assert "A door" not in shorter.seen
    assert_explained(harness, shorter, third, "compaction")


def test_an_edit_after_a_summary_is_not_taken_for_compaction(harness):
    *_, third = three_turns(harness)
    summary = harness.ask(third.then("Sum up."), "We found a door and a key.")
    resumed = harness.ask([SYSTEM, user(f"So far: {summary.reply['content']}")], calling())
    harness.ask(resumed.then(), tools=[tool("unlock")])
    assert harness.breaks()[3:] == [None, "compaction", "tools_changed"]


@pytest.mark.parametrize(
    "says",
    [
        ["<think>Left</think>Done.", "<think>Right</think>Done."],
        [calling(arguments='{"side":1}'), calling(arguments='{"side":2}')],
    ],
    ids=["reasoning", "arguments"],
)
def test_siblings_that_look_alike_are_told_apart_by_their_echo(harness, says):
    repeat = {"fault": "repeat_call_ids"}
    for sibling in harness.choices([user("Choose")], says, script=repeat, n=2):
        child = harness.ask(sibling.then(), calling(), script=repeat)  # alike in both branches
        assert child.extends(sibling)
        messages = child.then()
        as_parts(messages[0])
        assert harness.ask(messages).extends(child)
    assert harness.trained() == [[0, 2, 3], [1, 4, 5]]


def test_formatting_does_not_choose_between_siblings(harness):
    marked = user("Choose")
    as_parts(marked, cache_control={"type": "ephemeral"})
    first = harness.ask([marked], "<think>Left</think>Done.")
    harness.ask([user("Choose")], "<think>Right</think>Done.")
    assert harness.ask([user("Choose"), first.reply, user("Go on.")]).extends(first)


def test_siblings_that_cannot_be_told_apart_are_rendered(harness):
    left, _ = harness.choices(
        [user("Choose")], ["<think>Left</think>Done.", "<think>Right</think>Done."], n=2
    )
    del left.reply["reasoning"]
    rendered = harness.ask(left.then())
    assert not rendered.call["pretokenized"]
    assert "ambiguous_parent" in harness.traces()[-1]["notes"]
    assert harness.ask(rendered.then()).extends(rendered)


def test_the_clients_own_transfer_parameters_arrive(harness):
    own = {"do_remote_decode": True, "remote_block_ids": [1, 2]}
    first = harness.ask([user("Find it")], calling())
    second = harness.ask(first.then(), kv_transfer_params=own)
    assert second.extends(first)
    assert json.loads(second.call["body"])["kv_transfer_params"] == own | {"prompt_token_ids": second.prompt}
    theirs = harness.ask(first.then(), kv_transfer_params={"prompt_token_ids": first.prompt})
    assert theirs.prompt == first.prompt


def test_media_is_rendered_and_the_break_counted(harness):
    first = harness.ask([user("Find it")], "There is nothing to be seen here.")
    assert not harness.ask(first.then([PICTURE])).call["pretokenized"]
    [note] = [note for note in harness.traces()[-1]["notes"] if note.startswith("not_bridged")]
    assert "the conversation holds media" in note and "render answered 404" in note
    assert harness.gateway.get(f"/sessions/{harness.session_id}")["prefix_breaks"] == 1


def test_a_turn_sent_on_seeing_the_finish_reason_is_exact(harness):
    messages = [user("Count")]
    for number in range(10):
        body = {"messages": messages, "stream": True, "sim": {"text": f"Number {number} it is."}}
        with harness.gateway.http.stream("POST", harness.path, json=body) as response:
            assert any('"finish_reason":"stop"' in line.replace(" ", "") for line in response.iter_lines())
        messages += [{"role": "assistant", "content": body["sim"]["text"]}, user("Next")]
    assert harness.trained() == [list(range(10))]


def test_sessions_go_on_exactly_from_the_store(sim, tmp_path):
    with Gateway(tmp_path, [sim.url], "--tree-cache-bytes", "0") as gateway:
        harnesses = [Harness(gateway, sim, named=number > 0) for number in range(4)]
        together = threading.Barrier(len(harnesses), timeout=30)

        def advance(harness, turn):
            together.wait()
            for _ in range(3):
                earlier, turn = turn, harness.ask(turn.then(), calling())
                assert turn.extends(earlier)
            return turn

        turns = [harness.ask([user(harness.session_id)], calling()) for harness in harnesses]
        with ThreadPoolExecutor(len(harnesses)) as pool:
            turns = list(pool.map(advance, harnesses, turns))
            gateway.restart()
            list(pool.map(advance, harnesses, turns))
        samples = [gateway.samples(session["session_id"]) for session in gateway.get("/sessions")]
        assert [[len(sample["trace_ids"]) for sample in each] for each in samples] == [[7]] * 4


def test_require_refuses_what_cannot_be_exact_and_respects_edits(sim, tmp_path):
    with Gateway(tmp_path, [sim.url], "--exact-tokens", "require") as gateway:
        harness = Harness(gateway, sim)
        *_, third = three_turns(harness)
        refused = harness.post(third.then([PICTURE]))
        assert refused.status_code == 400 and "media" in refused.json()["error"]["message"]
        assert harness.ask(third.then()).extends(third)
        assert "unlock" in harness.ask(third.then(), tools=[tool("unlock")]).seen
        assert harness.trained() == [[0, 1, 2, 4], [5]]


def test_off_explains_the_breaks_of_rendering(tmp_path):
    with running(Options()) as sim, Gateway(tmp_path, [sim.url], "--exact-tokens", "off") as gateway:
        for kind, noncanonical, says, arguments in [
            ("template", 0, calling(), None),
            ("harness_edit", 0, calling(), '{"path":"ls"}'),
            ("tokenization", 1, "There is nothing to be seen here.", None),
        ]:
            sim.configure(noncanonical=noncanonical)
            harness = Harness(gateway, sim)
            first = harness.ask([SYSTEM, user("Find it")], says)
            messages = first.then()
            if arguments:
                function_of(messages)["arguments"] = arguments
            second = harness.ask(messages)
            assert not second.call["pretokenized"]
            assert_explained(harness, second, first, kind)
            assert harness.trained() == [[0], [1]]


def test_old_reasoning_stays_unless_the_template_is_to_decide(harness, sim, tmp_path):
    says = "<think>A secret</think>Done."
    assert "A secret" in harness.ask(harness.ask([user("Think")], says).then()).seen
    with Gateway(tmp_path, [sim.url], "--old-reasoning", "template", "--exact-tokens", "require") as gateway:
        harness = Harness(gateway, sim)
        first = harness.ask([user("Think")], calling(thought="A secret"))
        second = harness.ask(first.then(), "Done.")
        assert "A secret" not in second.seen
        assert "A secret" not in harness.ask(second.then()).seen
        plain = harness.ask([user("Do not think")], "There is nothing to be seen here.")
        assert harness.ask(plain.then()).extends(plain)


def test_reasoning_that_the_harness_drops_later_goes_if_the_template_is_to_decide(tmp_path):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    with (
        running(Options(chat_template=template, noncanonical=0.5)) as sim,
        Gateway(tmp_path, [sim.url], "--old-reasoning", "template") as gateway,
    ):
        harness = Harness(gateway, sim)
        first = harness.ask([user("Think")], "<think>A secret</think>Done.", tools=None)
        second = harness.ask(first.then(), "Done again.", tools=None)
        assert second.extends(first)
        messages = second.then()
        del messages[1]["reasoning"]
        assert "A secret" not in harness.ask(messages, tools=None).seen
