"""The command line of the benchmark."""

import argparse
import gc
import os
import platform
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path

import msgspec
import uvloop

from bench import chart
from bench.contenders import CONTENDERS, Contender, from_checkout, pane
from bench.errors import BenchError
from bench.processes import allow_many_sockets
from bench.report import Table, render, tabulate
from bench.runner import Run, start_runner
from bench.upstream.launch import ENGINES
from bench.workloads import FULL, HEADLINE, QUICK, WORKLOADS, Scale

_HEADLINE_CONTENDERS = ("vllm-router", "pane-off", "pane")


def _names(known: Collection[str], text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in known:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
    return names


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench", description="Run Pane and its peers, one after another, on a canned upstream."
    )
    for flag, known in [("--only", list(CONTENDERS)), ("--workloads", list(WORKLOADS))]:
        parser.add_argument(
            flag, type=partial(_names, known), default=known, metavar="NAMES", help=f"of {','.join(known)}"
        )
    parser.add_argument(
        "--pane-with",
        action="append",
        default=[],
        metavar="FLAGS",
        help="also run Pane with these flags, as in --pane-with='--model canned'; may be repeated",
    )
    parser.add_argument(
        "--against", type=Path, metavar="CHECKOUT", help="also run each Pane from this other checkout"
    )
    parser.add_argument(
        "--engine", choices=ENGINES, default="vllm", help="whose replies the upstream writes (default: vllm)"
    )
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", action="store_true", help="fewer sessions and shorter streams")
    size.add_argument(
        "--headline", action="store_true", help="only vllm-router and Pane, with fewer sessions"
    )
    parser.add_argument(
        "--rounds",
        type=int,
        choices=range(1, 21),
        default=3,
        metavar="N",
        help="runs to take the median of (default: 3)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the CPU figures here")
    parser.add_argument(
        "--from-json", type=Path, metavar="FILE", help="run nothing; chart these saved figures"
    )
    arguments = parser.parse_args()
    for flag, path in [("--json", arguments.json), ("--chart", arguments.chart)]:
        if path and not path.parent.is_dir():
            parser.error(f"{flag}: the folder {path.parent} does not exist")
    if arguments.from_json and not arguments.chart:
        parser.error("--from-json needs --chart")
    if arguments.chart and not chart.PANELS.keys() & arguments.workloads:
        parser.error(f"--chart needs the workload {' or '.join(chart.PANELS)}")
    if sys.platform != "linux":
        parser.error("the benchmark reads Linux's CPU clocks and runs only there")
    return arguments


async def _compare(
    contenders: list[Contender], workloads: list[str], scale: Scale, rounds: int, engine: str
) -> tuple[list[Table], list[str]]:
    tables: list[Table] = []
    failures: list[str] = []
    async with start_runner(scale, engine) as runner:
        gc.freeze()
        for name in workloads:
            direct = await runner.direct(WORKLOADS[name])
            runs: dict[str, Run] = {}
            for contender in contenders * rounds:  # in turns, so that a slow spell falls on all
                try:
                    run = await runner.through(contender, WORKLOADS[name])
                except BenchError as error:
                    failures.append(f"{contender.name}, {name}: {error}")
                    continue
                runs[run.name] = run.pooled_with(runs[run.name]) if run.name in runs else run
                if contender.is_pane and run.turns_recorded != run.turns_sent:
                    failures.append(f"{run.name}, {name}: recorded {run.turns_recorded} of {run.turns_sent}")
            for table in tabulate(name, direct, list(runs.values())):
                print(render(table), end="\n\n", flush=True)
                tables.append(table)
    return tables, failures


class _Saved(msgspec.Struct):
    tables: list[Table]


def _redraw(saved: Path, picture: Path) -> int:
    try:
        picture.write_text(chart.draw(msgspec.json.decode(saved.read_bytes(), type=_Saved).tables), "utf-8")
    except (OSError, msgspec.DecodeError, BenchError) as error:
        print(f"FAILED to chart {saved}: {error}", file=sys.stderr)
        return 1
    return 0


def main() -> int:
    arguments = _parse_arguments()
    if arguments.from_json:
        return _redraw(arguments.from_json, arguments.chart)
    names = [name for name in arguments.only if name in _HEADLINE_CONTENDERS or not arguments.headline]
    contenders = [CONTENDERS[name] for name in names] + [pane(f) for f in arguments.pane_with]
    if arguments.against:
        contenders += [from_checkout(each, arguments.against) for each in contenders if each.is_pane]
    scale = QUICK if arguments.quick else HEADLINE if arguments.headline else FULL
    allow_many_sockets()
    try:
        tables, failures = uvloop.run(
            _compare(contenders, arguments.workloads, scale, arguments.rounds, arguments.engine)
        )
    except BenchError as error:
        tables, failures = [], [f"the canned upstream: {error}"]
    if arguments.json:
        machine = {
            "cores": os.cpu_count(),
            "system": platform.platform(),
            "python": platform.python_version(),
        }
        figures = {
            "machine": machine,
            "engine": arguments.engine,
            "scale": scale,
            "rounds": arguments.rounds,
            "tables": tables,
            "failures": failures,
        }
        arguments.json.write_bytes(msgspec.json.format(msgspec.json.encode(figures)) + b"\n")
    if arguments.chart:
        try:
            arguments.chart.write_text(chart.draw(tables), "utf-8")
        except BenchError as error:
            failures.append(f"the chart: {error}")
    for failure in failures:
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
