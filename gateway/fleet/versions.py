"""Which version each served model gets in a change of weights."""

from gateway.fleet.fleet import Fleet
from gateway.fleet.proofs import Claim
from gateway.fleet.served_model import ServedModel
from gateway.fleet.state import Event
from gateway.fleet.worker import Worker


def lacks(served: ServedModel, version: int | None) -> bool:
    """Whether a version is given, and the model is not known to hold it."""
    state = served.state
    return version is not None and (version != state.weight_version or bool(state.doubt or state.unannounced))


def assign(
    fleet: Fleet,
    changing: list[ServedModel],
    version: int | None,
    model: str | None,
    *,
    stated: bool,
    new_salt: bool,
) -> list[Claim]:
    """Gives each model its new version and salt. Returns their claims: a model serves once its claim is proved."""
    claims = []
    salt = fleet.new_salt() if new_salt and any(not each.worker.state.drained for each in changing) else None
    new_bases = [each.worker for each in changing if not each.adapter and lacks(each, version)]
    for served in changing:
        worker, state = served.worker, served.state
        before, is_new = state.weight_version, lacks(served, version)
        state.salt = salt or state.salt
        if worker.state.drained:
            if is_new:  # it gets its version at the restore, so a frozen turn would have none
                served.cut_all(f"worker {worker.id} was drained")
            continue
        state.apply(Event.WEIGHTS_MAY_HAVE_CHANGED)
        is_there = worker.healthy and (served.adapter is None or served.adapter in worker.report.models)
        if version is not None and stated:
            fleet.state_version(served, version)
        elif is_new and not is_there:
            served.doubt(
                f"it was {'not loaded' if worker.healthy else 'down'} when the others got version {version}"
            )
        elif version is not None and not state.doubt:
            served.set_version(version)
        if is_there:
            claimed = state.weight_version if version is None else version
            claims.append(
                Claim(served, claimed, loaded=version is not None and is_new, version_before=before)
            )
    if version is not None:
        fleet.note_latest(changing, version, model)
        claims += _let_adapters_follow(fleet, new_bases, version, changing)
    return claims


def _let_adapters_follow(
    fleet: Fleet, workers: list[Worker], version: int, changing: list[ServedModel]
) -> list[Claim]:
    """A new base model makes each adapter on it a new policy, so the adapter takes the base's version."""
    claims = []
    for worker in workers:
        for served in fleet.models.adapters_on(worker):
            state = served.state
            if served in changing or state.doubt or worker.state.drained:
                continue
            served.set_version(version)
            fleet.saved.model_versions[str(served.adapter)] = version
            if served.adapter in worker.report.models and worker.healthy and not state.pause:
                state.apply(Event.WEIGHTS_MAY_HAVE_CHANGED)
                claims.append(Claim(served, version, loaded=True))
    return claims


def restore_adapter(fleet: Fleet, adapter: ServedModel, new_base: int | None) -> None:
    """For an adapter that a restore does not name. It takes a new base's version, unless it missed its own sync."""
    latest = fleet.latest_version(adapter.name)
    if new_base is not None and latest in (adapter.state.weight_version, new_base):
        fleet.state_version(adapter, new_base)
    elif adapter.state.weight_version != latest:
        adapter.doubt(f"it was away when the others got version {latest}")
    adapter.state.apply(Event.WEIGHTS_MAY_HAVE_CHANGED)
