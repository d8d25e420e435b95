"""`pane export`: the samples or conversations of many sessions, as one Parquet or JSON Lines file."""

import argparse
import os
import signal
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from gateway.client.admin import AdminClient, CallFailed
from gateway.client.connection import HttpResponse
from gateway.commands import export_formats
from gateway.commands.connecting import add_url, connect
from gateway.commands.conversations import ChosenSession
from gateway.commands.filters import add_filters, filters_of
from gateway.commands.progress import progress
from gateway.runtime.errors import UsageError
from gateway.runtime.logs import printable
from gateway.training.selection import SampleOptions

_OPTIONS = {
    "layout": "packed (default), turns or tree",
    "weights": "uniform (default), branch_share or rollout_mean",
    "max_paths": "keep this many paths of a session, the main agent's first",
    "max_tokens": "leave out turns longer than this, with their prompt",
    "min_version": "leave out turns sampled by older weights",
    "max_staleness": "leave out turns more than this many versions behind",
    "status": "keep only complete, or only truncated turns",
    "exclude_notes": "leave out turns with any of these notes, separated by commas",
    "include_superseded": "also train attempts that the harness abandoned",
    "include_mixed": "also train turns whose weight versions are not proved",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="ends in .parquet or .jsonl")
    parser.add_argument(
        "--format",
        choices=("samples", "messages"),
        default="samples",
        help="samples of token ids (default), or conversations for supervised training, as .jsonl",
    )
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")
    add_url(parser)
    which = parser.add_argument_group("which sessions (default: all; each flag narrows the choice)")
    which.add_argument("--session", action="append", metavar="ID", help="this one; may be repeated")
    which.add_argument("--group", action="append", help="those of this group; may be repeated")
    which.add_argument("--finished", action="store_true", help="those that have finished")
    add_filters(which)
    which.add_argument("--limit", type=int, metavar="N", help="the first N by --sort, or else the newest N")
    how = parser.add_argument_group("sample options")
    for name, meaning in _OPTIONS.items():
        action = "store_true" if name.startswith("include_") else "store"
        how.add_argument(f"--{name.replace('_', '-')}", action=action, default=None, help=meaning)


def run(arguments: argparse.Namespace) -> int:
    path, options = arguments.file, _options(arguments)
    write = _writer(path, arguments.format, options)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the unfinished file is removed
    counts: list[int] = []  # of rows, for each session
    left_out: Counter[str] = Counter()
    with (
        _whole_or_absent(path, arguments.force) as file,
        connect(arguments.url, needs_all_shards=True) as gateway,
    ):
        sessions = _chosen(gateway, arguments)
        with progress(len(sessions), "session") as advance:

            def on_written(count: int, reasons: dict[str, int]) -> None:
                counts.append(count)
                left_out.update(reasons)
                advance()

            try:
                write(gateway, sessions, options, file, on_written)
            except CallFailed as failure:
                raise UsageError(f"nothing was written: {_explained(arguments.url, failure)}") from failure
    rows, empty = "conversations" if arguments.format == "messages" else "samples", counts.count(0)
    print(f"Wrote {sum(counts)} {rows} of {len(sessions) - empty} sessions to {path}")
    if left_out:
        print("Turns left out: " + ", ".join(f"{count} {why}" for why, count in left_out.most_common()))
    if empty:
        print(f"Sessions with nothing to train: {empty}")
    if lacking := sum(session.may_lack_turns for session in sessions):
        print(f"Sessions that may lack turns (see the column may_lack_turns): {lacking}", file=sys.stderr)
    return 0


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    try:
        options = msgspec.convert(given, SampleOptions, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"bad sample option: {error}") from error
    return {name: getattr(options, name) for name in given}


def _writer(path: Path, kind: str, options: dict[str, Any]) -> Callable[..., None]:
    if kind == "messages":
        if path.suffix != ".jsonl":
            raise UsageError(f"--format messages writes JSON Lines, so the name {path} must end in .jsonl")
        if options:
            raise UsageError(f"--{min(options).replace('_', '-')} is an option of samples, not of messages")
        return export_formats.write_messages
    if path.suffix == ".parquet":
        return export_formats.write_parquet
    if path.suffix == ".jsonl":
        return export_formats.write_json_lines
    raise UsageError(f"cannot tell the format of {path}: its name must end in .parquet or .jsonl")


def _chosen(gateway: AdminClient, arguments: argparse.Namespace) -> list[ChosenSession]:
    """In the order of --sort, or else as --session names them, or else the oldest first."""
    if arguments.limit is not None and arguments.limit < 1:
        raise UsageError("--limit must be at least 1")
    groups = set(arguments.group or ())
    for group in sorted(groups):
        if not gateway.sessions(list[ChosenSession], {"group": group, "limit": 1}):
            raise UsageError(f"no session is in the group {group!r}, so nothing was written")
    query = filters_of(arguments) | ({"sort": arguments.sort} if arguments.sort else {})
    named = {session_id: gateway.session(session_id, ChosenSession) for session_id in arguments.session or ()}
    if named and not query:
        found = list(named.values())
    else:
        found = gateway.sessions(
            list[ChosenSession], query | ({"group": min(groups)} if len(groups) == 1 else {})
        )
    if named and not arguments.sort:
        passing = {session.session_id for session in found}
        found = [session for session in named.values() if session.session_id in passing]
    chosen = [
        session
        for session in found
        if (not named or session.session_id in named)
        and (not groups or session.group in groups)
        and (not arguments.finished or session.finished_at is not None)
    ][: arguments.limit]
    if not chosen:
        raise UsageError("no session matches, so nothing was written")
    return chosen if named or arguments.sort else chosen[::-1]


@contextmanager
def _whole_or_absent(path: Path, force: bool) -> Iterator[BinaryIO]:
    def refuse_to_replace() -> None:
        if os.path.lexists(path) and not force:
            raise UsageError(f"{path} exists; pass --force to replace it")

    refuse_to_replace()
    partial = path.with_name(f".pane-export-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            refuse_to_replace()  # it may have appeared meanwhile
            partial.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _explained(url: str, failure: CallFailed) -> str:
    if isinstance(reply := failure.cause, HttpResponse):
        return f"{url} answered {reply.status}: {printable(reply.content[:300].decode(errors='replace'))}"
    return f"the answer of {url} broke off ({failure.cause}); was a session deleted?"
