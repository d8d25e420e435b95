"""The `pane` command. Each subcommand lives in gateway.commands and is imported only when it is run."""

import argparse
import importlib
import sys

from gateway.runtime.errors import UsageError

COMMANDS = {
    "serve": "run the gateway",
    "run": "run a command in a session of its own, and sum the rollout up",
    "status": "show the workers and the gate of a running gateway, and find and sum up its rollouts",
    "show": "show one session as a tree and a conversation",
    "export": "write samples or conversations to Parquet or JSON Lines",
    "replay": "score a sample again on each worker, and count where it disagrees",
    "report": "split rollout time, and its cost, into model, gate and environment",
    "doctor": "say what a worker supports, and which engine flag adds what is missing",
    "verify": "check that rollouts on your own workers are recorded exactly, and measure what Pane adds",
    "stalls": "show each time an event loop of a gateway stood still, with its stacks",
    "profile": "write a flame graph of a gateway that runs on this host",
    "db": "check, measure or back up a database, also while a gateway uses it",
    "demo": "run rollouts through the gateway on simulated workers",
}


def _version() -> str:
    from importlib.metadata import version  # imported here, because it is slow to load

    return f"pane {version('pane-gateway')}"


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="pane", allow_abbrev=False, description="A model gateway for reinforcement learning."
    )
    version = _version() if "--version" in argv else ""
    parser.add_argument("--version", action="version", version=version)
    subcommands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subcommands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            command = importlib.import_module(f"gateway.commands.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments) or 0)
    except UsageError as error:
        print(f"pane: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
