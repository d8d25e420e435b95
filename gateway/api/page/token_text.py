"""The text of single tokens. Pane has no tokenizer, so it asks a worker, once for each id."""

import asyncio
from typing import Annotated

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from gateway.api.shapes import Json
from gateway.api.store import Store, store_of
from gateway.engines.address import split_worker_url
from gateway.engines.client import EngineError
from gateway.engines.registry import engine_at, recognised
from gateway.http.routes import RouteTable
from gateway.runtime.settings import Settings
from storage import reading

CALLS_AT_ONCE = 4  # the workers have better things to do
TIMEOUT_S = 2.0
MAX_WORKERS_TRIED = 4
MAX_CACHED_TOKENS = 300_000

ROUTES = RouteTable("api")


class Wanted(msgspec.Struct):
    session: str
    trace: str
    ids: Annotated[list[int], msgspec.Meta(max_length=4096)]


class TokenTexts:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._known: dict[tuple[str, int], str] = {}  # by model and id
        self._last_helpful: str | None = None
        self._lock = asyncio.Lock()

    async def spell(
        self, model: str, ids: list[int], added_urls: list[str]
    ) -> tuple[dict[int, str], str | None]:
        """The texts that could be had, and why any are missing."""
        roots = dict.fromkeys(split_worker_url(url)[0] for url in (*self._settings.workers, *added_urls))
        fault = "the gateway has no worker"
        async with self._lock:
            if len(self._known) > MAX_CACHED_TOKENS:
                self._known.clear()
            for root in sorted(roots, key=lambda root: root != self._last_helpful)[:MAX_WORKERS_TRIED]:
                if missing := {id_ for id_ in ids if (model, id_) not in self._known}:
                    fault = await self._ask(root, model, missing) or fault
            texts = {id_: self._known[model, id_] for id_ in ids if (model, id_) in self._known}
        return texts, None if len(texts) == len(set(ids)) else fault

    async def _ask(self, root: str, model: str, missing: set[int]) -> str | None:
        engine = await recognised(engine_at(root, self._settings.worker_key))
        renderer = engine.renderer(model or None)  # a worker with another model's tokenizer then refuses

        async def text_of(ids: list[int]) -> str:
            return await asyncio.wait_for(renderer.detokenize(ids), TIMEOUT_S)

        async def work_off(lead: list[int], lead_text: str) -> None:
            while missing:
                id_ = missing.pop()
                self._known[model, id_] = (await text_of([*lead, id_])).removeprefix(lead_text)

        fault = None
        try:
            # Some tokenizers drop the space that opens a text, so each id is decoded behind another.
            lead = await asyncio.wait_for(renderer.tokenize("a"), TIMEOUT_S)
            lead_text = await text_of(lead)
            async with asyncio.TaskGroup() as group:
                for _ in range(CALLS_AT_ONCE):
                    group.create_task(work_off(lead, lead_text))
            self._last_helpful = root
        except* (EngineError, TimeoutError) as errors:
            fault = f"{root}: {str(errors.exceptions[0]) or f'it gave no answer in {TIMEOUT_S:g} s'}"
        finally:
            engine.client.pool.close_idle(0)
        return fault


@ROUTES.post("/ui/api/spellings")
async def spellings(request: Request, body: Wanted) -> Json:
    """`{session, trace, ids}` answers `{texts, fault}`: each id's text under that turn's model, if a worker knows."""
    model, added_urls = await run_in_threadpool(_model_and_workers, store_of(request), body)
    texts, fault = await request.app.state.speller.spell(model, body.ids, added_urls)
    return {"texts": texts, "fault": fault}


def _model_and_workers(store: Store, wanted: Wanted) -> tuple[str, list[str]]:
    turns = reading.turns_of(store.db, wanted.session)
    model = next((turn.served_model or turn.model for turn in turns if turn.trace_id == wanted.trace), "")
    added = store.saved_fleet().get("added_workers", {})
    return model, [worker["url"] for worker in added.values()]
