"""`pane report`: where rollout time, and the money for it, goes."""

import argparse
from typing import Any

from gateway.commands.connecting import add_url, connect
from gateway.commands.times import moment

_OPTIONS = {
    "since": "only sessions created since this time (Unix or ISO 8601)",
    "group": "only this group",
    "limit": "the newest so many sessions (default: 10000)",
    "gpus": "GPUs paid for (default: one for each worker that served these rollouts)",
    "gpu_hour": "price of one GPU for an hour",
    "env_hour": "price of one environment for an hour",
}
_TYPES: dict[str, Any] = {"since": moment, "group": str, "limit": int}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    for name, meaning in _OPTIONS.items():
        parser.add_argument("--" + name.replace("_", "-"), type=_TYPES.get(name, float), help=meaning)


def run(arguments: argparse.Namespace) -> None:
    query = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    with connect(arguments.url) as gateway:
        report = gateway.report(query)
    older = "; --limit left older ones out" * report["more"]
    print(f"{report['rollouts']} rollouts in {report['wall_s']:.1f} s{older}\n")
    columns = ("total_s", "p50_s", "p90_s", "p99_s", "max_s")
    print(f"{'seconds':<12}{'share':>7}" + "".join(f"{name.removesuffix('_s'):>11}" for name in columns))
    for part, spread in report["time"].items():
        print(f"{part:<12}{spread['share']:>7.1%}" + "".join(f"{spread[name]:>11.2f}" for name in columns))
    if report["cost"]:
        print(f"\n{'bill':<12}{'share':>7}{'cost':>11}   (GPUs: {report['gpus']:g})")
        for part, bill in report["cost"].items():
            print(f"{part:<12}{bill['share']:>7.1%}{bill['cost']:>11.2f}")
