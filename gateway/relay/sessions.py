"""The live sessions: those that were used lately. The store has the rest."""

import asyncio
import functools
import os
import re
import time
from collections import OrderedDict
from collections.abc import Collection
from typing import Any
from weakref import WeakValueDictionary

from gateway.fleet.fleet import Fleet
from gateway.fleet.session import LiveSession
from gateway.http.refusal import Refusal
from gateway.ipc.caller import Caller
from gateway.ipc.calls import (
    NO_LIMITS,
    BeginReplay,
    DeleteSessions,
    FindSession,
    FinishSession,
    ReleaseSession,
    ReplayOrder,
    SaveBudget,
    SaveSession,
    SessionFacts,
)
from gateway.ipc.known_ids import KnownIds
from gateway.relay.access import SessionKey
from gateway.relay.budget import Budget
from gateway.relay.session_life import SessionLife
from gateway.relay.translations import Translations

MAX_ID_CHARS = 512
MAX_SUBAGENTS = 100_000  # whose root is remembered
# In a URL, such an id would be read as another session's route, or be rewritten by the client.
_UNREACHABLE_ID = re.compile(
    r"/(?:traces|samples|tree)$|/v1/+(?:models(?:/|$)|(?:(?:chat/)?completions|messages(?:/count_tokens)?|responses)/?$)|(?:^|/)\.\.?(?:/|$)"
)


def checked_id(session_id: str) -> str:
    if not 0 < len(session_id) <= MAX_ID_CHARS or not session_id.isprintable():
        message = f"A session id has 1 to {MAX_ID_CHARS} printable characters."
        raise Refusal(400, "bad_session_id", message)
    if part := _UNREACHABLE_ID.search(session_id):
        raise Refusal(400, "bad_session_id", f"No URL could reach this session: its id has {part[0]!r}.")
    return session_id


class Sessions:
    def __init__(
        self, recorder: Caller, known: KnownIds, fleet: Fleet, idle_s: float, patience_s: float
    ) -> None:
        self._fleet = fleet
        self._recorder = recorder
        self._known = known
        self._idle_s = idle_s
        self._patience_s = patience_s
        self._live: dict[str, LiveSession] = {}
        self._lives: WeakValueDictionary[str, SessionLife] = WeakValueDictionary()
        # A budget lasts while its session is live or has a call open, so that a release loses no spending.
        self._budgets: WeakValueDictionary[str, Budget] = WeakValueDictionary()
        self._live_budgets: dict[str, Budget] = {}
        # An id cannot be used again until its deletion is answered. A recorder that restarts is sent every
        # unanswered call again, and the deletion would then take the new session too.
        self._deletions: dict[str, asyncio.Task[int]] = {}
        self._roots: OrderedDict[str, str] = OrderedDict()
        # Turns that the harness has seen finish and that are not yet on their way to the recorder.
        self._finishing: dict[asyncio.Future[None], str] = {}
        self.translations = Translations()

    def __len__(self) -> int:
        return len(self._live)

    def restore(self, open_sessions: list[SessionFacts]) -> None:
        for facts in open_sessions:
            session = self._make_live(facts)
            session.last_seen -= max(0, time.time() - (facts.last_turn_at or time.time()))
            worker = self._fleet.workers.get(facts.worker_id or "")
            if worker and not worker.state.drained and not session.closed:
                session.sit_on(worker)
                session.set_claim(facts.context_tokens)
                session.salt = worker.state.salt

    def _make_live(self, facts: SessionFacts) -> LiveSession:
        session_id = facts.session_id
        session = self._live[session_id] = LiveSession(facts)
        if (budget := self._budgets.get(session_id)) is None:
            on_change = functools.partial(self._budget_changed, session_id)
            budget = self._budgets[session_id] = Budget(facts, on_change)
        self._live_budgets[session_id] = budget
        session.closed = facts.finished_at is not None or budget.ended_by is not None
        return session

    def budget_of(self, session: LiveSession) -> Budget:
        """As with `life_of`, call it with no await since `open` or `find`."""
        return self._live_budgets[session.id]

    def _budget_changed(self, session_id: str, budget: Budget) -> None:
        if self._budgets.get(session_id) is budget and session_id not in self._deletions:
            self._recorder.tell(_save_call(session_id, budget))
            if budget.ended_by and (session := self._live.get(session_id)):
                self._close(session)

    def live(self, session_id: str) -> LiveSession | None:
        return self._live.get(session_id)

    async def find(self, session_id: str) -> LiveSession | None:
        while session_id not in self._live:
            if deletion := self._deletions.get(session_id):
                await self._wait_for([deletion])
                continue
            if not self._known.may_hold(checked_id(session_id)):
                break
            life = self._life(session_id)
            # Held so that it is still there if the last open call ends, and spends, while the store is read.
            _budget = self._budgets.get(session_id)
            facts = await self._recorder.ask(FindSession(session_id=session_id))
            if life.deleted:  # meanwhile, so the answer is out of date
                continue
            if facts is None:
                life.finished = False  # if it ever was, retention has removed it since
                break
            if life.finished and facts.finished_at is None:  # the store was read just before the finish
                facts.finished_at = time.time()
            if session_id not in self._live:
                self._make_live(facts)
        return self._live.get(session_id)

    def life_of(self, session: LiveSession) -> SessionLife:
        """Call it with no await since `open` or `find`, and keep the result for as long as it is needed."""
        life = self._life(session.id)
        life.finished |= session.facts.finished_at is not None
        return life

    def _life(self, session_id: str) -> SessionLife:
        return self._lives.get(session_id) or self._lives.setdefault(session_id, SessionLife())

    def life_at_arrival(self, session_id: str) -> SessionLife | None:
        """For `open`. A request that arrives during a deletion is meant for the next session of that id."""
        return self._life(session_id) if session_id and session_id not in self._deletions else None

    async def open(self, session_id: str, meant_for: SessionLife | None = None) -> LiveSession:
        """The session of that id, new if there is none. A request for a deleted session may not start the next."""
        session = self._live.get(session_id) or await self.find(session_id)
        if meant_for and meant_for.deleted:
            message = f"The session {session_id!r} was deleted while this request was being read."
            raise Refusal(404, "session_not_found", message)
        if session is None:
            self._known.add(session_id)
            self._budgets.pop(session_id, None)  # a call of an earlier session of this id may still hold one
            session = self._make_live(SessionFacts(session_id, created_at=time.time()))
        session.last_seen = time.monotonic()
        return session

    async def create(self, call: SaveSession, replay: ReplayOrder | None, *, exist_ok: bool) -> SessionKey:
        session = await self.open(call.session_id)
        facts, budget = session.facts, self.budget_of(session)
        if not exist_ok and (facts.worker_id or facts.finished_at or budget.ended_by):
            raise Refusal(
                409, "session_exists", f"The session {call.session_id!r} has run; delete it, or name another."
            )
        facts.key_nonce = call.key_nonce = facts.key_nonce or os.urandom(6).hex()
        if replay:
            saved = await self._recorder.ask(BeginReplay(call, replay))
            facts.sampling_params, facts.policy, facts.record = (
                saved.sampling_params,
                saved.policy,
                saved.record,
            )
            facts.replaying, facts.worker_id = saved.replaying, facts.worker_id or saved.worker_id
        else:
            await self._recorder.ask(call)
        facts.group = facts.group if call.group is None else call.group
        facts.sampling_params = call.sampling_params or facts.sampling_params
        facts.policy = call.policy or facts.policy
        facts.record = facts.record if call.record is None else call.record
        if call.limits != NO_LIMITS:
            budget.limits = call.limits
        return SessionKey(call.session_id, call.key_nonce)

    async def confined_to(self, key: SessionKey, named: str | None) -> str:
        """The id of the key's session, if the key is still good and the request names no other."""
        if named not in (None, key.session_id):
            raise Refusal(403, "wrong_session", "This key belongs to another session.")
        session = await self.find(key.session_id)
        if session is None or session.facts.key_nonce != key.nonce:
            raise Refusal(401, "unauthorized", "This key's session has been deleted.")
        return key.session_id

    def root_of(self, session_id: str, parent_id: str) -> str:
        """A subagent belongs in its top ancestor's session, but names only its parent."""
        if not parent_id:
            return session_id
        self._roots[checked_id(session_id)] = root = self._roots.get(parent_id, checked_id(parent_id))
        self._roots.move_to_end(session_id)
        if len(self._roots) > MAX_SUBAGENTS:
            self._roots.popitem(last=False)
        return root

    def adopt(self, session: LiveSession, parent_id: str) -> None:
        """A subagent with a session of its own names its parent in a header, or has an id below the parent's."""
        if session.parent is None and session.seat is None:
            parent = self._live.get(parent_id or session.id.rpartition("/")[0])
            session.parent = None if parent is session else parent

    async def finish(self, call: FinishSession) -> None:
        not_found = _not_found(call.session_id)
        if (session := await self.find(call.session_id)) is None:
            raise not_found
        life = self.life_of(session)
        life.finishes_under_way += 1
        try:
            await self.wait_for_records({call.session_id})
            if life.deleted:
                raise not_found
            await self._recorder.ask(call)
        except Refusal as refusal:
            if refusal.status == 503:  # the finish may still take effect, and its reward is already decided
                session.facts.finished_at = session.facts.finished_at or time.time()
                life.finished = True
                self._close(session)
            raise
        finally:
            life.finishes_under_way -= 1
        life.finished = True
        if not life.deleted:
            self._forget(call.session_id)

    async def cancel(self, session_id: str) -> None:
        """Cuts the session's open calls and refuses later ones. It can still be finished, with a reward."""
        if (session := await self.find(session_id)) is None:
            raise _not_found(session_id)
        budget = self.budget_of(session)
        budget.cancel()
        self._close(session)
        await self._recorder.ask(_save_call(session_id, budget))

    async def release(self, session_id: str) -> None:
        """Frees the session's place, as if it had gone idle. It can still go on, or be finished."""
        await self.wait_for_records({session_id})
        if session_id in self._live:
            self._forget(session_id)
            self._recorder.tell(ReleaseSession(session_id=session_id))

    async def delete(self, session_ids: list[str]) -> int:
        await self.wait_for_records(set(session_ids))
        while earlier := {self._deletions[each] for each in self._deletions.keys() & session_ids}:
            await self._wait_for(earlier)
        lives = {each: life for each in session_ids if (life := self._lives.get(each))}
        for life in lives.values():
            life.deleted = True
        for session_id in session_ids:
            self._forget(session_id)
        deletion = asyncio.create_task(self._delete_from_store(session_ids, lives))
        self._deletions |= dict.fromkeys(session_ids, deletion)
        await self._wait_for([deletion])
        return deletion.result()

    async def _delete_from_store(self, session_ids: list[str], lives: dict[str, SessionLife]) -> int:
        try:
            deleted = await self._recorder.ask(DeleteSessions(session_ids))
        except Refusal:
            for life in lives.values():
                life.deleted = False
            raise
        finally:
            for session_id in session_ids:
                self._deletions.pop(session_id, None)
        for session_id in session_ids:
            self._budgets.pop(session_id, None)
        for session_id in lives:
            del self._lives[session_id]
        return deleted

    async def _wait_for(self, deletions: "Collection[asyncio.Task[Any]]") -> None:
        _, unanswered = await asyncio.wait(deletions, timeout=self._patience_s)
        if unanswered:
            message = (
                f"The store did not answer within {self._patience_s:g} s; a deletion may still take effect."
            )
            raise Refusal(503, "overloaded", message)

    def expect_record(self, session_id: str) -> "asyncio.Future[None]":
        """Makes look-ups wait until the returned future is resolved."""
        recorded: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._finishing[recorded] = session_id
        recorded.add_done_callback(self._finishing.pop)
        self._life(session_id).note_seen(recorded)
        return recorded

    async def wait_for_records(self, session_ids: set[str] | None = None) -> None:
        """Waits until the finished turns of these sessions, or of all, have gone to the recorder."""
        waits = [
            recorded
            for recorded, session_id in self._finishing.items()
            if session_ids is None or session_id in session_ids
        ]
        if waits:
            await asyncio.wait(waits)

    async def keep_forgetting_idle(self) -> None:
        while True:
            await asyncio.sleep(min(self._idle_s / 4, 5.0))
            for count, session in enumerate(list(self._live.values())):
                if not session.open_requests and session.last_seen < time.monotonic() - self._idle_s:
                    self._forget(session.id)
                    self._recorder.tell(ReleaseSession(session_id=session.id))
                if count % 1000 == 999:
                    await asyncio.sleep(0)

    def _forget(self, session_id: str) -> None:
        if session := self._live.pop(session_id, None):
            del self._live_budgets[session_id]
            self._close(session)

    def _close(self, session: LiveSession) -> None:
        """Frees its place. The gate gives a closed session no other."""
        session.closed = True
        self.translations.forget(session.id)
        self._fleet.gate.unseat(session)


def _not_found(session_id: str) -> Refusal:
    return Refusal(404, "session_not_found", f"No session has the id {session_id!r}.")


def _save_call(session_id: str, budget: Budget) -> SaveBudget:
    return SaveBudget(session_id, budget.spent_turns, budget.spent_tokens, budget.ended_by, budget.cancelled)
