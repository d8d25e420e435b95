"""What `pane doctor` reads from SGLang, and which flags it advises."""

from functools import partial

from gateway.engines.client import EngineClient, EngineError
from gateway.engines.protocol import Diagnosis, Finding
from gateway.engines.sglang.scoring import SglangScorer
from gateway.engines.sglang.weights import SglangWeights
from storage.vocabulary import TEMPERED_LOGPROBS

NEWER_SGLANG = "no flag adds this: use SGLang 0.5.23 or newer, and no proxy that drops unknown keys"


async def serves(client: EngineClient, path: str) -> Finding:
    """Goes by the server's own list of routes, since a GET would flush the cache."""
    try:
        paths = (await client.call("GET", "/openapi.json", timeout_s=60)).get("paths", ())
    except EngineError as error:
        return Finding(None, f"the server does not list its routes ({error})")
    if path in paths:
        return Finding(True, f"POST {path} is served (not called)")
    return Finding(False, f"{path} is not served", NEWER_SGLANG)


async def logprobs_mode(client: EngineClient) -> Finding:
    if await SglangWeights(client).is_paused():
        return Finding(None, "the worker is paused")
    if (mode := await SglangScorer(client).logprobs_mode()) is None:
        return Finding(None, "the worker gave no top logprobs to compare")
    when = (
        "after temperature and before top-p" if mode == TEMPERED_LOGPROBS else "before temperature and top-p"
    )
    return Finding(True, f"{when}; each turn records that as {mode}")


DIAGNOSIS = Diagnosis(
    reading={
        "pause": partial(serves, path="/pause_generation"),
        "cache reset": partial(serves, path="/flush_cache"),
        "logprobs mode": logprobs_mode,
    },
    if_too_old=NEWER_SGLANG,
    if_no_tool_parser="start SGLang with the model's --tool-call-parser",
    if_no_cache_count="start SGLang with --enable-cache-report",
    if_no_cache="start SGLang without --disable-radix-cache",
    if_ids_are_ignored=NEWER_SGLANG,
    if_template_fails="start SGLang with a --chat-template that renders each message in its place",
)
