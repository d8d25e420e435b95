"""The front's routes on sessions that the caller names."""

import asyncio
import contextlib
import itertools
import uuid
from collections.abc import AsyncIterator

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from gateway.api.bulk import ARROW_STREAM, SampleQuery
from gateway.api.control.sessions import Created, Deleted, NewSession, SessionIds
from gateway.api.front.shards import PACKING_TIMEOUT_S, Answer, shards_missing, shards_of
from gateway.api.sessions import TraceQuery
from gateway.client.arrow import END_MARK, MARKER, ArrowMessages
from gateway.http import pool
from gateway.http.json import encode
from gateway.http.refusal import Refusal
from gateway.relay.context import relay_of


async def create(request: Request, body: NewSession) -> Created:
    shards = shards_of(request)
    is_new = not (body.session_id and body.exist_ok)
    body.session_id = body.session_id or str(uuid.uuid4())
    home = await shards.home_of(body.session_id, is_new=is_new)
    if body.replay:  # only the source's shard has the record
        source = await shards.home_of(body.replay.session_id)
        if source is not home and shards.knows(body.session_id):
            message = (
                f"The session {body.session_id!r} exists on another shard than the one that it is to replay."
            )
            raise Refusal(409, "session_exists", message)
        home = source
    await relay_of(request).fleet.declare_policy(
        [body.policy] if isinstance(body.policy, str) else body.policy or []
    )
    created = msgspec.convert((await shards.ask(home, "POST", b"/sessions", encode(body))).json(), Created)
    shards.remember(created.session_id, home)
    created.base_url = home.url + created.url
    return created


async def to_home(request: Request, session_id: str) -> Response:
    shards = shards_of(request)
    return await shards.pass_on(request, await shards.home_of(session_id))


async def to_home_of_query(request: Request) -> Response:
    """The page names the session in its query, or in the body of a POST."""
    session_id = request.query_params.get("session", "")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        session_id = session_id or str(msgspec.json.decode(await request.body())["session"])
    return await to_home(request, session_id)


async def to_holder(request: Request, **_: str) -> Response:
    """For an id that does not tell its shard: a trace's, a sample's, a snapshot's or an image's."""
    answers = await shards_of(request).repeat_to_all(request)
    best = min(answers.by_shard.values(), key=lambda each: (each.status == 404, each.status), default=None)
    if best is None or (best.status == 404 and answers.missing):
        raise shards_missing(answers.missing, "which may have it")
    return best.reply()


async def delete_one(request: Request, session_id: str) -> Deleted:
    return await delete(request, SessionIds([session_id]))


async def delete(request: Request, body: SessionIds) -> Deleted:
    """Asks all shards, which is cheaper than finding each session. A shard may be down if it holds none of them."""
    shards = shards_of(request)
    homes = [shards.settled_home(name) for name in body.session_ids]
    answers = await shards.ask_all("POST", b"/sessions/batch_delete", encode(body))
    needed = set(answers.missing if None in homes else filter(None, homes))
    if missing := needed.intersection(answers.missing):
        raise shards_missing(sorted(missing), "so some of the sessions may be left; delete them again")
    for name in body.session_ids:
        shards.forget(name)
    return Deleted(sum(document["deleted"] for document in answers.documents()))


async def traces(request: Request, body: TraceQuery) -> Response:
    shards = shards_of(request)
    homes = zip(await shards.homes_of(body.session_ids), body.session_ids, strict=True)
    lists = []
    for home, run in itertools.groupby(homes, key=lambda pair: pair[0]):
        query = msgspec.structs.replace(body, session_ids=[name for _, name in run])
        answer = await shards.ask(home, "POST", b"/traces/query", encode(query), PACKING_TIMEOUT_S)
        if answer.status != 200:
            return answer.reply()
        lists.append(answer.content[1:-1])
    return Response(b"[%s]" % b",".join(filter(None, lists)), media_type="application/json")


async def samples(request: Request, body: SampleQuery) -> Response:
    """Each shard packs its own sessions, all at once, and their batches are passed on in the order asked."""
    shards = shards_of(request)
    if not body.session_ids:
        return (
            await shards.ask(shards.place("", among_running=True), "POST", b"/samples", encode(body))
        ).reply()
    homes = await shards.homes_of(body.session_ids)
    streams: dict[str, AsyncIterator[bytes]] = {}
    with contextlib.ExitStack() as opened:
        for home in dict.fromkeys(homes):
            own = [name for name, each in zip(body.session_ids, homes, strict=True) if each is home]
            query = encode(msgspec.structs.replace(body, session_ids=own))
            response = await shards.open(home, "POST", b"/samples", query, PACKING_TIMEOUT_S)
            opened.callback(response.close)
            if response.status != 200:
                Answer(response.status, {}, await response.read_all()).json()  # raises its refusal
            streams[home.id] = _messages_of(response)
        return StreamingResponse(
            _merged([streams[home.id] for home in homes], opened.pop_all()), media_type=ARROW_STREAM
        )


async def _messages_of(response: pool.Response) -> AsyncIterator[bytes]:
    """Leaves closing to the caller. A connection that is closed twice would be lent to two requests at once."""
    messages = ArrowMessages()
    while chunk := await asyncio.wait_for(response.read_some(), PACKING_TIMEOUT_S):
        for message in messages.feed(chunk):
            yield message
    messages.close()


async def _merged(order: list[AsyncIterator[bytes]], opened: contextlib.ExitStack) -> AsyncIterator[bytes]:
    """As on a shard, each chunk ends inside the next message, so that a stream that breaks off is an error."""
    with opened:
        schemas = {await anext(stream) for stream in dict.fromkeys(order)}
        if len(schemas) > 1:
            raise ValueError("The shards write different fields; run one release on all of them.")
        yield schemas.pop() + MARKER
        for stream in order:
            yield (await anext(stream))[len(MARKER) :] + MARKER
        for stream in dict.fromkeys(order):
            await anext(stream, None)  # reads to its end, which frees the connection
        yield END_MARK[len(MARKER) :]
