"""`pane run`, and sessions that come from a harness's own headers."""

import json
import os
import subprocess
import sys

import pytest

from tests.sessions.test_lineage import user
from tests.support.gateway import Gateway

AGENT = """
import json, os, urllib.request
for base, route, key in (("OPENAI", "chat/completions", "authorization"), ("ANTHROPIC", "v1/messages", "x-api-key")):
    body = json.dumps({"model": "sim", "max_tokens": 99, "messages": [{"role": "user", "content": base}]}).encode()
    secret = "Bearer " * (base == "OPENAI") + os.environ[f"{base}_API_KEY"]
    request = urllib.request.Request(f"{os.environ[f'{base}_BASE_URL']}/{route}", body, {key: secret})
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
print(json.dumps(dict(os.environ)))
raise SystemExit(3)
"""


def pane_run(gateway, *arguments, **env):
    command = [sys.executable, "-m", "gateway", "run", "--url", gateway.url, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=60)


def test_a_command_runs_as_one_rollout_without_the_admin_key(tmp_path, sim):
    key = {"PANE_ADMIN_KEY": "admin-SECRET"}
    with Gateway(tmp_path, [sim.url], env=key) as gateway:
        ended = pane_run(gateway, "--session", "task 1/a", "--", sys.executable, "-c", AGENT, **key)
        session = gateway.get("/sessions/task 1/a")
        dialects = [trace["dialect"] for trace in gateway.traces("task 1/a")]
        lengths = [len(sample["token_ids"]) for sample in gateway.samples(session["session_id"])]
    assert ended.returncode == 3, ended.stderr
    assert "admin-SECRET" not in ended.stdout
    assert json.loads(ended.stdout)["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == str(sim.options.max_model_len)
    assert dialects == ["openai", "anthropic"]
    assert (session["metadata"], bool(session["finished_at"])) == ({"exit_status": 3}, True)
    assert "samples: 2" in ended.stderr
    assert f"context cost: {sum(lengths) / max(lengths):.1f} times" in ended.stderr
    assert "prefix breaks: 0" in ended.stderr


def test_a_missing_program_and_a_silent_one_are_named(gateway, session_id):
    missing = pane_run(gateway, "--", "no-such-program")
    assert (missing.returncode, "no such program" in missing.stderr) == (2, True)
    assert "no model call" in pane_run(gateway, "--session", session_id, "--keep-open", "--", "true").stderr
    assert gateway.get(f"/sessions/{session_id}")["finished_at"] is None


@pytest.mark.parametrize(
    "headers",
    [
        [
            {"x-claude-code-session-id": "ID"},
            {"x-claude-code-session-id": "ID", "x-claude-code-agent-id": "a"},
            {"x-claude-code-session-id": "ID", "x-claude-code-agent-id": "b"},
        ],
        [
            {"session-id": "ID", "thread-id": "ID"},
            {"session-id": "ID", "thread-id": "a", "x-codex-parent-thread-id": "ID"},
            {"session-id": "ID", "thread-id": "b", "x-codex-parent-thread-id": "a"},
        ],
        [
            {"x-session-id": "ID"},
            {"x-session-id": "a", "x-parent-session-id": "ID"},
            {"x-session-id": "b", "x-parent-session-id": "a"},
        ],
    ],
    ids=["Claude Code", "Codex", "opencode"],
)
def test_subagents_make_one_tree_without_the_prefix(gateway, session_id, headers):
    for number, each in enumerate(headers):
        named = {name: value.replace("ID", session_id) for name, value in each.items()}
        gateway.http.post("/v1/chat/completions", json={"messages": [user(str(number))]}, headers=named)
    paths = gateway.get(f"/sessions/{session_id}/tree")["paths"]
    assert [(path["agent"], path["label"]) for path in paths] == [
        ("main", "main"),
        ("a", "subagent"),
        ("b", "subagent"),
    ]


def test_a_finished_session_is_not_run_again(gateway, session_id):
    runs = [pane_run(gateway, "--session", session_id, "--group", group, "--", "true") for group in "ab"]
    assert [run.returncode for run in runs] == [0, 2]
    assert gateway.get(f"/sessions/{session_id}")["group"] == "a"


def test_a_fork_and_a_resume_tell_what_was_replayed(gateway, session_id):
    def run(name, *flags, agent=AGENT):
        return pane_run(gateway, "--session", session_id + name, *flags, "--", sys.executable, "-c", agent)

    run("")
    assert "1 of 1 turns forked" in run("-fork", "--fork", session_id, "--at", "1").stderr
    assert [bool(trace["replay_of"]) for trace in gateway.traces(f"{session_id}-fork")] == [True, False]
    changed = AGENT.replace('"content": base', '"content": base + " again"')
    resumed = run("-resumed", "--resume", session_id, "--on-divergence", "live", agent=changed).stderr
    show = [sys.executable, "-m", "gateway", "show", f"{session_id}-resumed", "--url", gateway.url]
    for told in (resumed, subprocess.run(show, capture_output=True, text=True, timeout=60).stdout):
        assert "0 of 2 turns resumed" in told
        assert "request 1 differs in message 0 (went live)" in told and "OPENAI again" in told
    for flags, cause in ((["--resume", session_id], "trains these turns"), (["--at", "1"], "need --resume")):
        refused = run("-refused", *flags)
        assert (refused.returncode, cause in refused.stderr) == (2, True)
