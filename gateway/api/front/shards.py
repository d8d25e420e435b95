"""Asking the shards: one, all, or the one that holds a session."""

import asyncio
import uuid
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
import xxhash
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from gateway.fleet.shards.roster import Roster, Shard
from gateway.http import pool
from gateway.http.refusal import Refusal
from gateway.http.replies import json_reply
from gateway.relay.downstream import JSON, reply_headers

MISSING_HEADER = "x-pane-missing-shards"
ANSWER_TIMEOUT_S = 30.0
PACKING_TIMEOUT_S = 300.0
_SILENT_TIMEOUT_S = 2.0  # for a shard that has also stopped calling the front
_REMEMBERED_SESSIONS = 200_000
_LOOKUPS_AT_ONCE = 16


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    content: bytes

    def json(self) -> Any:
        """The decoded body. If the shard refused the call, this raises that refusal."""
        document = msgspec.json.decode(self.content)
        if self.status != 200 and "error" in document:
            raise Refusal(self.status, document["error"]["code"], document["error"]["message"])
        return document

    def reply(self) -> Response:
        return Response(self.content, self.status, self.headers)


class Answers(NamedTuple):
    by_shard: dict[str, Answer]
    missing: list[str]

    def documents(self) -> list[Any]:
        return [answer.json() for answer in self.by_shard.values()]

    def reply(self, merged: object, status: int = 200) -> Response:
        """The front's JSON reply, made from these answers."""
        return noting_missing(json_reply(merged, status), self.missing)


def noting_missing(reply: Response, missing: Iterable[str]) -> Response:
    """Names in a header the shards that did not answer, so that the caller knows that the reply lacks them."""
    if names := ",".join(missing):
        reply.headers[MISSING_HEADER] = names
    return reply


def shards_missing(names: Iterable[str], consequence: str) -> Refusal:
    return Refusal(503, "shards_missing", f"No answer came from the shard {', '.join(names)}, {consequence}.")


class Shards:
    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self._homes: OrderedDict[str, str] = OrderedDict()
        # By session, the shards that were down when its home was settled. One of them may have the same id.
        self._unasked: OrderedDict[str, list[str]] = OrderedDict()

    async def open(
        self, shard: Shard, method: str, target: bytes, body: bytes, timeout_s: float
    ) -> pool.Response:
        try:
            async with asyncio.timeout(_SILENT_TIMEOUT_S if self.roster.is_silent(shard) else timeout_s):
                return await shard.pool.request(method.replace("HEAD", "GET").encode(), target, JSON, [body])
        except (pool.UpstreamError, TimeoutError) as error:
            raise shards_missing([shard.id], f"at {shard.url} ({str(error) or 'it timed out'})") from error

    async def ask(
        self, shard: Shard, method: str, target: bytes, body: bytes = b"", timeout_s: float = ANSWER_TIMEOUT_S
    ) -> Answer:
        response = await self.open(shard, method, target, body, timeout_s)
        try:
            content = await asyncio.wait_for(response.read_all(), PACKING_TIMEOUT_S)
            return Answer(response.status, _headers_of(response), content)
        except (pool.UpstreamError, TimeoutError) as error:
            raise shards_missing([shard.id], "which broke off") from error
        finally:
            response.close()

    async def ask_all(
        self, method: str, target: bytes, body: bytes = b"", timeout_s: float = ANSWER_TIMEOUT_S
    ) -> Answers:
        async def ask(shard: Shard) -> Answer | None:
            try:
                answer = await self.ask(shard, method, target, body, timeout_s)
            except Refusal:
                return None
            return None if answer.status >= 500 and b'"error"' in answer.content[:10] else answer

        shards = list(self.roster.shards.values())
        outcomes = dict(
            zip((each.id for each in shards), await asyncio.gather(*map(ask, shards)), strict=True)
        )
        answered = {name: answer for name, answer in outcomes.items() if answer is not None}
        return Answers(answered, [name for name in outcomes if name not in answered])

    async def repeat_to_all(self, request: Request, timeout_s: float = ANSWER_TIMEOUT_S) -> Answers:
        return await self.ask_all(request.method, target_of(request), await request.body(), timeout_s)

    async def pass_on(self, request: Request, shard: Shard) -> Response:
        response = await self.open(
            shard, request.method, target_of(request), await request.body(), PACKING_TIMEOUT_S
        )
        return StreamingResponse(_chunks_of(response), response.status, _headers_of(response))

    def place(self, session_id: str, *, among_running: bool = False) -> Shard:
        """The shard for a new session, by rendezvous hashing of its id: a shard that joins takes over few ids."""
        shards = list(self.roster.shards.values())
        running = [each for each in shards if not self.roster.is_silent(each)] if among_running else shards
        if not shards:
            raise Refusal(503, "shards_missing", "No shard has joined this front yet.")
        name = session_id.encode(errors="replace")
        return max(running or shards, key=lambda shard: xxhash.xxh3_64_intdigest(shard.id.encode() + name))

    def remember(self, session_id: str, shard: Shard) -> None:
        self._homes[session_id] = shard.id
        if len(self._homes) > _REMEMBERED_SESSIONS:
            self._homes.popitem(last=False)

    def knows(self, session_id: str) -> bool:
        return self._homes.get(session_id) in self.roster.shards

    def settled_home(self, session_id: str) -> str | None:
        """The id of the session's shard, if it is known that no other has the session."""
        return None if session_id in self._unasked else self._homes.get(session_id)

    def forget(self, session_id: str) -> None:
        self._homes.pop(session_id, None)

    def _note_unasked(self, session_id: str, missing: list[str]) -> None:
        self._unasked.pop(session_id, None)
        if missing:
            self._unasked[session_id] = missing
        if len(self._unasked) > _REMEMBERED_SESSIONS:
            self.forget(self._unasked.popitem(last=False)[0])

    def _can_ask_more(self, session_id: str) -> bool:
        unasked = map(self.roster.shards.get, self._unasked.get(session_id, ()))
        return any(shard and not self.roster.is_silent(shard) for shard in unasked)

    async def home_of(self, session_id: str, *, is_new: bool = False) -> Shard:
        """Where the session is, or was until retention removed it, or else where it would begin.

        If no running shard has the session and one is down, the session may be there. This then refuses, unless the
        caller says that the session `is_new`.
        """
        known = self.roster.shards.get(self._homes.get(session_id, ""))
        if known and not self._can_ask_more(session_id):
            return known
        if is_new and _is_uuid(session_id):  # nobody else has drawn it, so the shards need not be asked
            return self.place(session_id, among_running=True)
        # Ask for the tree, which waits only for this session's turns to be stored. GET /sessions/ID waits for all.
        target = b"/sessions/%s/tree" % quote(session_id, safe="", errors="replace").encode()
        answers = await self.ask_all("GET", target)
        holders = [name for name, answer in answers.by_shard.items() if answer.status == 200]
        holders = holders or [name for name, answer in answers.by_shard.items() if answer.status == 410]
        if len(holders) > 1 and answers.by_shard[holders[0]].status == 200:
            raise Refusal(
                409, "session_split", f"The session {session_id!r} is on the shards {', '.join(holders)}."
            )
        if known and known.id in answers.missing:
            return known
        self._note_unasked(session_id, answers.missing)
        if holders and (holder := self.roster.shards.get(holders[0])):
            self.remember(session_id, holder)
            return holder
        if answers.missing and not is_new:
            raise shards_missing(answers.missing, f"which may hold the session {session_id!r}")
        return self.place(session_id, among_running=is_new)

    async def homes_of(self, session_ids: list[str]) -> list[Shard]:
        homes: list[Shard] = []
        for start in range(0, len(session_ids), _LOOKUPS_AT_ONCE):
            homes += await asyncio.gather(*map(self.home_of, session_ids[start : start + _LOOKUPS_AT_ONCE]))
        return homes


def shards_of(request: Request) -> Shards:
    shards: Shards = request.app.state.shards
    return shards


def target_of(request: Request, path: bytes | None = None) -> bytes:
    query: bytes = request.scope["query_string"]
    target: bytes = path or request.scope["raw_path"]
    return target + b"?" + query if query else target


async def _chunks_of(response: pool.Response) -> AsyncIterator[bytes]:
    """If the shard breaks off, so does the front's reply, and the caller never takes a part for the whole."""
    try:
        while chunk := await asyncio.wait_for(response.read_some(), PACKING_TIMEOUT_S):
            yield chunk
    finally:
        response.close()


def _headers_of(response: pool.Response) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in reply_headers(response)}


def _is_uuid(text: str) -> bool:
    try:
        return uuid.UUID(text).version == 4
    except ValueError:
        return False
