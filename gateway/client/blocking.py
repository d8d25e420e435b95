"""The client for code without an event loop."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, SupportsFloat, Unpack

from numpy.typing import ArrayLike

from gateway.client import checking, fetching, queries, sessions, weights, workers
from gateway.client.connection import Connection, Endpoint
from gateway.client.filters import Filters
from gateway.client.merged_feed import feed_of
from gateway.client.results import Cursor, LogprobCheck, Paused, Rollout, SessionInfo
from gateway.client.sample import Sample, SampleOptions, Samples
from gateway.client.sessions import Chosen
from gateway.client.shards import Shards
from gateway.client.workers import WorkerOptions


class Session:
    """One rollout. Give its harness `base_url` and `api_key`."""

    def __init__(self, client: "Client", opened: sessions.Opened) -> None:
        self.id = opened.id
        self.base_url = opened.base_url
        self.harness_url = opened.harness_url  # in place of `base_url`, if the gateway has a harness port
        self.api_key = opened.api_key
        self._client = client
        self._opened = opened

    def finish(
        self,
        reward: SupportsFloat | None = None,
        *,
        turn_rewards: Mapping[str, SupportsFloat] | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        """Stores the reward and puts the rollout in the feed. It may come after the `with` block."""
        self._client.finish(self.id, reward, turn_rewards=turn_rewards, metadata=metadata)
        self._opened.finished = True

    def cancel(self) -> None:
        """Cuts its running turns and refuses later ones. Only `finish` puts it in the feed."""
        self._client.cancel(self.id)


class Client:
    """`url` is a gateway, or all the shards. `front_url` is the proxy that harnesses reach them through.

    The defaults are PANE_URL, PANE_ADMIN_KEY and PANE_FRONT_URL. Threads may share one.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        admin_key: str | None = None,
        *,
        front_url: str | None = None,
        timeout_s: float = 60.0,
    ) -> None:
        self._shards = Shards(url, front_url)
        self._endpoint = Endpoint(admin_key, timeout_s)
        self._gateway = Connection(self._endpoint)

    def __getstate__(self) -> tuple[Shards, Endpoint]:
        """A client that is sent to another process opens its own connections there."""
        return self._shards, self._endpoint

    def __setstate__(self, state: tuple[Shards, Endpoint]) -> None:
        self._shards, self._endpoint = state
        self._gateway = Connection(self._endpoint)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._gateway.close()

    @contextmanager
    def session(
        self,
        session_id: str | None = None,
        *,
        group: str | int | None = None,
        metadata: dict[str, Any] | None = None,
        sampling_params: dict[str, Any] | None = None,
        policy: str | Sequence[str] | None = None,
        train: bool | None = None,
        limits: Mapping[str, float | None] | None = None,
        record: str | Sequence[str] | None = None,
        resume: str | None = None,
        fork: str | None = None,
        at: int | str | None = None,
        replay: Mapping[str, Any] | None = None,
    ) -> Iterator[Session]:
        """Leaving the block frees the session's place. Only `finish` puts it in the feed.

        `policy` names the models being trained. With `train=False` the rollout is recorded and gives no samples.
        `limits` may hold `max_turns`, `max_completion_tokens` and `max_seconds`.
        `record` replaces the gateway's `--record`: "routed_experts", "sampling_mask", "top_logprobs=K".
        `resume` or `fork` names a session whose record answers this one, up to `at`: a count of turns or a trace id.
        The harness runs its tool calls again. `replay` is the field of `POST /sessions` that these stand for.
        """
        order = sessions.replay_order(replay, resume, fork, at)
        opened = self._gateway.run(
            sessions.create(
                self._shards,
                session_id,
                group,
                metadata,
                sampling_params,
                policy,
                train,
                limits,
                record,
                order,
            )
        )
        try:
            yield Session(self, opened)
        finally:
            self._gateway.run(sessions.leave(self._shards, opened))

    def finish(
        self,
        session_id: str,
        reward: SupportsFloat | None = None,
        *,
        turn_rewards: Mapping[str, SupportsFloat] | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        """A session enters the feed once, at its first finish. A later one only changes what is stored."""
        self._gateway.run(sessions.finish(self._shards, session_id, reward, turn_rewards, metadata))

    def cancel(self, session_id: str) -> None:
        """Cuts the session's running turns and refuses later ones. The turns that it has taken stay trainable."""
        self._gateway.run(sessions.cancel(self._shards, session_id))

    def finished(
        self, *, after: Cursor = 0, wait_s: float | None = None, retry_s: float = 120.0
    ) -> Iterator[Rollout]:
        """Ends once nothing has come for `wait_s`, by default never. Retries for `retry_s` in an outage."""
        for group in self.finished_groups(1, after=after, wait_s=wait_s, retry_s=retry_s):
            yield from group

    def finished_groups(
        self, group_size: int, *, after: Cursor = 0, wait_s: float | None = None, retry_s: float = 120.0
    ) -> Iterator[list[Rollout]]:
        """Each group once it is whole; store its last member's cursor. A rollout of no group comes alone.

        With a `group_size` above 1, rollouts opened with `train=False` are passed over. `finished` has them.
        """
        feed = feed_of(self._shards.urls, after, group_size, wait_s, retry_s)
        while group := self._gateway.run(feed.next_group()):
            yield group

    def sessions(
        self, *, sort: str = "-created_at", limit: int | None = None, **filters: Unpack[Filters]
    ) -> list[SessionInfo]:
        """The stored sessions that pass every filter. A minus before `sort` puts the highest first."""
        return self._gateway.run(queries.sessions(self._shards, filters, sort, limit))

    def get_session(self, session_id: str) -> SessionInfo:
        return self._gateway.run(queries.session(self._shards, session_id))

    def stats(
        self,
        by: str | None = None,
        *,
        bucket_s: float | None = None,
        limit: int | None = None,
        **filters: Unpack[Filters],
    ) -> list[dict[str, Any]]:
        """A row of figures for each "weight_version", "group", "metadata.KEY" or "time"; else one row for all."""
        return self._gateway.run(queries.stats(self._shards, filters, by, bucket_s, limit))

    def traces(
        self, session_ids: Chosen, *, since: float | None = None, limit: int | None = None
    ) -> list[dict[str, Any]]:
        """The turns of one session or of many, in the order asked. `limit` counts for each session."""
        return self._gateway.run(queries.traces(self._shards, sessions.distinct(session_ids), since, limit))

    def get_trace(self, trace_id: str) -> dict[str, Any]:
        return self._gateway.run(queries.trace(self._shards, trace_id))

    def workers(self) -> list[dict[str, Any]]:
        return self._gateway.run(workers.listed(self._shards.urls))

    def add_worker(self, url: str, **options: Unpack[WorkerOptions]) -> dict[str, Any]:
        """Returns the worker as `workers` lists it. The gateway remembers it across restarts."""
        return self._gateway.run(workers.add(self._shards.urls, url, options))

    def remove_worker(self, worker_id: str) -> None:
        """Its running turns finish there. Its sessions move with their next turn."""
        self._gateway.run(workers.remove(self._shards.urls, worker_id))

    def samples(self, session_ids: Chosen, **options: Unpack[SampleOptions]) -> Samples:
        """The samples of one session or of many, in the order asked."""
        return self._gateway.run(fetching.fetch(self._shards, sessions.distinct(session_ids), options))

    def media(self, sample: Sample) -> list[bytes]:
        """The bytes of each entry of `sample.media`. Raises PaneError if Pane lacks any."""
        return self._gateway.run(fetching.media(self._shards, sample))

    def logprob_check(
        self,
        samples: Sequence[Sample],
        logprobs: Sequence[ArrayLike],
        *,
        weight_version: int | None = None,
        max_mean_gap: float | None = None,
        max_token_gap: float | None = None,
    ) -> LogprobCheck:
        """Takes an array for each sample, in which position i describes token i, and the trainer's own version."""
        return self._gateway.run(
            checking.check(self._shards, samples, logprobs, weight_version, max_mean_gap, max_token_gap)
        )

    def delete(self, session_ids: Chosen) -> int:
        """Returns the number of turns deleted."""
        return self._gateway.run(sessions.delete(self._shards, sessions.distinct(session_ids)))

    @contextmanager
    def weight_sync(
        self,
        version: int,
        *,
        mode: weights.Mode = "turn",
        kv: weights.Kv = "rebuild",
        timeout_s: float = 120.0,
        workers: list[str] | None = None,
        model: str | None = None,
    ) -> Iterator[Paused]:
        """Load the weights inside the block. If it raises, the gateway stays paused at the old version."""
        paused = self._gateway.run(
            weights.pause(self._shards.urls, version, mode, kv, timeout_s, workers, model)
        )
        with weights.updating(version):
            yield paused
        self.resume(version, kv=kv, workers=workers, model=model)

    def pause(self, *, mode: weights.Mode = "turn", timeout_s: float = 120.0) -> Paused:
        """For a trainer whose sync does not fit into a block of `weight_sync`. `resume` ends it."""
        version = self.weight_version()
        pausing = weights.pause(self._shards.urls, version, mode, "rebuild", timeout_s, None, None)
        return self._gateway.run(pausing)

    def resume(
        self,
        version: int | None,
        *,
        kv: weights.Kv = "rebuild",
        workers: list[str] | None = None,
        model: str | None = None,
    ) -> None:
        """Ends a pause. `version` is what the workers now hold; None says that their weights are unchanged."""
        self._gateway.run(weights.resume(self._shards.urls, version, kv, workers, model))

    def weight_version(self, model: str | None = None) -> int:
        return self._gateway.run(weights.current_version(self._shards.urls, model))
