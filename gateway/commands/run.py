"""`pane run`: a harness as one rollout."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from typing import Any
from urllib.parse import quote

from gateway.commands import remote
from gateway.runtime.errors import UsageError
from gateway.runtime.logs import printable

Json = dict[str, Any]

# The agent must not inherit these: the first opens every route, and the last would outrank its session's key.
_WITHHELD = ("PANE_ADMIN_KEY", "PANE_API_KEY", "PANE_WORKER_KEY", "PANE_CONFIG", "ANTHROPIC_AUTH_TOKEN")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_url(parser)
    parser.add_argument("--session", metavar="ID", help="the session's id (default: a new one)")
    parser.add_argument("--group", help="the session's group")
    parser.add_argument("--keep-open", action="store_true", help="leave finishing, with a reward, to you")
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="put -- before it")


def run(arguments: argparse.Namespace) -> int:
    url, command = arguments.url.rstrip("/"), arguments.command
    if shutil.which(command[0]) is None:
        raise UsageError(f"cannot run {command[0]!r}: no such program")
    if arguments.session and _is_finished(url, arguments.session):
        raise UsageError(f"the session {arguments.session!r} is finished; name another, or delete it")
    session = remote.fetch(
        url, "/sessions", Json, {"session_id": arguments.session, "group": arguments.group}
    )
    workers = remote.fetch(url, "/admin/workers", list[Json])
    path = f"/sessions/{quote(session['session_id'], '/:')}"
    status = _run_to_its_end(command, _environment(url, session, workers))
    if not arguments.keep_open:
        remote.fetch(url, f"{path}/finish", Json, {"metadata": {"exit_status": status}})
    turns = remote.fetch(url, f"{path}/tree", Json)["nodes"]
    samples = remote.fetch(url, f"{path}/samples", list[Json])
    for line in _summary(session["session_id"], turns, samples):
        print(printable(line), file=sys.stderr)
    return status


def _is_finished(url: str, session_id: str) -> bool:
    found = remote.fetch(url, remote.session_path(session_id), object, also_ok=[404, 410])
    return isinstance(found, dict) and bool(found.get("finished_at"))  # a bad id may name another route


def _environment(url: str, session: Json, workers: list[Json]) -> dict[str, str]:
    base_url, key = url + session["url"], session["api_key"] or "unused"
    environment = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    environment.setdefault("ENABLE_TOOL_SEARCH", "false")  # it would change Claude Code's tools midway
    # Tracing would post the key and the rollout to OpenAI.
    environment.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
    if lengths := [worker["max_model_len"] for worker in workers if worker["max_model_len"]]:
        environment.setdefault("CLAUDE_CODE_MAX_CONTEXT_TOKENS", str(min(lengths)))
    if models := [model for worker in workers for model in worker["models"]]:
        # Under a model name that it knows, Claude Code ignores that length.
        environment.setdefault("ANTHROPIC_MODEL", models[0])
    return environment | {
        "PANE_SESSION_ID": session["session_id"],
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": key,
    }


def _run_to_its_end(command: list[str], environment: dict[str, str]) -> int:
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from error
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    status = process.wait()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return status if status >= 0 else 128 - status


def _summary(session_id: str, turns: list[Json], samples: list[Json]) -> list[str]:
    if not turns:
        return [
            f"session {session_id}: no model call arrived; does the command read OPENAI_ or ANTHROPIC_BASE_URL?"
        ]
    trained, tokens = (sum(count(sample["loss_mask"]) for sample in samples) for count in (sum, len))
    lines = [f"session {session_id}", f"  samples: {len(samples)}, with {trained} trained of {tokens} tokens"]
    tallies = {
        "turns": [turn["label"] for turn in turns],
        "prefix breaks": [turn["prefix_break"]["kind"] for turn in turns if turn["prefix_break"]],
        "untrainable turns": [turn["problems"][0].partition(":")[0] for turn in turns if turn["problems"]],
    }
    for title, kinds in tallies.items():
        each = ", ".join(f"{count} {kind}" for kind, count in Counter(kinds).most_common())
        lines.append(f"  {title}: {len(kinds)}" + f" ({each})" * bool(kinds))
    return lines
