"""Which gateway a command talks to, and what it tells the user when a call fails."""

import argparse
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager

import httpx

from gateway.client.admin import TIMEOUT_S, AdminClient, CallFailed
from gateway.client.connection import HttpResponse
from gateway.client.errors import PaneWarning
from gateway.client.shards import DEFAULT_URL
from gateway.commands.keys import key_from
from gateway.runtime.errors import UsageError
from gateway.runtime.logs import printable


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        default=os.environ.get("PANE_URL", "").strip() or DEFAULT_URL,
        help=f"the gateway (default: PANE_URL, or {DEFAULT_URL}); PANE_ADMIN_KEY holds its key, if any",
    )


@contextmanager
def connect(url: str, *, needs_all_shards: bool = False) -> Iterator[AdminClient]:
    """A call that fails inside the block ends the command with a message.

    So does an answer that lacks a shard, if `needs_all_shards`. Otherwise a warning of that is printed at the end.
    """
    if "," in url:
        raise UsageError("this command talks to one shard or to a front; name it with --url")
    with (
        closing(AdminClient(url, key_from("PANE_ADMIN_KEY"))) as gateway,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("error" if needs_all_shards else "always", PaneWarning)
        try:
            yield gateway
        except CallFailed as failure:
            raise UsageError(_explained(url, failure)) from failure
        except PaneWarning as warning:
            raise UsageError(f"{printable(str(warning))} Try again when it is back.") from warning
        finally:
            for message in dict.fromkeys(str(each.message) for each in caught):
                print(f"pane: {printable(message)}", file=sys.stderr)


def _explained(url: str, failure: CallFailed) -> str:
    match cause := failure.cause:
        case HttpResponse(status=401 | 403):
            return f"the gateway at {url} refused the request; set PANE_ADMIN_KEY to its admin key"
        case HttpResponse(status=status, content=content):
            text = content.decode(errors="replace")
            return f"{url} answered {failure.path} with {status}: {printable(text[:300])}"
        case httpx.ReadTimeout():
            return f"the gateway at {url} did not answer within {TIMEOUT_S:g} s"
        case httpx.RequestError() | httpx.InvalidURL() | UnicodeError():
            return f"cannot reach a gateway at {url}: {cause}; set --url or PANE_URL"
        case _:
            return f"{url} did not answer {failure.path} as Pane does: {printable(str(cause))}"
