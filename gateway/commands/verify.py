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

from gateway.client import Client, PaneError, Sample, start
from gateway.client.trainers.common import pins_for
from gateway.commands.keys import key_from
from gateway.engines.client import EngineError
from gateway.engines.registry import engine_at
from gateway.runtime.errors import UsageError
from gateway.runtime.logs import printable

Json = dict[str, Any]

TIMEOUT_S = 600.0
REPLY_TOKENS = 32
_WORDS = "the of and to in is that for it as with was on be by at this from or an".split()  # a token each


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
        help="of the timed turns (default: 100,000, or half of what the model takes if that is less)",
    )


def run(arguments: argparse.Namespace) -> int:
    """The status is 1 if any worker's record is not exact."""
    if arguments.rollouts < 1 or arguments.turns < 2 or (arguments.context_tokens or 1) < 1:
        raise UsageError("--rollouts and --context-tokens must be above 0, and --turns above 1")
    outcomes = []
    for url in arguments.worker:
        try:
            with _trial_on(url) as trial:
                outcomes.append(trial.is_exact(arguments.rollouts, arguments.turns))
                trial.tell_overhead(arguments.context_tokens, arguments.turns)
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
        yield _Trial(gateway.url, gateway.admin_key, client, http, worker)


class _Trial:
    def __init__(
        self, url: str, admin_key: str | None, client: Client, http: httpx.Client, worker: Json
    ) -> None:
        self._url, self._admin_key, self._client, self._http, self._worker = (
            url,
            admin_key,
            client,
            http,
            worker,
        )
        self._model, self._worker_key = worker["models"][0], key_from("PANE_WORKER_KEY")

    def is_exact(self, rollouts: int, turns: int) -> bool:
        session_ids = [self._roll_out(turns) for _ in range(rollouts)]
        traces, samples = self._client.traces(session_ids), self._client.samples(session_ids)
        remarks = Counter(
            remark
            for trace in traces
            for remark in (
                *trace["problems"],
                *(note for note in trace["notes"] if note.startswith("not_bridged")),
            )
        )
        trainable, bridged = (sum(trace[name] for trace in traces) for name in ("trainable", "bridged"))
        findings = {
            f"{trainable} of {len(traces)} turns are trainable": trainable == len(traces),
            f"{bridged} of {len(traces) - rollouts} later turns ran on exact tokens": bridged
            == len(traces) - rollouts,
            f"{rollouts} rollouts packed into {len(samples)} samples": len(samples) == rollouts,
        }
        if samples:
            check = self._client.logprob_check(samples, asyncio.run(self._scores(samples)))
            gaps = f"mean gap {check.mean_gap:.3g}, largest {check.max_gap:.3g}"
            findings[
                f"the worker scored the samples again: {gaps}" + f" ({check.cause})" * (not check.ok)
            ] = check.ok
        for finding, is_good in findings.items():
            print(f"  {'ok' if is_good else 'FAILED':<8}{finding}")
        for remark, count in remarks.most_common(5):
            print(f"  {'':<8}{count} turns: {printable(remark)}")
        return all(findings.values())

    def tell_overhead(self, context_tokens: int | None, turns: int) -> None:
        """The two conversations take turns, so that the worker's other load falls on both alike."""
        words = context_tokens or min(100_000, (self._worker["max_model_len"] or 200_000) // 2)
        direct_url = self._worker["url"].partition("?")[0] + self._worker["api_path"]
        with self._client.session() as session:
            ways = {
                "directly": (direct_url, self._worker_key),
                "through Pane": (session.base_url, session.api_key),
            }
            talks: dict[str, list[Json]] = {name: [] for name in ways}
            times: dict[str, list[float]] = {name: [] for name in ways}
            # The first turn fills the cache, and the second is audited, so neither is timed.
            for turn in range(turns + 2):
                if turn == 2:
                    cpu_s = self._cpu_s()
                for name, (url, key) in ways.items():
                    started = time.perf_counter()
                    self._say(url, key, talks[name], 20 if turn else words, max_tokens=1)
                    times[name] += [1000 * (time.perf_counter() - started)] if turn >= 2 else []
            cpu_ms = 1000 * (self._cpu_s() - cpu_s) / turns
        print(
            f"  a cached turn at {self._client.get_session(session.id).context_tokens:,} tokens, {turns} times:"
        )
        for name, each in times.items():
            print(f"  {'':<8}{name:<14}{statistics.median(each):.1f} ms ({min(each):.1f} to {max(each):.1f})")
        print(f"  {'':<8}Pane's CPU    {cpu_ms:.0f} ms a turn, with its checks of the worker")

    def _roll_out(self, turns: int) -> str:
        messages: list[Json] = []
        with self._client.session(sampling_params=pins_for()) as session:
            for _ in range(turns):
                self._say(session.base_url, session.api_key, messages, 20, max_tokens=REPLY_TOKENS)
        return session.id

    def _say(self, url: str, key: str, messages: list[Json], words: int, *, max_tokens: int) -> None:
        messages.append({"role": "user", "content": " ".join(random.choices(_WORDS, k=words))})
        reply = self._http.post(
            f"{url}/chat/completions",
            json={"model": self._model, "messages": messages, "max_tokens": max_tokens},
            headers={"authorization": f"Bearer {key}"} if key else {},
        )
        if reply.status_code != 200:
            raise PaneError(f"{url} answered {reply.status_code}: {reply.text[:300]}")
        message = reply.json()["choices"][0]["message"]
        messages.append(
            {name: value for name, value in message.items() if value} | {"content": message["content"] or ""}
        )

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
        headers = {"authorization": f"Bearer {self._admin_key}"} if self._admin_key else {}
        self._http.post(f"{self._url}/admin/flush", headers=headers).raise_for_status()
        families = text_string_to_metric_families(
            self._http.get(f"{self._url}/metrics", headers=headers).text
        )
        series = (sample for family in families for sample in family.samples)
        # The api process only answers these questions, and does nothing for a turn.
        return sum(
            each.value
            for each in series
            if each.name == "pane_process_cpu_seconds_total" and each.labels["process"] != "api"
        )
