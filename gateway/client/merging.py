"""Several shards' feeds as one, for a front and for a client with a list of URLs.

No shard sees a whole group, so groups are put together here. The cursor holds how far each shard has been read, and
where the members are of each group that is not yet whole. So a group comes once, whatever its members' order.
"""

import json
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from gateway.client.connection import HttpRequest, Json, Steps, decoding
from gateway.client.errors import PaneError
from gateway.client.feed import is_outage
from gateway.client.results import Cursor

_Member = tuple[int, int]  # an index into the shards, and a place in that shard's feed


class _Entry(NamedTuple):
    rollout: Json
    place: int  # in its shard's feed
    fate: Literal["stored", "lost", "deleted"]  # each counts towards its group


class _State(msgspec.Struct, forbid_unknown_fields=True):
    read: dict[str, int]  # how far, by shard
    waiting: dict[str, list[_Member]] = {}  # by group, the members read so far of each incomplete group


@dataclass(slots=True)
class MergedPage:
    sessions: list[Json] = field(default_factory=list)
    lost: list[Json] = field(default_factory=list)
    # The shards that lost more rollouts than they can name, each with the place after which they lost them.
    more_lost: dict[str, int] = field(default_factory=dict)
    outages: dict[str, PaneError] = field(default_factory=dict)  # by shard


def _abandoned(group: list[_Entry]) -> int:
    """How many of the first members belong to an earlier use of the group's name.

    As on one gateway, deleting all of a group frees its name. With groups of 3, these are not one group:

        a, b    finished, and then both were deleted       abandoned, so this returns 2
        c       began after that, under the same name      waits for two more members
    """
    count, deleted_at = 0, 0.0
    for index, member in enumerate(group[:-1], 1):
        if not member.rollout.get("deleted_at"):
            break
        deleted_at = max(deleted_at, member.rollout["deleted_at"])
        began = [each.rollout["created_at"] for each in group[index:] if each.fate == "stored"]
        if began and deleted_at < min(began):
            count = index
    return count


class Merger:
    """`urls` are those of the shards that can be asked, by the names that stand in the cursor."""

    def __init__(self, urls: Mapping[str, str], after: Cursor, group_size: int) -> None:
        """Raises ValueError if the cursor is not one of a merged feed."""
        self._state = _State({}) if after in (0, "0") else msgspec.json.decode(str(after), type=_State)
        self._state.read |= {name: 0 for name in urls if name not in self._state.read}
        self.names = list(self._state.read)
        if any(
            not 0 <= shard < len(self.names)
            for members in self._state.waiting.values()
            for shard, _ in members
        ):
            raise ValueError("it names a member on no shard")
        self._urls = urls
        self._group_size = group_size
        self._heads: dict[int, deque[_Entry]] = {}  # each shard's next entries, if it has any
        self._lost_members: dict[_Member, _Entry] = {}  # of incomplete groups; they need not be read again
        self._older_shards: set[int] = set()  # those of a release that does not list deleted members

    @property
    def cursor(self) -> str:
        return msgspec.json.encode(self._state).decode()

    def page(self, limit: int, delay_s: float = 0.0) -> Steps[MergedPage]:
        """Whole groups, until there are `limit` rollouts or no more. A shard that is down is passed over."""
        page = MergedPage()
        idle = {shard for shard, name in enumerate(self.names) if name not in self._urls}
        while len(page.sessions) < limit:
            for shard in sorted(set(range(len(self.names))) - idle - self._heads.keys()):
                if not (yield from self._peek(shard, page, delay_s)):
                    idle.add(shard)
                delay_s = 0.0
            if not (ready := self._heads.keys() - idle):
                break
            # Take the oldest first. Otherwise one shard could run ahead into a later group of the same name.
            shard = min(ready, key=lambda shard: self._heads[shard][0].rollout.get("finished_at", 0))
            if (group := (yield from self._advance(shard, page))) is None:
                idle.add(shard)
            else:
                page.sessions += [member.rollout for member in group if member.fate == "stored"]
                page.lost += [member.rollout for member in group if member.fate == "lost"]
        return page

    def _peek(self, shard: int, page: MergedPage, delay_s: float) -> Steps[bool]:
        """Fetches the shard's next entries into `_heads`. Returns whether it had any."""
        name = self.names[shard]
        if (found := (yield from self._read(shard, self._state.read[name], page, delay_s))) is None:
            return False
        entries, reached = found
        if entries:
            self._heads[shard] = deque(entries)
        else:
            self._state.read[name] = reached
        return bool(entries)

    def _advance(self, shard: int, page: MergedPage) -> Steps[list[_Entry] | None]:
        """The group that a shard's next rollout completes, if any. None if a member's shard is down."""
        state, heads = self._state, self._heads[shard]
        entry = heads[0]
        group, name = [entry], entry.rollout.get("group")
        if self._group_size > 1 and not entry.rollout.get("train", True):
            group = []
        elif name is not None and self._group_size > 1:
            earlier = state.waiting.get(name, [])
            if len(earlier) + 1 < self._group_size:
                state.waiting[name], group = [*earlier, (shard, entry.place)], []
                if entry.fate != "stored":
                    self._lost_members[shard, entry.place] = entry
            elif (members := (yield from self._read_again(earlier, page))) is None:
                return None
            else:
                group = [*members, entry]
                if abandoned := _abandoned(group) if len(members) == len(earlier) else 0:
                    state.waiting[name], group = [*earlier[abandoned:], (shard, entry.place)], []
                else:
                    del state.waiting[name]
                for member in earlier:
                    self._lost_members.pop(member, None)
        state.read[self.names[shard]] = heads.popleft().place
        if not heads:
            del self._heads[shard]
        return group

    def _read_again(self, members: list[_Member], page: MergedPage) -> Steps[list[_Entry] | None]:
        """Reads these members from their shards, leaving out those whose shard was given up. None if one is down."""
        entries = []
        for shard, place in members:
            if lost := self._lost_members.get((shard, place)):
                entries.append(lost)
            elif self.names[shard] not in self._urls:
                page.more_lost[self.names[shard]] = place - 1
            elif (found := (yield from self._read(shard, place - 1, page, 0.0))) is None:
                return None
            else:
                entries += [entry for entry in found[0] if entry.place == place]
        return entries

    def _read(
        self, shard: int, after: int, page: MergedPage, delay_s: float
    ) -> Steps[tuple[list[_Entry], int] | None]:
        """The shard's entries up to its next stored rollout, and the place reached. None if the shard is down."""
        name, query = self.names[shard], {"after": after, "limit": 1}
        if name in page.outages:
            return None
        with_deleted = self._group_size > 1 and shard not in self._older_shards
        try:
            query |= {"deleted": True} if with_deleted else {}
            reply = yield HttpRequest(f"{self._urls[name]}/finished", query=query, delay_s=delay_s)
        except PaneError as error:
            if with_deleted and error.status == 400 and "deleted" in str(error):
                self._older_shards.add(shard)
                return (yield from self._read(shard, after, page, 0.0))
            if not is_outage(error):
                raise
            page.outages[name] = error
            return None
        with decoding("finished rollouts"):
            answer = json.loads(reply.content)
            entries = [_Entry(each, each["cursor"], "lost") for each in answer.get("lost", [])]
            entries += [_Entry(each, each["cursor"], "deleted") for each in answer.get("deleted", [])]
            entries += [_Entry(each, answer["cursor"], "stored") for each in answer["sessions"]]
            if answer.get("more_lost"):
                page.more_lost.setdefault(name, after)
            return sorted(entries, key=lambda entry: entry.place), answer["cursor"]
