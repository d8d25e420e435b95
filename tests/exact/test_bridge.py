"""Bridges through a real gateway: unusual templates, engines that cannot be trusted, and overflow."""

import contextlib
import itertools
import json

import pytest

from gateway.simulator import Options, running, special_tokens_in
from tests.exact.test_templates import FOLDER, TOOLS, result, say
from tests.support.calls import tapped
from tests.support.gateway import Gateway, eventually

ASK = [say("user", "Begin.")]
CALL = '<tool_call>{"name":"read_file","arguments":{"path":"a"}}</tool_call>'
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
OPEN = "<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def pane(tmp_path_factory):
    with Gateway(
        tmp_path_factory.mktemp("gateway"), [], "--audit-rate=1", "--health-interval-s=0.2"
    ) as started:
        yield started


@pytest.fixture
def serve(pane):
    """Starts a simulator as the gateway's only worker."""
    with contextlib.ExitStack() as stack:

        def start(**options):
            sim = stack.enter_context(running(Options(**options)))
            worker_id = pane.post("/admin/workers", url=sim.url)["worker_id"]
            stack.callback(lambda: pane.http.delete(f"/admin/workers/{worker_id}").raise_for_status())
            eventually(lambda: (now := worker(pane))["healthy"] and now["exact_tokens_fault"] != "not tested")
            return sim

        yield start


def worker(pane):
    [only] = pane.get("/admin/workers")
    return only


class Rollout:
    def __init__(self, pane, sim, session_id, /, **keys):
        self.pane, self.sim, self.session_id, self.keys = pane, sim, session_id, keys
        self.messages = list(ASK)

    def send(self, new, **keys):
        headers = {"x-request-id": self.session_id}
        return self.pane.chat(self.session_id, [*self.messages, *new], headers, **self.keys | keys)

    def turn(self, *new, **keys):
        reply = self.send(new, **keys).raise_for_status().json()["choices"][0]["message"]
        self.messages += [*new, reply]
        return reply

    def talk(self, turns):
        for _ in range(turns):
            self.turn(*[say("user", "Go on.")] * (self.messages != ASK))
        return self

    def calls(self):
        return tapped(self.sim, self.session_id)

    def given_ids(self):
        return [call["pretokenized"] for call in self.calls()]

    def bridges(self):
        """As text, what the engine saw between each sampled turn and the next."""
        calls, texts = self.calls(), []
        for before, after in itertools.pairwise(calls):
            known = before["prompt_token_ids"] + before["choices"][0]["token_ids"]
            assert after["prompt_token_ids"][: len(known)] == known
            texts.append(self.sim.tokenizer.decode(after["prompt_token_ids"][len(known) :]))
        return texts

    def facts(self, name):
        return [trace[name] for trace in self.pane.traces(self.session_id)]


@pytest.mark.parametrize(
    ("name", "answer_end", "call_end", "after_call", "after_answer", "after_cut"),
    [
        (
            "glm4moe",
            "<|user|>",
            "<|observation|>",
            "\n<tool_response>\nsaw <|observation|> here\n</tool_response><|assistant|>",
            "\nMore.<|assistant|>",
            "<|user|>\nMore.<|assistant|>",
        ),
        (
            "gptoss",
            "<|return|>",
            "<|call|>",
            "<|start|>functions.read_file to=assistant<|channel|>commentary<|message|>"
            '"saw <|call|> here"<|end|><|start|>assistant',
            "<|start|>user<|message|>More.<|end|><|start|>assistant",
            "<|end|><|start|>user<|message|>More.<|end|><|start|>assistant",
        ),
    ],
    ids=["glm", "gpt-oss"],
)
def test_a_rollout_is_one_sample(
    pane, serve, session_id, name, answer_end, call_end, after_call, after_answer, after_cut
):
    source = (FOLDER / f"{name}.jinja").read_text()
    tokens = (*special_tokens_in(source), *Options.special_tokens)
    sim = serve(chat_template=source, special_tokens=tokens, eos_token=answer_end, stop_tokens=(call_end,))
    rollout, more = Rollout(pane, sim, session_id, tools=TOOLS), say("user", "More.")
    words = {"text": "First read the page and then stop here"}

    reply = rollout.turn(sim={"text": CALL + call_end})
    rollout.turn(result(reply["tool_calls"][0]["id"], f"saw {call_end} here"), sim=words)
    rollout.turn(more, sim=words, max_tokens=4)
    rollout.turn(more, sim=words, stop=[" then"])
    rollout.turn(more, sim=words, stop_token_ids=sim.tokenizer.encode(answer_end))
    rollout.turn(more, sim=words)

    assert rollout.bridges() == [after_call, after_answer, after_cut, after_cut, after_answer]
    assert rollout.facts("problems") == [[]] * 6
    assert all("audited" in notes for notes in rollout.facts("notes")[1:])
    [sample] = pane.samples(session_id)
    last = rollout.calls()[-1]
    assert sample["token_ids"] == last["prompt_token_ids"] + last["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    ("keys", "shown", "bridged"),
    [
        ({"reasoning_effort": "low"}, "low True", True),
        ({"reasoning_effort": "none"}, "none False", True),
        ({"documents": [{"title": "Atlas", "text": "Maps."}]}, "Atlas", True),
        ({"tools": TOOLS, "tool_choice": "auto"}, "", True),
        ({"tools": TOOLS, "tool_choice": "none"}, "none", False),
        ({"response_format": {"type": "json_object"}}, "json_object", False),
    ],
    ids=["effort", "no effort", "documents", "auto", "tool_choice", "response_format"],
)
def test_keys_that_tokenize_lacks_are_mapped_or_declined(pane, serve, session_id, keys, shown, bridged):
    printed = (
        "{{ reasoning_effort }} {{ enable_thinking }}{{ documents[0].title if documents }}"
        "{{ tool_choice if tool_choice != 'auto' }}{{ response_format.type if response_format }}"
    )
    sim = serve(chat_template=TURNS + OPEN + "{% filter trim %}" + printed + "{% endfilter %}")
    rollout = Rollout(pane, sim, session_id, sim={"text": "Done"}, **keys).talk(2)
    assert rollout.given_ids() == [False, bridged]
    assert sim.tokenizer.decode(rollout.calls()[1]["prompt_token_ids"]).endswith(
        f"Go on.<|im_end|>\n{OPEN}{shown}"
    )
    assert rollout.facts("problems") == [[], []]


def test_a_failed_audit_taints_the_turn_and_its_descendants_and_stops_bridging(pane, serve, session_id):
    # The template must show tool calls, or the worker would fail its self-test for tool turns.
    calls = "{% for call in m.tool_calls or [] %}{{ call.function.arguments }}{% endfor %}"
    turns = TURNS.replace("{{ m.content }}", "{{ m.content }}" + calls)
    sim = serve(chat_template=turns + "{{ 'Hurry.' if messages | length > 10 }}" + OPEN)
    assert worker(pane)["exact_tokens"]
    rollout = Rollout(pane, sim, session_id).talk(5)
    assert rollout.facts("trainable") == [True] * 5
    # Paused audits cannot be arranged, so the child below is either bridged before the verdict or rendered after.
    rollout.talk(2)
    assert rollout.facts("trainable") == [True] * 5 + [False] * 2
    assert rollout.facts("problems")[5][0].startswith("audit_failed")
    assert rollout.talk(1).facts("trainable")[-1] is False
    trained = {trace_id for sample in pane.samples(session_id) for trace_id in sample["trace_ids"]}
    assert trained == set(rollout.facts("trace_id")[:5])

    other = Rollout(pane, sim, session_id + "-other").talk(2)
    assert other.given_ids() == [False, False]
    assert other.facts("trainable") == [True, True]
    assert "audit failed" in other.facts("notes")[1][0]

    # Requests of another shape keep their bridges, and so does the worker, whose self-test still passes.
    unlike = Rollout(pane, sim, session_id + "-unlike")
    for _ in range(2):
        unlike.turn(say("user", "Go on."), seed=1)
    assert unlike.given_ids() == [False, True]
    assert worker(pane)["exact_tokens"]


@pytest.mark.parametrize(
    ("lack", "cause"), [("accept_prompt_token_ids", "ignores kv_transfer_params"), ("tokenize", "/tokenize")]
)
def test_an_engine_that_cannot_be_bridged_renders(pane, serve, session_id, lack, cause):
    rollout = Rollout(pane, serve(**{lack: False}), session_id).talk(3)
    assert cause in worker(pane)["exact_tokens_fault"]
    assert not any(b"kv_transfer_params" in call["body"] for call in rollout.calls())
    assert rollout.facts("trainable") == [True] * 3
    assert rollout.facts("prompt_token_ids") == [call["prompt_token_ids"] for call in rollout.calls()]


def test_an_engine_that_begins_to_ignore_the_ids_is_sent_no_more(pane, serve, session_id):
    sim = serve(noncanonical=1)
    rollout = Rollout(pane, sim, session_id).talk(2)
    sim.configure(accept_prompt_token_ids=False)
    rollout.talk(2)
    assert [b"kv_transfer_params" in call["body"] for call in rollout.calls()] == [False, True, True, False]
    assert rollout.facts("bridged") == [False, True, False, False]
    assert rollout.facts("prompt_token_ids") == [call["prompt_token_ids"] for call in rollout.calls()]
    assert rollout.facts("prefix_break")[2]
    eventually(lambda: "ignores kv_transfer_params" in (worker(pane)["exact_tokens_fault"] or ""))
    sim.configure(accept_prompt_token_ids=True)
    eventually(lambda: worker(pane)["exact_tokens"])
    assert rollout.talk(1).facts("bridged")[-1]


def test_a_request_that_turns_the_generation_prompt_off_in_text_costs_no_other(pane, serve, session_id):
    sim = serve()
    odd = Rollout(pane, sim, session_id).talk(1)
    odd.turn(say("user", "More."), add_generation_prompt="false")
    assert odd.facts("bridged") == [False, False]
    assert Rollout(pane, sim, session_id + "-other").talk(2).facts("bridged") == [False, True]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_bridged_request_overflows_as_a_rendered_one_does(pane, serve, session_id, stream):
    sim = serve()
    rollout = Rollout(pane, sim, session_id).talk(1)
    new = [say("user", "read the page " * 100)]
    body = {"messages": [*rollout.messages, *new], "stream": stream}
    length = pane.http.post(f"{sim.url}/tokenize", json=body).json()["count"]
    rollout.send(new).raise_for_status()  # the template is proved while there is room

    for room, max_tokens, status, words in [
        (1, None, 200, ""),
        (1, 50, 200, ""),
        (0, 50, 400, "max_tokens must be at least 1, got 0. (parameter=max_tokens, value=0)"),
        (-1, None, 400, f"your prompt contains at least {length} input tokens"),
        (-200, 50, 400, f"(parameter=input_tokens, value={length - 199})"),
        (9, 9000, 400, f"max_tokens=9000 cannot be greater than max_model_len={length + 9}."),
    ]:
        sim.configure(max_model_len=length + room)
        direct = pane.http.post(f"{sim.url}/v1/chat/completions", json=body | {"max_tokens": max_tokens})
        through = rollout.send(new, stream=stream, max_tokens=max_tokens)
        assert (through.status_code, direct.status_code) == (status, status)
        assert rollout.given_ids()[-1] == (max_tokens != 9000)
        if status == 400:
            assert json.loads(through.content) == direct.json()
            assert words in direct.json()["error"]["message"]


def test_the_first_bridge_that_runs_on_a_new_worker_is_audited(tmp_path):
    late = TURNS.replace("{{ m.content }}", "{{ 'LATE' if loop.index > 12 }}{{ m.content }}") + OPEN
    with running(Options(chat_template=late)) as sim, Gateway(tmp_path, [], "--audit-rate", "1e-9") as pane:
        for session_id in ("added", "added-again"):
            worker_id = pane.post("/admin/workers", url=sim.url)["worker_id"]
            eventually(lambda: worker(pane)["exact_tokens_fault"] != "not tested")
            rollout = Rollout(pane, sim, session_id)
            rollout.turn(*[say("user", str(count)) for count in range(14)])
            assert rollout.send([say("user", "More.")], sim={"fault": "error", "status": 400}).is_error
            rollout.turn(say("user", "More."))
            assert rollout.facts("problems")[-1][0].startswith("audit_failed")
            pane.http.delete(f"/admin/workers/{worker_id}").raise_for_status()


def test_a_turn_goes_on_unbridged_if_the_recorder_is_too_slow(tmp_path, sim, session_id):
    with Gateway(tmp_path, [sim.url], "--bridge-timeout-s=0.05") as gateway:
        rollout, recorder = Rollout(gateway, sim, session_id).talk(1), gateway.child("recorder")
        recorder.suspend()
        try:
            rollout.talk(1)
        finally:
            recorder.resume()
        assert (rollout.given_ids(), rollout.facts("trainable")) == ([False, False], [True, True])
        assert rollout.facts("notes")[1] == ["not_bridged: no bridge was ready within bridge_timeout_s"]
