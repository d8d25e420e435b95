"""Running SGLang's model on given token ids."""

import uuid
from typing import Any

import msgspec

from gateway.engines.client import COMPUTE_TIMEOUT_S, PROBE_SALT, EngineClient, EngineError, read_answer
from gateway.engines.listing import listed_models
from gateway.engines.protocol import Json
from storage.vocabulary import TEMPERED_LOGPROBS

_Scored = tuple[float | None, int, Any]  # a logprob, its token's id and that token's text


class _Scores(msgspec.Struct):
    input_token_logprobs: list[_Scored] = []
    output_top_logprobs: list[list[_Scored]] = []


class _Reply(msgspec.Struct):
    meta_info: _Scores


class SglangScorer:
    probes_logprobs_mode = True

    def __init__(self, client: EngineClient) -> None:
        self._client = client

    async def warm(self, model: str | None, ids_json: bytes, salt_keys: Json) -> None:
        body = {"input_ids": msgspec.Raw(ids_json), **salt_keys, **await self._adapter_keys(model)}
        await self._generate(body, COMPUTE_TIMEOUT_S)

    async def score(self, model: str | None, ids: list[int], timeout_s: float) -> list[float | None]:
        body = {
            "input_ids": ids,
            "return_logprob": True,
            "logprob_start_len": 0,
            "cache_salt": uuid.uuid4().hex,
        }
        body |= await self._adapter_keys(model)
        scores = (await self._generate(body, timeout_s)).input_token_logprobs
        if [token for _, token, _ in scores] != ids:
            raise EngineError(f"it gave {len(scores)} input logprobs for {len(ids)} tokens", 200)
        return [logprob for logprob, _, _ in scores]

    async def logprobs_mode(self) -> str | None:
        """SGLang's logprobs include the temperature unless an environment variable says not, which no route shows.

        So one token is sampled at two temperatures: logprobs that include it lie closer together at the higher.
        """
        spreads = []
        for temperature in (1, 4):
            body = {
                "input_ids": [1, 2, 3],
                "return_logprob": True,
                "top_logprobs_num": 5,
                "cache_salt": PROBE_SALT,
            }
            top = (await self._generate(body, COMPUTE_TIMEOUT_S, temperature)).output_top_logprobs
            logprobs = [logprob for row in top[:1] for logprob, _, _ in row if logprob is not None]
            spreads.append(max(logprobs, default=0) - min(logprobs, default=0))
        if not spreads[0]:
            return None
        return TEMPERED_LOGPROBS if spreads[1] < spreads[0] / 2 else "raw_logprobs"

    async def _adapter_keys(self, model: str | None) -> Json:
        adapters = {each.id for each in await listed_models(self._client) if each.parent}
        return {"lora_path": model} if model in adapters else {}

    async def _generate(self, body: Json, timeout_s: float, temperature: float = 0) -> _Scores:
        # The model's own defaults might make the sampler greedy, whose logprobs are raw.
        params = {"max_new_tokens": 1, "temperature": temperature, "top_k": -1}
        raw = await self._client.compute("/generate", body | {"sampling_params": params}, timeout_s)
        return read_answer(raw, _Reply, "/generate").meta_info
