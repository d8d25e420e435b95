"""The filters of `pane status` and `pane export`, and the export of conversations."""

import json
import signal

import pytest

from gateway.commands import progress
from gateway.commands.cli import main
from gateway.commands.demo_agent import TOOLS, turns
from tests.recorder.test_session_life import CHAT, running_turn

QUESTION = [{"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]}]


@pytest.fixture(scope="module", autouse=True)
def rollouts(gateway):
    for number, reward in enumerate([0.5, 1.0, 0.0, 0.75]):
        session_id, metadata = f"r{number}", {"odd": number % 2 == 1, "big": 2**70}
        gateway.post("/sessions", session_id=session_id, group=f"task-{number // 2}", metadata=metadata)
        list(turns(gateway.http, session_id, "sim", task=number, seed=number))
        gateway.post(f"/sessions/{session_id}/finish", reward=reward)


@pytest.fixture
def pane(gateway, capsys):
    def run(*arguments, status=0):
        assert main([*map(str, arguments), "--url", gateway.url]) == status
        return "".join(capsys.readouterr())

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def export(pane, tmp_path):
    def run(*flags):
        said = pane("export", tmp_path / "out.jsonl", "--force", *flags)
        return [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()], said

    return run


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--metadata odd=true --sort reward", "r3 r1"),
        ("--state finished --sort=-reward --limit 3", "r1 r3 r0"),
        ("--group task-1 --has reward --has turns --max-rollout-version 0 --sort created_at", "r2 r3"),
        ("--min-reward 0.5 --max-reward 0.75 --model sim --sort reward", "r0 r3"),
    ],
)
def test_both_commands_choose_the_same_sessions(pane, export, flags, expected):
    listed = pane("status", *flags.split()).split("\n\n")[-1].splitlines()[1:]
    assert [line.split()[0] for line in listed] == expected.split()
    assert [row["session_id"] for row in export(*flags.split())[0]] == expected.split()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--has reward --limit 2", "r2 r3"),
        ("--session r3 --session r2 --session r0 --min-reward 0.5", "r3 r0"),
        ("--session r3 --session r2 --sort reward", "r2 r3"),
        ("--group task-0 --group task-1 --sort reward --limit 2", "r2 r0"),
    ],
)
def test_the_order_and_the_limit_of_an_export(export, flags, expected):
    assert [row["session_id"] for row in export(*flags.split())[0]] == expected.split()


def test_status_sums_up(pane):
    figures = pane("status", "--by", "group", "--has", "reward").split("\n\n")[-2].splitlines()[1:]
    assert [line.split()[:4] for line in figures] == [
        ["task-0", "2", "0.750", "0.250"],
        ["task-1", "2", "0.375", "0.375"],
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--has luck", "luck"),
        ("--metadata a=1 --metadata a=2", "two values"),
        ("--format messages --layout tree", "--layout"),
    ],
)
def test_a_bad_flag_is_named(pane, tmp_path, flags, cause):
    assert cause in pane("export", tmp_path / "out.jsonl", *flags.split(), status=2)
    assert not list(tmp_path.iterdir())


def test_a_conversation_is_what_the_harness_saw(gateway, export):
    [row], said = export("--format=messages", "--session=r1")
    last = gateway.traces("r1")[-1]
    assert "1 conversations of 1 sessions" in said
    assert (row["tools"], row["reward"], row["metadata"]) == (TOOLS, 1.0, {"odd": True, "big": 2**70})
    assert [message["content"] for message in row["messages"]] == [
        message["content"] for message in (*last["messages"], last["response_message"])
    ]
    sent, written = (messages[1]["tool_calls"][0] for messages in (last["messages"], row["messages"]))
    assert written["function"]["arguments"] == json.loads(sent["function"]["arguments"])


def test_only_whole_replies_of_the_rollout_end_a_conversation(gateway, export, session_id):
    def ask(messages, **body):
        reply = gateway.chat(session_id, messages, chat_template_kwargs={"enable_thinking": False}, **body)
        return [*messages, reply.json()["choices"][0]["message"]]

    ask(QUESTION, sim={"text": "Abandoned."})
    opening = ask(QUESTION, sim={"text": "Kept."})
    ask([*opening, {"role": "user", "content": "Left?"}], sim={"text": "Yes."}, logit_bias={"5": 1})
    ask([*opening, {"role": "user", "content": "Right?"}], max_tokens=2)
    ask([{"role": "user", "content": "Judge this."}], headers={"x-pane-kind": "aside"})
    gateway.post(f"/sessions/{session_id}/finish")
    ask([{"role": "user", "content": "Too late."}])
    [row], said = export("--format=messages", f"--session={session_id}")
    assert [message["content"] for message in row["messages"]] == ["One\nTwo", "Kept.", "Left?", "Yes."]
    assert (row["trainable"], row["chat_template_kwargs"]) == (False, {"enable_thinking": False})
    assert "1 superseded, 1 truncated, 1 aside, 1 after_finish" in said


def test_a_reply_that_ends_after_the_finish_is_in_no_conversation(gateway, sim, export, session_id):
    CHAT.send(gateway, session_id, "In time")
    with running_turn(gateway, sim, CHAT, session_id):
        gateway.post(f"/sessions/{session_id}/finish")
    rows, said = export("--format=messages", f"--session={session_id}")
    assert [row["trace_ids"] for row in rows] == [each["trace_ids"] for each in gateway.samples(session_id)]
    assert "1 after_finish" in said


def test_a_log_shows_progress(export, monkeypatch):
    monkeypatch.setattr(progress, "LINE_INTERVAL_S", 0)
    assert "3 of 4 sessions" in export("--has=reward")[1]
