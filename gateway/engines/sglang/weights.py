"""SGLang's part in a change of weights. Several of its control routes also act on a GET, so none is ever probed."""

import contextlib

from gateway.engines.client import CONTROL_TIMEOUT_S, STATUS_TIMEOUT_S, EngineClient, EngineError


class SglangWeights:
    unset_label = "default"

    def __init__(self, client: EngineClient) -> None:
        self._client = client

    async def is_paused(self) -> bool:
        try:
            await self._client.fetch("GET", "/ready", timeout_s=STATUS_TIMEOUT_S)
        except EngineError as error:
            return error.status == 503
        return False

    async def freeze(self) -> None:
        # Frozen "in_place", the requests would hold on to their cache, which could then not be flushed.
        await self._client.fetch("POST", "/pause_generation", {"mode": "retract"}, CONTROL_TIMEOUT_S)

    async def thaw(self) -> None:
        await self._client.fetch("POST", "/continue_generation", {}, CONTROL_TIMEOUT_S)

    async def reset_cache(self, *, of_running_requests: bool) -> bool:
        with contextlib.suppress(EngineError):
            await self._client.fetch("POST", "/flush_cache", timeout_s=CONTROL_TIMEOUT_S)
            return True
        return False

    async def version_label(self) -> str | None:
        with contextlib.suppress(EngineError):
            info = await self._client.call("GET", "/model_info", timeout_s=STATUS_TIMEOUT_S)
            label = info.get("weight_version")
            return "" if label in (None, self.unset_label) else str(label)
        return None

    async def set_version_label(self, label: str) -> bool:
        with contextlib.suppress(EngineError):
            body = {"new_version": label, "abort_all_requests": False}  # SGLang aborts them by default
            await self._client.fetch("POST", "/update_weight_version", body)
            return True
        return False
