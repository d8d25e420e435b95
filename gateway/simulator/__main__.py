"""python -m gateway.simulator --port P: one simulated worker on loopback, until it is interrupted."""

import argparse
import signal
from dataclasses import fields
from pathlib import Path

from jinja2 import TemplateError

from gateway.simulator import Options, running


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m gateway.simulator", description="A simulated vLLM or SGLang worker."
    )
    for option in fields(Options):
        flag, default = "--" + option.name.replace("_", "-"), option.default
        shown = "default: %(default)s"
        if option.name == "chat_template":
            parser.add_argument(flag, metavar="FILE", help="default: ChatML with hermes tool calls")
        elif isinstance(default, bool):
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, default=default, help=shown)
        elif isinstance(default, tuple):
            parser.add_argument(flag, nargs="*", default=default, metavar="TOKEN", help=shown)
        else:
            parser.add_argument(
                flag, type=str if default is None else type(default), default=default, help=shown
            )
    return parser


def main() -> None:
    parser = _parser()
    values = vars(parser.parse_args())
    endings = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, endings)
    try:
        if values["chat_template"]:
            values["chat_template"] = Path(values["chat_template"]).read_text()
        with running(Options(**values)) as simulator:
            print(simulator.url, flush=True)
            signal.sigwait(endings)
    except (OSError, OverflowError, ValueError, TemplateError) as error:
        parser.exit(1, f"The simulator cannot start: {error}\n")


if __name__ == "__main__":
    main()
