"""vLLM's part in a change of weights. These routes need VLLM_SERVER_DEV_MODE=1."""

import contextlib

from gateway.engines.client import CONTROL_TIMEOUT_S, STATUS_TIMEOUT_S, EngineClient, EngineError


class VllmWeights:
    unset_label = "default"

    def __init__(self, client: EngineClient) -> None:
        self._client = client

    async def is_paused(self) -> bool:
        try:
            answer = await self._client.call("GET", "/is_paused", timeout_s=STATUS_TIMEOUT_S)
        except EngineError:
            return False
        return answer.get("is_paused") is True

    async def freeze(self) -> None:
        # Left to its defaults, this call would abort the requests and clear the cache.
        await self._client.fetch("POST", "/pause?mode=keep&clear_cache=false", timeout_s=CONTROL_TIMEOUT_S)

    async def thaw(self) -> None:
        await self._client.fetch("POST", "/resume", timeout_s=CONTROL_TIMEOUT_S)

    async def reset_cache(self, *, of_running_requests: bool) -> bool:
        query = "?reset_running_requests=true&reset_external=true" if of_running_requests else ""
        try:
            answer = await self._client.call(
                "POST", f"/reset_prefix_cache{query}", timeout_s=CONTROL_TIMEOUT_S
            )
        except EngineError:
            return False
        return answer.get("success") is True  # vLLM also answers 200 when it did nothing

    async def version_label(self) -> str | None:
        with contextlib.suppress(EngineError):
            info = await self._client.call("GET", "/weight_info", timeout_s=STATUS_TIMEOUT_S)
            label = info.get("weight_version")
            return "" if label in (None, self.unset_label) else str(label)
        return None

    async def set_version_label(self, label: str) -> bool:
        with contextlib.suppress(EngineError):
            await self._client.fetch("POST", "/update_weight_version", {"new_version": label})
            return True
        return False
