"""Starting a gateway on Ray, finding it by name, and what its holder can do."""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self, Unpack

import ray

from gateway.client.blocking import Client
from gateway.client.errors import PaneError
from gateway.client.fetching import given_options
from gateway.client.ray.dataset import dataset_of
from gateway.client.ray.deployment import Deployment, Member, on_node, result_of
from gateway.client.sample import SampleOptions
from gateway.client.sessions import Chosen, distinct

DEFAULT_NAME = "pane"
_OWN_SETTINGS = {"role", "join", "shard_url", "front_port"}
# Ray ends an actor once its last handle is dropped, and a caller who relies on `find` may keep none.
_started: dict[str, Any] = {}


class RayGateway:
    """It can be passed to tasks and actors. `url` is that of the front."""

    def __init__(self, deployment: Any) -> None:
        self._deployment = deployment
        address: tuple[str, str, str] = result_of(deployment.address.remote())
        self.url, self.admin_key, self.api_key = address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def client(self) -> Client:
        return Client(self.url, self.admin_key, front_url="")

    def shards(self) -> list[Member]:
        return list(result_of(self._deployment.shards.remote()))

    def add_shard(self, node_id: str | None = None) -> Member:
        """By default on the node with the fewest. Returns once it has joined; only new sessions go to it."""
        added: Member = result_of(self._deployment.add_shard.remote(node_id))
        return added

    def replace_lost_shards(self) -> list[Member]:
        """Gives up the shards of dead nodes, with their rollouts, and returns the empty ones that take their place.

        It does nothing if no node is lost, so a trainer may call it at every step.
        """
        return list(result_of(self._deployment.replace_lost_shards.remote()))

    def dataset(self, session_ids: Chosen, **options: Unpack[SampleOptions]) -> Any:
        """A lazy `ray.data.Dataset` with a row for each sample, in no set order. It takes the options of `samples`."""
        return dataset_of(self.url, self.admin_key, distinct(session_ids), given_options(options))

    def stop(self) -> None:
        """Lets running turns finish, and returns once they are stored. A second call does nothing."""
        _stop(self._deployment)


def start(
    shards: int = 1,
    *,
    name: str = DEFAULT_NAME,
    nodes: Sequence[str] | None = None,
    detached: bool = False,
    **settings: Any,
) -> RayGateway:
    """Starts a front on this node and spreads the shards over `nodes`, by default all. Returns once all serve.

    It takes the settings of `gateway.client.start`. `db` is a path on each node's own disk; without it the stores are
    temporary. The gateway ends with the calling process, unless it is `detached`.
    """
    if shards < 1:
        raise ValueError(f"A gateway has one shard or more, not {shards}.")
    if taken := sorted(settings.keys() & _OWN_SETTINGS):
        raise TypeError(f"On Ray, start() sets {', '.join(taken)} itself.")
    settings = {setting: value for setting, value in settings.items() if value is not None}
    if "db" in settings:
        settings["db"] = os.path.abspath(settings["db"])
    for key in ("admin_key", "api_key"):
        settings.setdefault(key, os.environ.get(f"PANE_{key.upper()}") or secrets.token_urlsafe(32))
    if not ray.is_initialized():
        ray.init()
    actor = ray.remote(Deployment).options(
        name=name,
        lifetime="detached" if detached else None,
        **on_node(ray.get_runtime_context().get_node_id()),
    )
    try:
        deployment = _started[name] = actor.remote(name, nodes, settings)
    except ray.exceptions.ActorAlreadyExistsError as error:
        message = f"The name {name!r} is taken. Use find({name!r}), or give another name."
        raise PaneError(message, "not_started") from error
    try:
        result_of(deployment.start.remote(shards))
    except Exception:
        with suppress(PaneError):
            _stop(deployment)
        raise
    except BaseException:  # an interrupt must not wait for the start to end
        ray.kill(deployment)
        raise
    return RayGateway(deployment)


def find(name: str = DEFAULT_NAME, *, namespace: str | None = None) -> RayGateway:
    """The gateway that was started under this name, in this Ray namespace unless another is given."""
    try:
        return RayGateway(ray.get_actor(name, namespace))
    except ValueError as error:
        raise PaneError(f"No gateway is named {name!r} in this Ray namespace.", "not_started") from error


def _stop(deployment: Any) -> None:
    try:
        with suppress(ray.exceptions.RayActorError):  # it has stopped already
            result_of(deployment.stop.remote())
    finally:
        ray.kill(deployment)
