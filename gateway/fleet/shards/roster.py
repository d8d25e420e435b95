"""The front's list of its shards, and its way to reach all of them."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from typing import TypeVar

from gateway.fleet.fleet import Fleet
from gateway.fleet.shards.messages import CATCH_UP_PATH, Entry, FleetView, Load, call
from gateway.http.pool import Pool, UpstreamError, bearer
from gateway.http.refusal import Refusal
from gateway.http.url import http_url
from gateway.runtime.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

CATCH_UP_S = 5.0
EVEN_SHARE = 0.1  # this much of each cache is split evenly, so that an idle shard has room to begin with
_RETRY_S = 0.1


class Shard:
    def __init__(self, shard_id: str, url: str, admin_key: str | None) -> None:
        self.id = shard_id
        self.url = url
        self.pool = Pool(url, bearer(admin_key))
        self.heard_at = time.monotonic()
        self.load: Load | None = None


class Roster:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self._settings = settings
        self._fleet = fleet
        # In the order that they joined.
        self.shards = {name: Shard(name, url, settings.admin_key) for name, url in fleet.saved.shards.items()}

    def is_silent(self, shard: Shard) -> bool:
        return time.monotonic() - shard.heard_at > 2 * self._settings.health_interval_s + 1

    async def view_for(self, load: Load, caller_host: str) -> FleetView:
        """Also takes a new shard in, or learns the new address of an old one."""
        fleet, saved = self._fleet, self._fleet.saved
        if load.fleet_id != saved.salt_prefix and load.weight_version > saved.weight_version:
            raise Refusal(
                409,
                "version_split",
                f"The shard is at weight version {load.weight_version}, and this front, which is new to it, at "
                f"{saved.weight_version}. Tell the front what the workers hold, with POST /admin/weight_version.",
            )
        url = load.url or http_url(caller_host, load.port)
        if saved.shards.get(load.shard_id) != url:
            log.info("shard %s has joined at %s", load.shard_id, url)
            # Another store at the same address is another shard: the old one's rollouts are out of reach.
            for old in [each for each in self.shards.values() if each.url == url]:
                log.warning("shard %s was at %s before, and is left until it calls again", old.id, url)
                del self.shards[old.id], saved.shards[old.id]
                saved.joined_at.pop(old.id, None)
            self.shards[load.shard_id] = Shard(load.shard_id, url, self._settings.admin_key)
            saved.shards[load.shard_id], saved.joined_at[load.shard_id] = url, time.time()
            await fleet.store()
        shard = self.shards[load.shard_id]
        shard.heard_at, shard.load = time.monotonic(), load
        loads = [each.load for each in self.shards.values() if each.load and not self.is_silent(each)]
        self._note_turns(loads)
        wanted = sum(each.wanted_tokens for each in loads)
        share = (
            EVEN_SHARE / len(loads) + (1 - EVEN_SHARE) * load.wanted_tokens / wanted
            if wanted
            else 1 / len(loads)
        )
        names = fleet.workers if load.only is None else filter(fleet.workers.__contains__, load.only)
        return FleetView(
            fleet_id=saved.salt_prefix,
            joined_at=saved.joined_at.get(load.shard_id, 0.0),
            weight_version=saved.weight_version,
            model_versions=saved.model_versions,
            session_policies=sorted(saved.session_policies),
            pause=saved.pause,
            kv_share=self._settings.kv_share * share,
            workers={name: Entry.of(fleet.workers[name]) for name in names},
        )

    def _note_turns(self, loads: list[Load]) -> None:
        turns: Counter[str] = Counter()
        for load in loads:
            turns.update(load.turns)
        for worker in self._fleet.workers.values():
            worker.turns_on_shards = turns.get(worker.id)

    async def remove(self, shard_id: str) -> None:
        """The caller vouches that it has stopped."""
        if self.shards.pop(shard_id, None) is None:
            raise Refusal(404, "shard_not_found", f"No shard has the id {shard_id!r}.")
        del self._fleet.saved.shards[shard_id]
        self._fleet.saved.joined_at.pop(shard_id, None)
        await self._fleet.store()

    async def share(self) -> None:
        """Has the shards take the latest view. One that cannot be reached takes it when it next calls."""

        async def tell(shard: Shard) -> None:
            with contextlib.suppress(UpstreamError, Refusal, TimeoutError):
                await asyncio.wait_for(call(shard.pool, CATCH_UP_PATH, {}, object), CATCH_UP_S)

        await asyncio.gather(*(tell(shard) for shard in self.shards.values() if not self.is_silent(shard)))

    async def order(
        self, path: str, body: object, reply: type[T], timeout_s: float
    ) -> tuple[list[T], list[str]]:
        """The answers of the shards that run, and a warning for each that has stopped.

        Raises a Refusal if a shard has neither answered nor provably stopped, since it may still be sampling.
        """
        names = list(self.shards)
        outcomes = await asyncio.gather(
            *(self._order_one(name, path, body, reply, timeout_s) for name in names), return_exceptions=True
        )
        answers, warnings, faults = [], [], []
        for name, outcome in zip(names, outcomes, strict=True):
            if outcome is None:
                warnings.append(f"shard {name} is down, and will catch up before it serves again")
            elif isinstance(outcome, TimeoutError):
                faults.append(f"{name} at {self._fleet.saved.shards.get(name)}")
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                answers.append(outcome)
        if faults:
            raise Refusal(
                503,
                "shards_missing",
                f"These shards did not answer, and may still be sampling: {', '.join(faults)}. Repeat the call. "
                "If a shard's machine is gone for good, first remove it with DELETE /admin/shards/{shard_id}.",
            )
        return answers, warnings

    async def _order_one(
        self, name: str, path: str, body: object, reply: type[T], timeout_s: float
    ) -> T | None:
        async with asyncio.timeout(timeout_s):
            while shard := self.shards.get(name):
                try:
                    return await call(shard.pool, path, body, reply)
                except UpstreamError as error:
                    # A shard that is shutting down has closed its port too, but calls until its last turn ends.
                    if isinstance(error.__cause__, ConnectionRefusedError) and self.is_silent(shard):
                        return None
                except Refusal as refusal:
                    if refusal.status != 503:
                        raise
                await asyncio.sleep(_RETRY_S)
        return None
