"""`pane run`: a harness as one rollout."""

import argparse
import shutil
import signal
import subprocess
import sys
from collections import Counter

from gateway.client.connection import Json
from gateway.client.environment import environment_for
from gateway.client.sessions import replay_order
from gateway.commands.connecting import add_url, connect
from gateway.commands.replay_progress import replay_lines
from gateway.runtime.errors import UsageError
from gateway.runtime.logs import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--session", metavar="ID", help="the session's id (default: a new one)")
    parser.add_argument("--group", help="the session's group")
    parser.add_argument("--keep-open", action="store_true", help="leave finishing, with a reward, to you")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--resume", metavar="SESSION", help="replay it, running its tool calls again, and take over its turns"
    )
    source.add_argument("--fork", metavar="SESSION", help="the same, but its turns are only masked context")
    parser.add_argument(
        "--at",
        metavar="TURN",
        help="go live after this many turns, or after this trace id (default: at the end)",
    )
    parser.add_argument(
        "--on-divergence",
        choices=("follow", "live", "refuse"),
        help="for a request that differs from the record (default: follow)",
    )
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="put -- before it")


def run(arguments: argparse.Namespace) -> int:
    url, command = arguments.url.rstrip("/"), arguments.command
    if shutil.which(command[0]) is None:
        raise UsageError(f"cannot run {command[0]!r}: no such program")
    replay = _replay_order(arguments)
    with connect(url) as gateway:
        if arguments.session and gateway.is_finished(arguments.session):
            raise UsageError(f"the session {arguments.session!r} is finished; name another, or delete it")
        session = gateway.open_session(arguments.session, arguments.group, replay)
        session_id, workers = session["session_id"], gateway.admin("workers", list[Json])
        status = _run_to_its_end(command, _environment(url, session, workers))
        if not arguments.keep_open:
            gateway.finish(session_id, {"exit_status": status})
        turns = gateway.tree(session_id)["nodes"]
        samples, _ = gateway.samples_as_json(session_id, list[Json], {})
        progress = gateway.session(session_id, Json).get("replay")
    lines = _summary(session_id, turns, samples)
    if progress:
        lines += [f"  {line}" for line in replay_lines(progress, "replay: ")]
    for line in lines:
        print(printable(line), file=sys.stderr)
    return status


def _replay_order(arguments: argparse.Namespace) -> Json | None:
    at, on_divergence = arguments.at, arguments.on_divergence
    if arguments.resume is None and arguments.fork is None:
        if at is not None or on_divergence:
            raise UsageError("--at and --on-divergence need --resume or --fork")
        return None
    changes = {"on_divergence": on_divergence} if on_divergence else None
    return replay_order(changes, arguments.resume, arguments.fork, int(at) if at and at.isdecimal() else at)


def _environment(url: str, session: Json, workers: list[Json]) -> dict[str, str]:
    base_url, key = session.get("base_url") or url + session["url"], session["api_key"] or "unused"
    return environment_for(session["session_id"], base_url, key, workers)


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
    if longest := max((len(sample["loss_mask"]) for sample in samples), default=0):
        lines.append(f"  context cost: {tokens / longest:.1f} times the longest sample, of {longest} tokens")
    tallies = {
        "turns": [turn["label"] for turn in turns],
        "prefix breaks": [turn["prefix_break"]["kind"] for turn in turns if turn["prefix_break"]],
        "untrainable turns": [turn["problems"][0].partition(":")[0] for turn in turns if turn["problems"]],
    }
    for title, kinds in tallies.items():
        each = ", ".join(f"{count} {kind}" for kind, count in Counter(kinds).most_common())
        lines.append(f"  {title}: {len(kinds)}" + f" ({each})" * bool(kinds))
    return lines
