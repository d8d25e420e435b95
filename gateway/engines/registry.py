"""The engines that Pane knows."""

from gateway.engines.address import rank_of, split_worker_url
from gateway.engines.client import EngineClient, EngineError, ThroughGate
from gateway.engines.listing import listed_models
from gateway.engines.protocol import Engine
from gateway.engines.sglang.engine import Sglang
from gateway.engines.vllm.engine import Vllm
from gateway.http.pool import Headers, bearer

ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (Vllm, Sglang)}
DEFAULT_ENGINE = Vllm.name
# A session may move between engines, so a request is read alike whichever one it goes to: by the first table
# that has the key.
KNOWN_KEYS = {name: key for engine in reversed(ENGINES.values()) for name, key in engine.keys.items()}


def headers_for(worker_url: str, key: str | None, name: str) -> Headers:
    """What every request to this worker carries."""
    rank = rank_of(worker_url)
    return bearer(key) + ([] if rank is None else ENGINES[name].rank_headers(rank))


def engine_at(
    worker_url: str,
    key: str | None,
    *,
    api_path: str | None = None,
    name: str | None = None,
    gate: ThroughGate | None = None,
) -> Engine:
    """Raises ValueError if the URL is no worker's, or the name no engine's."""
    if (name := name or DEFAULT_ENGINE) not in ENGINES:
        raise ValueError(f"{name!r} is not an engine that Pane knows; name one of {', '.join(ENGINES)}")
    root, usual_path = split_worker_url(worker_url)
    path = usual_path if api_path is None else api_path.rstrip("/")
    return ENGINES[name](EngineClient(root, path, headers_for(worker_url, key, name), gate))


async def recognised(engine: Engine) -> Engine:
    """The engine that the server says it is, or `engine` if the server gives no answer or an unknown name."""
    try:
        name = (await listed_models(engine.client))[0].owned_by
    except EngineError:
        return engine
    return ENGINES[name](engine.client) if name in ENGINES and name != engine.name else engine
