"""What the commands that talk to a running gateway share."""

import argparse
import os
from collections.abc import Container
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from gateway.commands.keys import key_from
from gateway.runtime.errors import UsageError
from gateway.runtime.logs import printable

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8090"
TIMEOUT_S = 30.0


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        default=os.environ.get("PANE_URL", "").strip() or DEFAULT_URL,
        help=f"the gateway (default: PANE_URL, or {DEFAULT_URL}); PANE_ADMIN_KEY holds its key, if any",
    )


def moment(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        try:
            return datetime.fromisoformat(text).timestamp()
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is neither a Unix time nor an ISO 8601 one") from None


def session_path(session_id: str) -> str:
    return "/sessions/" + quote(session_id, safe="", errors="replace").replace(".", "%2E")


def admin_headers() -> dict[str, str]:
    key = key_from("PANE_ADMIN_KEY")
    return {"authorization": f"Bearer {key}"} if key else {}


def fetch(
    url: str, path: str, shape: type[T], body: dict[str, Any] | None = None, also_ok: Container[int] = ()
) -> T:
    try:
        return msgspec.json.decode(send(url, path, body, also_ok).content, type=shape)
    except ValueError as error:
        raise UsageError(f"{url} did not answer {path} as Pane does: {printable(str(error))}") from error


def send(
    url: str, path: str, body: dict[str, Any] | None = None, also_ok: Container[int] = ()
) -> httpx.Response:
    """A GET, or with a body a POST."""
    if "," in url:
        raise UsageError("this command talks to one shard; name it with --url")
    headers = admin_headers()
    try:
        reply = httpx.request(
            "GET" if body is None else "POST",
            url.rstrip("/") + path,
            json=body,
            headers=headers,
            timeout=TIMEOUT_S,
            trust_env=False,
            verify=url.lower().startswith("https"),  # loading the certificates takes longer than the call
        )
    except httpx.ReadTimeout as error:
        raise UsageError(f"the gateway at {url} did not answer within {TIMEOUT_S:g} s") from error
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise UsageError(f"cannot reach a gateway at {url}: {error}; set --url or PANE_URL") from error
    if reply.status_code in (401, 403):
        raise UsageError(f"the gateway at {url} refused the request; set PANE_ADMIN_KEY to its admin key")
    if reply.status_code != 200 and reply.status_code not in also_ok:
        raise UsageError(f"{url} answered {path} with {reply.status_code}: {printable(reply.text[:300])}")
    return reply
