"""Running vLLM's model on given token ids."""

import uuid

import msgspec

from gateway.engines.client import COMPUTE_TIMEOUT_S, EngineClient, EngineError, NotANumber
from gateway.engines.protocol import Json
from gateway.engines.vllm.reply import MISSING_LOGPROB


class _Logprob(msgspec.Struct):
    logprob: float | None


class _Choice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _Logprob] | None]


class _Reply(msgspec.Struct):
    choices: tuple[_Choice]


class VllmScorer:
    probes_logprobs_mode = False

    def __init__(self, client: EngineClient) -> None:
        self._client = client

    async def warm(self, model: str | None, ids_json: bytes, salt_keys: Json) -> None:
        await self._complete(
            {"model": model, "prompt": msgspec.Raw(ids_json), **salt_keys}, COMPUTE_TIMEOUT_S
        )

    async def score(self, model: str | None, ids: list[int], timeout_s: float) -> list[float | None]:
        body = {"model": model, "prompt": ids, "prompt_logprobs": 0, "cache_salt": uuid.uuid4().hex}
        try:
            raw = await self._complete(body, timeout_s)
        except EngineError as error:
            # vLLM cannot write NaN as JSON, and reports that as a fault of the request.
            if "not JSON compliant" in str(error):
                raise NotANumber(str(error), error.status) from error
            raise
        try:
            entries = msgspec.json.decode(raw, type=_Reply).choices[0].prompt_logprobs
        except ValueError as error:
            raise EngineError(f"it gave no prompt_logprobs: {error}", 200) from error
        if len(entries) != len(ids):
            raise EngineError(f"it gave {len(entries)} prompt_logprobs for {len(ids)} tokens", 200)
        found = (entry.get(token) if entry else None for token, entry in zip(ids, entries, strict=True))
        return [one.logprob if one and one.logprob != MISSING_LOGPROB else None for one in found]

    async def logprobs_mode(self) -> str | None:
        return None

    async def _complete(self, body: Json, timeout_s: float) -> bytes:
        path = f"{self._client.api_path}/completions"
        # A server that records sampling masks refuses a call without a temperature and a top_k.
        return await self._client.compute(
            path, body | {"max_tokens": 1, "temperature": 1, "top_k": 1}, timeout_s
        )
