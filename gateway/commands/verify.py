"""`pane verify`: whether rollouts on your own workers are recorded exactly, and what Pane adds to a turn there."""

import argparse
import asyncio
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from gateway.client import Client, Gateway, PaneError, Sample, start
from gateway.client.connection import Json
from gateway.client.trainers.common import pins_for
from gateway.commands.keys import key_from
from gateway.engines.client import EngineError
from gateway.engines.registry import engine_at
from gateway.runtime.errors import UsageError
from gateway.runtime.logs import printable

TIMEOUT_S = 600.0
REPLY_TOKENS = 32
# Each of these is about one token, so a count of words stands for a count of tokens.
_WORDS = "the of and to in is that for it as with was on be by at this from or an".split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--worker",
        required=True,
        action="extend",
        nargs="+",
        metavar="URL",
        help="a vLLM or SGLang server; PANE_WORKER_KEY holds its API key, if any",
    )
    parser.add_argument("--rollouts", type=int, default=8, metavar="N", help="on each worker (default: 8)")
    parser.add_argument("--turns", type=int, default=6, metavar="N", help="of each rollout (default: 6)")
    parser.add_argument(
        "--context-tokens",
        type=int,
        metavar="N",
        help="of the timed turns, roughly (default: 100,000, or half of what the model takes if that is less)",
    )


def run(arguments: argparse.Namespace) -> int:
    """The status is 1 if any worker's record is not exact."""
    no_context = arguments.context_tokens is not None and arguments.context_tokens < 1
    if arguments.rollouts < 1 or arguments.turns < 2 or no_context:
        raise UsageError("--rollouts and --context-tokens must be above 0, and --turns above 1")
    outcomes = []
    for url in arguments.worker:
        try:
            with _trial_on(url) as trial:
                outcomes.append(trial.is_exact(arguments.rollouts, arguments.turns))
                outcomes.append(trial.is_exact_when_long(arguments.context_tokens, arguments.turns))
        except (PaneError, EngineError, httpx.HTTPError) as error:
            print(f"  failed: {printable(str(error))}")
            outcomes.append(False)
    return 0 if all(outcomes) else 1


@contextmanager
def _trial_on(url: str) -> Iterator["_Trial"]:
    """A gateway of its own for each worker, so that every rollout runs there."""
    print(printable(url), flush=True)
    with (
        start(workers=[url], log_level="error") as gateway,
        gateway.client() as client,
        httpx.Client(timeout=TIMEOUT_S, trust_env=False) as http,
    ):
        [worker] = client.workers()
        if not worker["in_service"]:
            raise PaneError(f"the worker cannot be used: {worker['fault']}")
        if not worker["models"]:
            raise PaneError("the worker lists no model; if it needs an API key, set PANE_WORKER_KEY")
        yield _Trial(gateway, client, http, worker)


def _tell(findings: dict[str, bool], traces: list[Json]) -> bool:
    """Prints the findings, and what most often kept a turn from being exact. Returns whether all are good."""
    for finding, is_good in findings.items():
        print(f"  {'ok' if is_good else 'FAILED':<8}{finding}")
    remarks = Counter(problem for trace in traces for problem in trace["problems"])
    remarks.update(note for trace in traces for note in trace["notes"] if note.startswith("not_bridged"))
    for remark, count in remarks.most_common(5):
        print(f"  {'':<8}{count} turns: {printable(remark)}")
    return all(findings.values())


def _cache_use(usages: list[Json]) -> str:
    """A turn that missed the cache is timed with its prefill, which would drown what Pane adds or saves."""
    cached = [(usage.get("prompt_tokens_details") or {}).get("cached_tokens") for usage in usages]
    known = [count for count in cached if count is not None]
    if not known:
        return "no cache hits reported"
    return f"{sum(known) / sum(usage['prompt_tokens'] for usage in usages):.0%} of the prompt cached"


def _authorization(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


class _Trial:
    def __init__(self, gateway: Gateway, client: Client, http: httpx.Client, worker: Json) -> None:
        self._gateway = gateway
        self._client = client
        self._http = http
        self._worker = worker
        self._model = worker["models"][0]
        self._worker_key = key_from("PANE_WORKER_KEY")

    def is_exact(self, rollouts: int, turns: int) -> bool:
        session_ids = [self._roll_out(turns) for _ in range(rollouts)]
        traces, samples = self._client.traces(session_ids), self._client.samples(session_ids)
        trainable, bridged = (sum(trace[name] for trace in traces) for name in ("trainable", "bridged"))
        # Compare with the turns that were sent, not those recorded, so that a turn missing from the record fails.
        sent, later = rollouts * turns, rollouts * (turns - 1)
        findings = {
            f"{trainable} of {sent} turns are trainable": trainable == sent,
            f"{bridged} of {later} later turns ran on exact tokens": bridged == later,
            f"{rollouts} rollouts packed into {len(samples)} samples": len(samples) == rollouts,
        }
        if samples:
            gaps, agrees = self._check_logprobs(samples)
            findings[f"the worker scored the samples again: {gaps}"] = agrees
        return _tell(findings, traces)

    def is_exact_when_long(self, context_tokens: int | None, turns: int) -> bool:
        """Also times the turns. The two conversations alternate, so that other load falls on both alike."""
        words = context_tokens or min(100_000, (self._worker["max_model_len"] or 200_000) // 2)
        direct_url = self._worker["url"].partition("?")[0] + self._worker["api_path"]
        with self._client.session(sampling_params=pins_for()) as session:
            ways = {
                "directly": (direct_url, self._worker_key),
                "through Pane": (session.base_url, session.api_key),
            }
            talks: dict[str, list[Json]] = {name: [] for name in ways}
            times: dict[str, list[float]] = {name: [] for name in ways}
            usages: dict[str, list[Json]] = {name: [] for name in ways}
            # The first turn fills the cache, and the second is audited, so neither is timed.
            for turn in range(turns + 2):
                if turn == 2:
                    cpu_s = self._cpu_s()
                for name, (url, key) in ways.items():
                    started = time.perf_counter()
                    usage = self._say(url, key, talks[name], 20 if turn else words, max_tokens=1)
                    if turn >= 2:
                        times[name].append(1000 * (time.perf_counter() - started))
                        usages[name].append(usage)
            cpu_ms = 1000 * (self._cpu_s() - cpu_s) / turns
        traces = self._client.traces([session.id])
        tokens = self._client.get_session(session.id).context_tokens
        exact = sum(trace["trainable"] and trace["bridged"] for trace in traces)
        finding = f"{exact} of {turns + 1} later turns at {tokens:,} tokens are exact and trainable"
        is_exact = _tell({finding: exact == turns + 1}, traces)
        print(f"  a turn of that length which samples one token, as the median of {turns}:")
        for name, each in times.items():
            spread = f"{statistics.median(each):.1f} ms ({min(each):.1f} to {max(each):.1f})"
            print(f"  {'':<8}{name:<14}{spread}, {_cache_use(usages[name])}")
        print(f"  {'':<8}Pane's CPU    about {cpu_ms:.0f} ms a turn, with its checks of the worker")
        return is_exact

    def _roll_out(self, turns: int) -> str:
        messages: list[Json] = []
        with self._client.session(sampling_params=pins_for()) as session:
            for _ in range(turns):
                self._say(session.base_url, session.api_key, messages, 20, max_tokens=REPLY_TOKENS)
        return session.id

    def _say(self, url: str, key: str, messages: list[Json], words: int, *, max_tokens: int) -> Json:
        """Adds a question and its answer to the messages, and returns the usage."""
        messages.append({"role": "user", "content": " ".join(random.choices(_WORDS, k=words))})
        reply = self._http.post(
            f"{url}/chat/completions",
            json={"model": self._model, "messages": messages, "max_tokens": max_tokens},
            headers=_authorization(key),
        )
        if reply.status_code != 200:
            raise PaneError(f"{url} answered {reply.status_code}: {reply.text[:300]}")
        answer = reply.json()
        message = answer["choices"][0]["message"]
        messages.append(
            {name: value for name, value in message.items() if value} | {"content": message["content"] or ""}
        )
        return answer.get("usage") or {}

    def _check_logprobs(self, samples: list[Sample]) -> tuple[str, bool]:
        """How far the worker's scores lie from the recorded logprobs, in words, and whether that passes."""
        scores = asyncio.run(self._scores(samples))
        try:
            check = self._client.logprob_check(samples, scores)
        except ValueError as error:  # some trained token has no finite score
            return str(error), False
        cause = "" if check.ok else f" ({check.cause})"
        return f"mean gap {check.mean_gap:.3g}, largest {check.max_gap:.3g}{cause}", check.ok

    async def _scores(self, samples: list[Sample]) -> list[Any]:
        worker = self._worker
        engine = engine_at(
            worker["url"], self._worker_key, api_path=worker["api_path"], name=worker["engine"]
        )
        try:
            scores = [
                await engine.scorer.score(self._model, each.token_ids.tolist(), TIMEOUT_S) for each in samples
            ]
        finally:
            engine.client.pool.close_idle(0)
        return [np.array(each, np.float64) for each in scores]

    def _cpu_s(self) -> float:
        url, headers = self._gateway.url, _authorization(self._gateway.admin_key)
        self._http.post(f"{url}/admin/flush", headers=headers).raise_for_status()
        families = text_string_to_metric_families(self._http.get(f"{url}/metrics", headers=headers).text)
        series = (sample for family in families for sample in family.samples)
        # The api process only answers these questions, and does nothing for a turn.
        return sum(
            each.value
            for each in series
            if each.name == "pane_process_cpu_seconds_total" and each.labels["process"] != "api"
        )
