"""`pane stalls`: each time an event loop stood still, and where."""

import argparse
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import msgspec

from gateway.commands.connecting import add_url, connect
from gateway.runtime.errors import UsageError
from gateway.runtime.logs import printable
from probes.stalls import Stall, history_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--limit", type=int, default=10, metavar="N", help="show the newest N (default: 10)")
    parser.add_argument(
        "--db", metavar="FILE", help="read the history beside this database, for a gateway that cannot answer"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.limit < 1:
        raise UsageError("bad value for --limit: it must be 1 or more")
    if arguments.db:
        stalls = _saved(arguments.db)
    else:
        with connect(arguments.url) as gateway:
            stalls = gateway.admin("stalls", list[Stall])
    shown = stalls[: arguments.limit]
    for stall in shown:
        print(*map(printable, _describe(stall)), sep="\n", end="\n\n")
    print(f"{len(shown)} of {len(stalls)} stalls, newest first." if stalls else "No stalls.")


def _saved(db: str) -> list[Stall]:
    path = history_path(db)
    if Path(db).is_file() and not path.exists():
        return []
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[Stall])
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the stall history {path}: {error}") from error


def _describe(stall: Stall) -> Iterator[str]:
    began = datetime.fromtimestamp(stall.time).astimezone().isoformat(" ", "seconds")
    yield f"{began}  {stall.process} (pid {stall.pid}) {stall.kind} for {stall.lag_s:.2f} s, {stall.outcome}"
    spent = {
        "on a core": stall.cpu_s,
        "waiting for one": stall.cpu_wait_s,
        "in garbage collection": stall.gc_s,
    }
    yield "  time: " + ", ".join(f"{value:.2f} s {how}" for how, value in spent.items() if value is not None)
    if stall.load:
        yield "  load: " + ", ".join(
            f"{name} {value}".removesuffix(".0") for name, value in stall.load.items()
        )
    if stall.stacks is None:
        yield f"  no stacks: {stall.stacks_note}"
        return
    yield f"  stacks from {stall.stacks_from}" + (f" ({stall.stacks_note}):" if stall.stacks_note else ":")
    yield from (f"    {line}".rstrip() for line in stall.stacks.split("\n"))
