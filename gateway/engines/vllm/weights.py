"""An engine's part in a change of weights. All but the salt need VLLM_SERVER_DEV_MODE=1."""

import contextlib

import xxhash

from gateway.engines.client import Engine, EngineError

CONTROL_TIMEOUT_S = 30.0
_MAX_SALT_CHARS = 128  # vLLM's limit


async def freeze(engine: Engine) -> None:
    # Left to its defaults, this call would abort the requests and clear the cache.
    await engine.fetch("POST", "/pause?mode=keep&clear_cache=false", timeout_s=CONTROL_TIMEOUT_S)


async def thaw(engine: Engine) -> None:
    await engine.fetch("POST", "/resume", timeout_s=CONTROL_TIMEOUT_S)


async def reset_cache(engine: Engine, *, of_running_requests: bool) -> bool:
    """Whether it worked: vLLM also answers 200 when it did nothing."""
    path = "/reset_prefix_cache" + "?reset_running_requests=true&reset_external=true" * of_running_requests
    try:
        return (await engine.call("POST", path, timeout_s=CONTROL_TIMEOUT_S)).get("success") is True
    except EngineError:
        return False


async def label_of(engine: Engine) -> str | None:
    """What the engine calls its present weights in the version spans of a reply."""
    with contextlib.suppress(EngineError):
        return str((await engine.call("GET", "/weight_info")).get("weight_version"))
    return None


async def relabel(engine: Engine, label: str) -> bool:
    with contextlib.suppress(EngineError):
        await engine.fetch("POST", "/update_weight_version", {"new_version": label})
        return True
    return False


def joined_salt(own: object, ours: str) -> str:
    """Keeps apart what either salt keeps apart."""
    if not own:
        return ours
    joined = f"{own}.{ours}"
    return (
        joined if len(joined) <= _MAX_SALT_CHARS else f"{xxhash.xxh3_128_hexdigest(joined.encode())}.{ours}"
    )
