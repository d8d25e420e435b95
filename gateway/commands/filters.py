"""The flags that choose sessions, which `pane status` and `pane export` share."""

import argparse
from typing import Any, get_args

from gateway.client.filters import Filters, query_of
from gateway.commands.times import moment
from gateway.queries.figures import State
from gateway.runtime.errors import UsageError

_SORTS = "created_at, reward, turns, tokens, untrainable, breaks or weight_version"
# In `pane export`, --min-version is the sample option that leaves out single turns.
_FLAG_NAMES = {"min_version": "min_rollout_version", "max_version": "max_rollout_version"}


def add_filters(flags: "argparse._ArgumentGroup") -> None:
    """Adds every filter but --group. Each command adds that itself, since `pane export` lets it be repeated."""
    add = flags.add_argument
    add("--metadata", action="append", type=_pair, metavar="KEY=VALUE", help="may be repeated")
    add("--state", choices=get_args(State))
    add("--train", choices=("true", "false"), help="false finds those that were opened with train: false")
    add("--min-reward", type=float, metavar="R")
    add("--max-reward", type=float, metavar="R")
    add("--model", help="with a turn of this model")
    add("--weight-version", type=int, metavar="N", help="whose newest weights are this version")
    add("--min-rollout-version", type=int, metavar="N", help="with no token of older weights")
    add("--max-rollout-version", type=int, metavar="N", help="with no token of newer weights")
    add("--since", type=moment, metavar="TIME", help="created since (Unix or ISO 8601)")
    add("--until", type=moment, metavar="TIME", help="created before")
    add(
        "--has",
        action="append",
        metavar="WHAT",
        help="untrainable, breaks, reward, turns, media, replay or check; may be repeated",
    )
    add("--problem", metavar="NAME", help="with a turn that has this problem")
    add("--note", metavar="NAME", help="with a turn that has this note")
    add("--replay-of", metavar="ID", help="forked or resumed from this session")
    add("--search", default="", metavar="TEXT", help="part of a session's id, group or metadata")
    add("--sort", metavar="KEY", help=f"{_SORTS}; --sort=-KEY puts the highest first")


def filters_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The filters as a URL's query, without the group and the sort."""
    names = Filters.__annotations__.keys() - {"group"}
    filters = {name: getattr(arguments, _FLAG_NAMES.get(name, name)) for name in names}
    pairs = set(filters["metadata"] or ())
    if len(metadata := dict(pairs)) < len(pairs):
        raise UsageError("--metadata gives one key two values, and no session has both")
    try:
        return query_of(filters | {"metadata": metadata, "search": arguments.search or None})
    except ValueError as error:
        raise UsageError(str(error)) from error


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value
