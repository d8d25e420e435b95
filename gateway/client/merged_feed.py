"""Several shards' feeds as one. No shard sees a whole group, so groups are put together here."""

import json
import logging
import math
import time
from collections import deque
from typing import Any, NamedTuple, TypeVar

import msgspec

from gateway.client.connection import HttpRequest, Steps, decoding
from gateway.client.errors import PaneError
from gateway.client.feed import Feed, is_outage, warn_of_lost, warn_of_unnamed_losses
from gateway.client.results import Cursor, Rollout

log = logging.getLogger(__name__)

T = TypeVar("T")

_IDLE_DELAY_S = 0.1

_Member = tuple[int, int]  # an index into the shards, and a place in that shard's feed


class _Entry(NamedTuple):
    rollout: dict[str, Any]
    place: int  # in its shard's feed
    lost: bool  # retention has removed it, but it still counts towards its group


class _State(msgspec.Struct, forbid_unknown_fields=True):
    """What a cursor holds."""

    read: dict[str, int]  # how far, by shard
    waiting: dict[str, list[_Member]] = {}  # by group, the members read so far of each incomplete group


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
        self._state = _state_of(after, urls)
        self._urls = list(self._state.read)
        self._cursor = after
        self._group_size = group_size
        self._wait_s = math.inf if wait_s is None else wait_s
        self._retry_s = retry_s
        self._heads: dict[int, deque[_Entry]] = {}  # each shard's next entries, if it has any
        self._lost_members: dict[_Member, _Entry] = {}  # of incomplete groups; they need not be read again
        self._untold: list[str] = []  # a run of losses makes one warning
        self._down_since: dict[str, float] = {}

    def next_group(self) -> Steps[list[Rollout]]:
        """Empty if nothing finished in time. While a shard is down, this keeps trying past that time."""
        deadline, delay_s = time.monotonic() + self._wait_s, 0.0
        while True:
            for shard in range(len(self._urls)):
                if shard not in self._heads:
                    yield from self._bearing_outages(self._peek(shard, delay_s))
                    delay_s = 0.0
            if self._heads:
                # Take the oldest first. Otherwise one shard could run ahead into a later group of the same name.
                shard = min(self._heads, key=lambda shard: self._heads[shard][0].rollout["finished_at"])
                if group := (yield from self._bearing_outages(self._advance(shard))):
                    self._tell_losses()
                    return self._with_cursors(group)
                if group is not None:
                    continue
                del self._heads[shard]
            else:
                self._tell_losses()
                if not self._down_since and time.monotonic() >= deadline:
                    return []
            delay_s = _IDLE_DELAY_S

    def _tell_losses(self) -> None:
        lost, self._untold = self._untold, []
        warn_of_lost(lost)

    def _bearing_outages(self, steps: Steps[T]) -> Steps[T | None]:
        try:
            return (yield from steps)
        except PaneError as error:
            if not is_outage(error) or time.monotonic() >= min(self._down_since.values()) + self._retry_s:
                raise
            return None

    def _peek(self, shard: int, delay_s: float) -> Steps[None]:
        url = self._urls[shard]
        entries, place = yield from self._read(url, self._state.read[url], delay_s)
        if entries:
            self._heads[shard] = deque(entries)
        else:
            self._state.read[url] = place

    def _advance(self, shard: int) -> Steps[list[dict[str, Any]]]:
        """The group that a shard's next rollout completes, if any. A failure changes nothing."""
        url, state, heads = self._urls[shard], self._state, self._heads[shard]
        entry = heads[0]
        group, name = [entry], entry.rollout.get("group")
        if self._group_size > 1 and not entry.rollout.get("train", True):
            group = []
        elif name is not None and self._group_size > 1:
            earlier = state.waiting.get(name, [])
            if len(earlier) + 1 < self._group_size:
                state.waiting[name], group = [*earlier, (shard, entry.place)], []
                if entry.lost:
                    self._lost_members[shard, entry.place] = entry
            else:
                group = [*(yield from self._read_again(earlier)), entry]
                del state.waiting[name]
        state.read[url] = heads.popleft().place
        if not heads:
            del self._heads[shard]
        self._untold += [member.rollout["session_id"] for member in group if member.lost]
        return [member.rollout for member in group if not member.lost]

    def _read_again(self, members: list[_Member]) -> Steps[list[_Entry]]:
        """Without those that the trainer has deleted since."""
        found = []
        for shard, place in members:
            if lost := self._lost_members.pop((shard, place), None):
                found.append(lost)
            else:
                entries, _ = yield from self._read(self._urls[shard], place - 1, 0.0)
                found += [entry for entry in entries if entry.place == place]
        return found

    def _read(self, url: str, after: int, delay_s: float) -> Steps[tuple[list[_Entry], int]]:
        """The shard's next rollout, after the lost ones that come before it, and the place reached."""
        try:
            reply = yield HttpRequest(f"{url}/finished", query={"after": after, "limit": 1}, delay_s=delay_s)
        except PaneError as error:
            if is_outage(error) and url not in self._down_since:
                self._down_since[url] = time.monotonic()
                log.warning("the feed is interrupted; trying again for %g s: %s", self._retry_s, error)
            raise
        self._down_since.pop(url, None)
        with decoding("finished rollouts"):
            page = json.loads(reply.content)
            entries = [_Entry(rollout, rollout["cursor"], lost=True) for rollout in page.get("lost", [])]
            entries += [_Entry(rollout, page["cursor"], lost=False) for rollout in page["sessions"]]
            reached = page["cursor"]
        if page.get("more_lost"):
            warn_of_unnamed_losses(url, after)
        return entries, reached

    def _with_cursors(self, group: list[dict[str, Any]]) -> list[Rollout]:
        cursors = [self._cursor] * (len(group) - 1) + [msgspec.json.encode(self._state).decode()]
        self._cursor = cursors[-1]
        with decoding("finished rollouts"):
            return [
                msgspec.convert(session | {"cursor": cursor}, Rollout)
                for session, cursor in zip(group, cursors, strict=True)
            ]


def _state_of(cursor: Cursor, urls: list[str]) -> _State:
    try:
        state = _State({}) if cursor in (0, "0") else msgspec.json.decode(str(cursor), type=_State)
    except msgspec.DecodeError as error:
        raise ValueError(f"The cursor {cursor!r} is not from a list of shards.") from error
    if missing := [url for url in state.read if url not in urls]:
        raise ValueError(f"The cursor also follows {', '.join(missing)}, which this client was not given.")
    state.read |= {url: 0 for url in urls if url not in state.read}
    return state
