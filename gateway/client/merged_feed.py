"""Following the feeds of a list of shards."""

import logging
import math
import time

from gateway.client.connection import Steps, decoding
from gateway.client.feed import Feed, rollouts_of, warn_of_lost, warn_of_unnamed_losses
from gateway.client.merging import MergedPage, Merger
from gateway.client.results import Cursor, Rollout

log = logging.getLogger(__name__)

_IDLE_DELAY_S = 0.1


def feed_of(
    urls: list[str], after: Cursor, group_size: int, wait_s: float | None, retry_s: float
) -> "Feed | MergedFeed":
    if len(urls) == 1:
        return Feed(urls[0], after, group_size, wait_s, retry_s)
    return MergedFeed(urls, after, group_size, wait_s, retry_s)


class MergedFeed:
    def __init__(
        self, urls: list[str], after: Cursor, group_size: int, wait_s: float | None, retry_s: float
    ) -> None:
        if group_size < 1:
            raise ValueError(f"A group has at least one member, not {group_size}.")
        try:
            self._merger = Merger({url: url for url in urls}, after, group_size)
        except ValueError as error:
            raise ValueError(f"The cursor {after!r} is not from a list of shards.") from error
        if missing := [url for url in self._merger.names if url not in urls]:
            raise ValueError(
                f"The cursor also follows {', '.join(missing)}, which this client was not given."
            )
        self._cursor = after
        self._wait_s = math.inf if wait_s is None else wait_s
        self._retry_s = retry_s
        self._down_since: dict[str, float] = {}

    def next_group(self) -> Steps[list[Rollout]]:
        """Empty if nothing finished in time. While a shard is down, this keeps trying past that time."""
        deadline, delay_s = time.monotonic() + self._wait_s, 0.0
        while True:
            page = yield from self._merger.page(1, delay_s)
            warn_of_lost([rollout["session_id"] for rollout in page.lost])
            for url, place in page.more_lost.items():
                warn_of_unnamed_losses(url, place)
            self._note_outages(page)
            if page.sessions:
                before, self._cursor = self._cursor, self._merger.cursor
                with decoding("finished rollouts"):
                    return rollouts_of(page.sessions, before, self._cursor)
            if not page.outages and time.monotonic() >= deadline:
                return []
            delay_s = _IDLE_DELAY_S

    def _note_outages(self, page: MergedPage) -> None:
        now = time.monotonic()
        for url in page.outages.keys() - self._down_since.keys():
            log.warning(
                "the feed is interrupted; trying again for %g s: %s", self._retry_s, page.outages[url]
            )
        self._down_since = {url: self._down_since.get(url, now) for url in page.outages}
        for url, since in self._down_since.items():
            if now >= since + self._retry_s and not page.sessions:
                raise page.outages[url]
