"""The text of tokens. Pane has no tokenizer, so it asks a worker, and remembers the answers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from gateway.api.page.sessions import TokensQuery, turn_of
from gateway.api.shapes import Json
from gateway.api.store import Store, store_of
from gateway.engines.address import split_worker_url
from gateway.engines.client import EngineError
from gateway.engines.registry import engine_at, recognised
from gateway.http.routes import RouteTable
from gateway.runtime.settings import Settings
from storage.history import History

CALLS_AT_ONCE = 4  # few, so that the page does not slow the workers' rollouts
CALL_TIMEOUT_S = 2.0
TOTAL_TIMEOUT_S = 30.0
MAX_CACHED_TEXTS = 300_000
MAX_PIECE_TOKENS = 8
UNDECODED = "\ufffd"

ROUTES = RouteTable("api")

Ids = tuple[int, ...]


class TextQuery(TokensQuery):
    workers: str = ""
    of_break: bool = False


class Piece(NamedTuple):
    """One token, or the few that only make whole characters together."""

    ids: Ids
    text: str | None


def pieces_of(ids: Ids, text_of: Callable[[Ids], str | None]) -> Iterator[Piece]:
    """Cuts `ids` wherever a character ends. A token that is no part of a whole character has no text.

        ids      160    228 189 160    33
        pieces   None   "你"           "!"

    `text_of` gives None for a text that is not known yet.
    """
    start = 0
    while start < len(ids):
        piece = Piece(ids[start : start + 1], None)
        for end in range(start + 1, min(start + MAX_PIECE_TOKENS, len(ids)) + 1):
            last = text_of(ids[end - 1 : end])
            if last is None or (end > start + 1 and _is_whole(last)):
                break
            if (text := text_of(ids[start:end])) is None:
                break
            if _is_whole(text):
                piece = Piece(ids[start:end], text)
                break
        yield piece
        start += len(piece.ids)


def _is_whole(text: str) -> bool:
    return UNDECODED not in text


class TokenTexts:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._known: dict[tuple[str, Ids], str] = {}  # by model and ids
        self._lock = asyncio.Lock()

    async def pieces(
        self, model: str, runs: list[Ids], roots: list[str]
    ) -> tuple[list[list[Piece]], str | None]:
        """The pieces of each run of ids, and why any text could not be had."""
        fault = "no worker is up"
        try:
            async with asyncio.timeout(TOTAL_TIMEOUT_S), self._lock:
                if len(self._known) > MAX_CACHED_TEXTS:
                    self._known.clear()
                for root in roots:
                    if self._cut(model, runs)[1]:
                        fault = await self._ask(root, model, runs) or fault
        except TimeoutError:
            fault = f"the workers took over {TOTAL_TIMEOUT_S:g} s"
        pieces, missing = self._cut(model, runs)
        return pieces, fault if missing else None

    def _cut(self, model: str, runs: list[Ids]) -> tuple[list[list[Piece]], set[Ids]]:
        """The pieces as far as they are known, and the texts to ask for next."""
        missing = set()

        def text_of(ids: Ids) -> str | None:
            if (model, ids) not in self._known:
                missing.add(ids)
            return self._known.get((model, ids))

        return [list(pieces_of(run, text_of)) for run in runs], missing

    async def _ask(self, root: str, model: str, runs: list[Ids]) -> str | None:
        engine = await recognised(engine_at(root, self.settings.worker_key))
        renderer = engine.renderer(model or None)  # a worker with another model's tokenizer then refuses

        def detokenize(ids: list[int]) -> Awaitable[str]:
            return asyncio.wait_for(renderer.detokenize(ids), CALL_TIMEOUT_S)

        async def decode_all(missing: set[Ids], lead: list[int], lead_text: str) -> None:
            while missing:
                ids = missing.pop()
                self._known[model, ids] = (await detokenize([*lead, *ids])).removeprefix(lead_text)

        fault = None
        try:
            # Some tokenizers drop the space that opens a text, so each piece is decoded behind another.
            lead = await asyncio.wait_for(renderer.tokenize("a"), CALL_TIMEOUT_S)
            lead_text = await detokenize(lead)
            while missing := self._cut(model, runs)[1]:
                async with asyncio.TaskGroup() as group:
                    for _ in range(CALLS_AT_ONCE):
                        group.create_task(decode_all(missing, lead, lead_text))
        except* (EngineError, TimeoutError) as errors:
            fault = f"{root}: {str(errors.exceptions[0]) or f'it gave no answer in {CALL_TIMEOUT_S:g} s'}"
        finally:
            engine.client.pool.close_idle(0)
        return fault


@ROUTES.get("/ui/api/token_text", flush="nothing")
async def token_text(request: Request, query: TextQuery) -> Json:
    """`?session&trace&start&limit&workers` answers `{runs, fault}`, with one run: that window of the turn's tokens.

    With `of_break=true` the runs are the two sides of its prefix break. A run is a list of `[ids, text]`.
    `workers` has the URLs to try, with spaces between. Only the relay knows which are up, so the page asks it first.
    """
    texts: TokenTexts = request.app.state.token_texts
    model, runs, added_urls = await run_in_threadpool(_read, store_of(request), query)
    # The worker key goes with each call, so an address that is not a worker's is never called.
    own = {split_worker_url(url)[0] for url in (*texts.settings.workers, *added_urls)}
    roots = [root for root in dict.fromkeys(query.workers.split()) if root in own]
    pieces, fault = await texts.pieces(model, runs, roots)
    return {"runs": [[tuple(piece) for piece in run] for run in pieces], "fault": fault}


def _read(store: Store, query: TextQuery) -> tuple[str, list[Ids], list[str]]:
    history = History.read(store.db, store.session(query.session).session_id, with_text=False)
    turn = turn_of(history, query.trace)
    if query.of_break and turn.prefix_break:
        runs = [tuple(turn.prefix_break.expected_ids), tuple(turn.prefix_break.found_ids)]
    else:
        runs = [tuple(history.sequence(turn)[query.start : query.start + query.limit].tolist())]
    added = store.saved_fleet().get("added_workers", {})
    return turn.answering_model, runs, [worker["url"] for worker in added.values()]
