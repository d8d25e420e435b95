"""From TRL's settings to a gateway and the options of a driver."""

from collections.abc import Mapping
from typing import Any

from gateway.client.blocking import Client
from gateway.client.errors import PaneError
from gateway.client.trainers.common import pins_for, register, root_of


def refuse_own_agents(trainer_options: Mapping[str, Any]) -> None:
    if given := [
        name for name in ("tools", "environment_factory", "rollout_func") if trainer_options.get(name)
    ]:
        raise ValueError(f"The agent plays the whole rollout, so there is no use for {', '.join(given)}.")


def policy_at(client: Client, engine_url: str) -> str:
    """Registers TRL's engine, and returns the name of its model."""
    register(client, [engine_url])
    workers = client.workers()
    own = next(each for each in workers if root_of(each["url"]) == engine_url)
    model = str(own["models"][0])
    if others := [each["url"] for each in workers if each is not own and model in each["models"]]:
        raise PaneError(
            f"TRL loads weights only into {engine_url}, but the gateway also has {model} at {', '.join(others)}.",
            "unsynced_worker",
        )
    return model


def driver_options(config: Any, policy: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """`given` are the user's options for the driver. Its pins and limits are joined to those from `config`."""
    given = given or {}
    penalty = getattr(config, "repetition_penalty", None)  # the asynchronous trainer has none
    pins = pins_for(config.temperature, config.top_p, config.top_k, config.min_p, penalty)
    if clashing := sorted(pins.keys() & (given.get("sampling_params") or {})):
        raise ValueError(
            f"TRL must know how tokens are sampled, so only its config may set {', '.join(clashing)}."
        )
    return {
        "policy": policy,
        "progress": False,  # TRL shows its own
        **given,
        "sampling_params": pins | dict(given.get("sampling_params") or {}),
        "limits": {"max_completion_tokens": config.max_completion_length, **(given.get("limits") or {})},
    }
