"""`pane db`: checking, measuring and backing up a database."""

import argparse
import json
import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

from gateway.runtime.errors import UsageError
from storage.backup import back_up
from storage.integrity import problems
from storage.schema import StoreError, explain, open_for_inspection
from storage.statistics import statistics


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, summary in (
        ("check", "verify the file, and that every turn can be read"),
        ("stats", "print sizes, counts and the exchanges set aside, as JSON"),
        ("backup", "write a consistent copy to a new file"),
    ):
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        default = os.environ.get("PANE_DB") or "pane.db"
        action.add_argument("--db", type=Path, default=default, metavar="FILE", help="the SQLite file")
        if name == "backup":
            action.add_argument("target", type=Path, help="the file to create")


def run(arguments: argparse.Namespace) -> int:
    try:
        with closing(open_for_inspection(arguments.db)) as db:
            if arguments.action == "check":
                return _check(db)
            if arguments.action == "stats":
                print(json.dumps(statistics(db), indent=2))
            else:
                _back_up(db, arguments.target)
            return 0
    except StoreError as error:
        raise UsageError(str(error)) from error
    except sqlite3.Error as error:
        raise UsageError(explain(error, arguments.db)) from error


def _check(db: sqlite3.Connection) -> int:
    found = 0
    for problem in problems(db):
        print(problem)
        found += 1
    print(f"problems found: {found}" if found else "ok")
    return 1 if found else 0


def _back_up(db: sqlite3.Connection, target: Path) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the draft is cleared away
    try:
        back_up(db, target)
    except (OSError, sqlite3.OperationalError) as error:
        raise UsageError(f"cannot write the backup {target}: {error}") from error
    print(f"wrote {target} ({target.stat().st_size} bytes)")
