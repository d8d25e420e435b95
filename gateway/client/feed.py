"""Following one gateway's feed of finished rollouts."""

import json
import logging
import math
import time
import warnings

import msgspec

from gateway.client.connection import HttpRequest, HttpResponse, Json, Steps, decoding
from gateway.client.errors import LostRolloutsWarning, PaneError
from gateway.client.results import Cursor, Rollout

log = logging.getLogger(__name__)

_POLL_S = 20.0
_RETRY_DELAY_S = 0.25
_NAMES_SHOWN = 10
_MAX_CURSOR_IN_URL = 4000


def is_outage(error: PaneError) -> bool:
    return error.code == "unreachable" or error.status in (502, 503, 504)


def warn_of_lost(session_ids: list[str]) -> None:
    if session_ids:
        names = ", ".join(session_ids[:_NAMES_SHOWN]) + ", ..." * (len(session_ids) > _NAMES_SHOWN)
        message = f"Retention removed finished rollouts before they were read ({len(session_ids)}): {names}."
        warnings.warn(LostRolloutsWarning(message, session_ids), stacklevel=1)


def warn_of_unnamed_losses(url: str, after: Cursor) -> None:
    message = f"Retention on {url} removed more rollouts after the cursor {after} than it can name."
    warnings.warn(LostRolloutsWarning(message), stacklevel=1)


def rollouts_of(group: list[Json], before: Cursor, after: Cursor) -> list[Rollout]:
    """Only the last member gets the cursor `after`, so a trainer that stops midway is given the whole group again."""
    return [
        msgspec.convert(session | {"cursor": after if number == len(group) else before}, Rollout)
        for number, session in enumerate(group, 1)
    ]


class Feed:
    def __init__(
        self, url: str, after: Cursor, group_size: int, wait_s: float | None, retry_s: float
    ) -> None:
        self._url = url
        self._cursor = after
        self._group_size = group_size
        self._wait_s = math.inf if wait_s is None else wait_s
        self._retry_s = retry_s

    def next_group(self) -> Steps[list[Rollout]]:
        """The next whole group, or an empty list if nothing finished in time."""
        deadline = time.monotonic() + self._wait_s
        while True:
            reply = yield from self._poll(deadline)
            with decoding("finished rollouts"):
                page = json.loads(reply.content)
                group = rollouts_of(page["sessions"], self._cursor, page["cursor"])
                lost = [rollout["session_id"] for rollout in page.get("lost", [])]
            warn_of_lost(lost)
            if page.get("more_lost"):
                warn_of_unnamed_losses(self._url, self._cursor)
            self._cursor = page["cursor"]
            if group or time.monotonic() >= deadline:
                return group

    def _poll(self, deadline: float) -> Steps[HttpResponse]:
        give_up_at: float | None = None
        while True:
            # A retry only asks whether the gateway is back, so it does not wait for a rollout.
            wait_s = 0.0 if give_up_at else round(min(max(deadline - time.monotonic(), 0.0), _POLL_S), 3)
            # A page has one cursor. With a limit of 1 it holds one rollout or group, so each gets its own.
            query = {"after": self._cursor, "group_size": self._group_size, "limit": 1, "wait_s": wait_s}
            try:
                delay_s = _RETRY_DELAY_S if give_up_at else 0
                is_long = len(str(self._cursor)) > _MAX_CURSOR_IN_URL  # only a front's can be
                reply: HttpResponse = yield HttpRequest(
                    f"{self._url}/finished",
                    query if is_long else None,
                    None if is_long else query,
                    silent_s=wait_s,
                    delay_s=delay_s,
                )
                return reply
            except PaneError as error:
                if not is_outage(error):
                    raise
                if give_up_at is None:
                    give_up_at = time.monotonic() + self._retry_s
                    log.warning("the feed is interrupted; trying again for %g s: %s", self._retry_s, error)
                if time.monotonic() >= give_up_at:
                    raise
