"""Samples as a Ray Dataset. Each task reads its sessions from their shards, past the front and the driver."""

import logging
import math
from collections import Counter
from contextlib import closing
from typing import Any

import pyarrow  # type: ignore[import-untyped]
import ray

from gateway.client.admin import AdminClient, CallFailed
from gateway.client.connection import Connection, Endpoint
from gateway.client.errors import PaneError
from gateway.client.ray.roster import listed_shards
from gateway.client.shards import Shards

log = logging.getLogger(__name__)

SESSIONS_PER_TASK = 16
_TIMEOUT_S = 60.0


def dataset_of(front_url: str, admin_key: str, session_ids: list[str], options: dict[str, Any]) -> Any:
    with closing(Connection(Endpoint(admin_key, _TIMEOUT_S))) as connection:
        urls = [shard.url for shard in connection.run(listed_shards(front_url))]

    def read_samples(ids: Any) -> Any:
        return _read(urls, admin_key, ids["item"].to_pylist(), options)

    if not session_ids:
        return ray.data.from_items([])
    tasks = math.ceil(len(session_ids) / SESSIONS_PER_TASK)
    ids = ray.data.from_items(session_ids, override_num_blocks=tasks)
    return ids.map_batches(read_samples, batch_size=None, batch_format="pyarrow")


def _read(urls: list[str], admin_key: str, session_ids: list[str], options: dict[str, Any]) -> Any:
    with closing(Connection(Endpoint(admin_key, _TIMEOUT_S))) as connection:
        homes = connection.run(Shards(urls, "").find(session_ids))
    batches, left_out = [], Counter[str]()

    def take(batch: Any, reasons: dict[str, int]) -> None:
        batches.append(batch)
        left_out.update(reasons)

    for url in dict.fromkeys(homes.values()):
        with closing(AdminClient(url, admin_key)) as shard:
            try:
                shard.samples_as_arrow([each for each in session_ids if homes[each] == url], options, take)
            except CallFailed as error:
                cause = getattr(error.cause, "content", error.cause)
                raise PaneError(f"The shard at {url} gave no samples: {cause!r}", shards=[url]) from None
    if left_out:
        log.warning("Turns left out of the samples, by reason: %s", dict(left_out))
    return pyarrow.Table.from_batches(batches)
