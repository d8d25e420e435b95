"""The actor that bears the gateway's name, and owns the actors of the front and the shards. No traffic passes it."""

import glob
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gateway.client.connection import Connection, Endpoint
from gateway.client.errors import PaneError
from gateway.client.ray.host import Host
from gateway.client.ray.roster import give_up, listed_shards
from gateway.client.starting import START_TIMEOUT_S

FRONT = "front"
# The one folder that every node has. The driver's TMPDIR may be missing on the others.
_TEMPORARY_ROOT = "/tmp"
_POLL_S = 0.05


class Member(NamedTuple):
    """The front or a shard."""

    actor_name: str
    node_id: str
    url: str


def on_node(node_id: str) -> dict[str, Any]:
    """Options for an actor or task that runs on this node or not at all, since a store is on that node's disk."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def result_of(call: Any, timeout_s: float | None = None) -> Any:
    """Raises the remote PaneError itself, without Ray's wrapping."""
    try:
        return ray.get(call, timeout=timeout_s)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, PaneError):
            raise error.cause from None
        raise


class Deployment:
    """Members go by a label, which is also in the name of their store: "front", "0", "1" and so on."""

    def __init__(self, name: str, nodes: Sequence[str] | None, settings: dict[str, Any]) -> None:
        self._name, self._allowed_nodes, self._settings = name, nodes, settings
        self._is_temporary = not settings.get("db")
        self._db = Path(settings.get("db") or f"{_TEMPORARY_ROOT}/pane-{secrets.token_hex(8)}/pane.db")
        self._connection = Connection(Endpoint(settings["admin_key"], START_TIMEOUT_S))
        self._actors: dict[str, Any] = {}
        self._nodes: dict[str, str] = {}
        self._urls: dict[str, str] = {}
        self._next_number = 0
        self._wanted_shards = 0

    def start(self, shards: int) -> None:
        """The stores of an earlier run get their members back first, each on the node that has the file."""
        holders = self._earlier_stores()
        own_node = ray.get_runtime_context().get_node_id()
        front_nodes = holders.pop(FRONT, [own_node])
        self._launch(FRONT, own_node if own_node in front_nodes else front_nodes[0])
        self._await([FRONT])
        self._next_number = max(map(int, holders), default=-1) + 1
        self._wanted_shards = max(shards, len(holders))
        for label, nodes in holders.items():
            self._launch(label, self._emptiest(nodes))
        self._await([*holders, *(self._launch_new(None) for _ in range(shards - len(holders)))])

    def address(self) -> tuple[str, str, str]:
        return self._urls[FRONT], self._settings["admin_key"], self._settings["api_key"]

    def shards(self) -> list[Member]:
        return [self._member(label) for label in self._shard_labels()]

    def add_shard(self, node_id: str | None) -> Member:
        label = self._launch_new(node_id)
        self._await([label])
        self._wanted_shards += 1
        return self._member(label)

    def replace_lost_shards(self) -> list[Member]:
        """A shard is lost if Ray says that its node is dead, or if it is left from an earlier run and is down.

        This may be repeated after a failure.
        """
        alive, front = _live_nodes(), self._urls[FRONT]
        lost = [label for label in self._shard_labels() if self._nodes[label] not in alive]
        lost_urls = {self._urls[label] for label in lost}
        for shard in self._connection.run(listed_shards(front)):
            is_of_earlier_run = not shard.up and shard.url not in self._urls.values()
            if shard.url in lost_urls or is_of_earlier_run:
                self._connection.run(give_up(front, shard.shard_id))
        self._forget(lost)
        labels = [self._launch_new(None) for _ in range(self._wanted_shards - len(self._shard_labels()))]
        self._await(labels)
        return [self._member(label) for label in labels]

    def stop(self) -> None:
        """The front stops last, since the shards follow it until their last turn ends."""
        alive, faults = _live_nodes(), []
        for labels in (self._shard_labels(), self._actors.keys() & {FRONT}):
            calls = {each: self._actors[each].stop.remote() for each in labels if self._nodes[each] in alive}
            for label, call in calls.items():
                try:
                    result_of(call, START_TIMEOUT_S)
                except (PaneError, ray.exceptions.RayError) as error:
                    faults.append(f"{self._actor_name(label)}: {error}")
        used_nodes = set(self._nodes.values()).intersection(alive)
        self._forget(list(self._actors))
        if self._is_temporary:
            _on_each(used_nodes, _remove_folder, self._db.parent)
        if faults:
            raise PaneError("\n".join(faults), "stopped")

    def _earlier_stores(self) -> dict[str, list[str]]:
        """For each label, the nodes that see its store."""
        holders: dict[str, list[str]] = {}
        if not self._is_temporary:
            for node, labels in _on_each(_live_nodes(), _stored_labels, self._db).items():
                for label in labels:
                    holders.setdefault(label, []).append(node)
        return holders

    def _launch_new(self, node_id: str | None) -> str:
        wanted = [node_id] if node_id else self._allowed_nodes
        if not (nodes := [node for node in _live_nodes() if wanted is None or node in wanted]):
            raise PaneError(f"Ray has no live node with an id in {wanted}.", "not_started")
        label = str(self._next_number)
        self._next_number += 1
        self._launch(label, self._emptiest(nodes))
        return label

    def _emptiest(self, nodes: list[str]) -> str:
        """The node with the fewest shards; of equals, one that does not have the front."""
        shards = Counter(self._nodes[label] for label in self._shard_labels())
        return min(nodes, key=lambda node: (shards[node], node == self._nodes[FRONT]))

    def _launch(self, label: str, node_id: str) -> None:
        db = self._db.with_stem(f"{self._db.stem}-{label}")
        settings: dict[str, Any] = self._settings | {"db": str(db), "shards": 1}
        if label == FRONT:
            settings = {"port": 0} | settings | {"role": "front", "harness_port": None, "harness_host": None}
        else:
            settings |= {"join": self._urls[FRONT], "workers": [], "port": 0}
            if settings.get("harness_port"):
                settings["harness_port"] += int(label)
        actor = ray.remote(Host).options(
            name=self._actor_name(label), max_restarts=-1, max_task_retries=-1, **on_node(node_id)
        )
        self._actors[label], self._nodes[label] = actor.remote(settings), node_id

    def _await(self, labels: list[str]) -> None:
        """Returns once they serve, and the front lists those that are shards. If one fails, none of them stays."""
        try:
            for label in labels:
                self._urls[label] = result_of(self._actors[label].url.remote(), 2 * START_TIMEOUT_S)
            absent = {self._urls[label] for label in labels if label != FRONT}
            deadline = time.monotonic() + START_TIMEOUT_S
            while absent:
                listed = self._connection.run(listed_shards(self._urls[FRONT]))
                absent -= {shard.url for shard in listed if shard.up}
                if absent and time.monotonic() > deadline:
                    raise PaneError(
                        f"The shards at {sorted(absent)} did not join their front.", "not_started"
                    )
                time.sleep(_POLL_S)
        except Exception:
            self._forget(labels)
            raise

    def _forget(self, labels: list[str]) -> None:
        for label in labels:
            ray.kill(self._actors.pop(label))
            self._urls.pop(label, None)

    def _shard_labels(self) -> list[str]:
        return [label for label in self._actors if label != FRONT]

    def _actor_name(self, label: str) -> str:
        return f"{self._name}/{label if label == FRONT else 'shard-' + label}"

    def _member(self, label: str) -> Member:
        return Member(self._actor_name(label), self._nodes[label], self._urls[label])


def _live_nodes() -> list[str]:
    return [node["NodeID"] for node in ray.nodes() if node["Alive"]]


def _on_each(nodes: Iterable[str], function: Callable[[Path], Any], path: Path) -> dict[str, Any]:
    calls = {node: ray.remote(function).options(**on_node(node)).remote(path) for node in nodes}
    return {node: result_of(call, START_TIMEOUT_S) for node, call in calls.items()}


def _stored_labels(db: Path) -> list[str]:
    stores = db.parent.glob(f"{glob.escape(db.stem)}-*{glob.escape(db.suffix)}")
    labels = (store.name.removeprefix(f"{db.stem}-").removesuffix(db.suffix) for store in stores)
    return sorted(label for label in labels if label == FRONT or label.isdecimal())


def _remove_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
