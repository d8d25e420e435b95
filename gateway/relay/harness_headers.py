"""What a request's headers say of its place in a rollout."""

from typing import NamedTuple

from gateway.http.refusal import Refusal
from gateway.relay.downstream import Downstream
from storage.vocabulary import ASIDE, MAIN

MAX_AGENT_CHARS = 200
_KINDS = {
    "main": "turn",
    "turn": "turn",
    "subagent": "turn",
    "summary": "summary",
    "subagent_summary": "summary",
    "aside": ASIDE,
}


class AgentHeaders(NamedTuple):
    agent: str | None = None  # MAIN, or a subagent's name
    kind: str | None = None  # "turn", "summary" or ASIDE
    source: str | None = None


def agent_headers_of(client: Downstream) -> AgentHeaders:
    header = client.header
    agent, kind = header(b"x-pane-agent"), header(b"x-pane-kind").lower().replace("-", "_").replace(" ", "_")
    if kind and kind not in _KINDS:
        raise Refusal(400, "bad_header", f"X-Pane-Kind must be one of {', '.join(_KINDS)}.")
    if agent or kind:
        unnamed = "subagent" if kind.startswith("subagent") else MAIN if kind == "main" else None
        return AgentHeaders(agent[:MAX_AGENT_CHARS] or unnamed, _KINDS.get(kind), "pane_header")
    if header(b"x-claude-code-session-id"):
        agent = header(b"x-claude-code-agent-id") or MAIN
    elif header(b"thread-id"):  # Codex
        agent = header(b"thread-id") if header(b"x-codex-parent-thread-id") else MAIN
        compacts = '"request_kind":"compaction"' in header(b"x-codex-turn-metadata").replace(" ", "")
        kind = "summary" if compacts else ""
    elif header(b"x-parent-session-id"):  # opencode
        agent = header(b"x-session-id")
    else:
        agent = header(b"x-claude-code-agent-id")
    return AgentHeaders(agent[:MAX_AGENT_CHARS], kind or None, "harness_header") if agent else AgentHeaders()


def session_named_by(client: Downstream) -> tuple[str, str]:
    """The session that the headers name, and its parent. Either may be empty."""
    header = client.header
    if named := header(b"x-session-id"):  # opencode's subagents have ids of their own
        return named, header(b"x-parent-session-id")
    codex = header(b"session-id") if header(b"thread-id") else ""
    return header(b"x-claude-code-session-id") or codex, header(b"x-parent-session-id")
