"""One vLLM server, as the relay knows it."""

import logging
from typing import Annotated, Any

import msgspec
import xxhash

from gateway.config import LogprobsMode
from gateway.engine.control import Engine, EngineError
from gateway.fleet.address import split_worker_url
from gateway.fleet.http import Pool, bearer
from gateway.link.calls import WorkerAddress

log = logging.getLogger(__name__)

HEALTH_TIMEOUT_S = 3.0
_STRIKES = 2  # a busy engine can miss one check, and leaving it costs its sessions their cache


class WorkerSpec(msgspec.Struct, kw_only=True):
    """What is said of a worker when it is added."""

    url: str
    worker_id: Annotated[str, msgspec.Meta(max_length=200)] | None = None
    api_path: Annotated[str, msgspec.Meta(pattern=r"^(/[!-~]*)?\Z")] | None = None
    model_name: str | None = None
    weight: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] = 1
    logprobs_mode: LogprobsMode | None = None


class Worker:
    def __init__(self, spec: WorkerSpec, weight_version: int, key: str | None) -> None:
        self.spec = spec
        self.url, api_path = split_worker_url(spec.url)
        self.api_path = api_path if spec.api_path is None else spec.api_path.rstrip("/")
        # Derived from the address, so that stored sessions find their worker after a restart.
        self.id = spec.worker_id or "w-" + xxhash.xxh3_64_hexdigest(self.url.encode())[:10]
        self.weight_version = weight_version
        self.pool = Pool(self.url, bearer(key))
        self.engine = Engine(self.url, self.api_path, bearer(key))
        self.address = WorkerAddress(self.url, self.api_path)
        self.exact_tokens_fault: str | None = "not tested"
        self.healthy = False
        self.fault: str | None = None
        self.fingerprint = b""
        self.active_requests = 0
        self.open_sessions = 0
        self._strikes = 0

    @property
    def load(self) -> float:
        return (self.open_sessions + self.active_requests) / self.spec.weight

    async def check(self) -> None:
        try:
            await self.engine.check_health(HEALTH_TIMEOUT_S)
        except EngineError as error:
            self._strikes += 1
            if self._strikes >= _STRIKES or not self.healthy:
                self.mark_down(str(error))
        else:
            if not self.healthy:
                log.info("worker %s at %s is up", self.id, self.url)
            self.healthy, self.fault, self._strikes = True, None, 0
        self.pool.close_idle()

    def mark_down(self, cause: str) -> None:
        if self.fault is None:
            log.warning("worker %s at %s is down: %s", self.id, self.url, cause)
        self.healthy, self.fault = False, cause

    def describe(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self.spec) | {
            "worker_id": self.id,
            "url": self.url,
            "api_path": self.api_path,
            "healthy": self.healthy,
            "fault": self.fault,
            "exact_tokens": self.exact_tokens_fault is None,
            "exact_tokens_fault": self.exact_tokens_fault,
            "active_requests": self.active_requests,
            "open_sessions": self.open_sessions,
            "weight_version": self.weight_version,
        }
