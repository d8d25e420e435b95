"""The list of models, which every engine serves as OpenAI does."""

import msgspec

from gateway.engines.client import STATUS_TIMEOUT_S, EngineClient, EngineError, read_answer
from gateway.engines.protocol import WorkerReport


class Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    root: str | None = None  # the folder or hub name that it was loaded from
    parent: str | None = None
    owned_by: str | None = None


class _Models(msgspec.Struct):
    data: list[Model]


async def listed_models(client: EngineClient) -> list[Model]:
    path = f"{client.api_path}/models"
    listing = read_answer(await client.fetch("GET", path, timeout_s=STATUS_TIMEOUT_S), _Models, path)
    if not listing.data:
        raise EngineError(f"{path} lists no model", 200)
    return listing.data


async def served_models(client: EngineClient) -> dict[str, int | None]:
    return {model.id: model.max_model_len for model in await listed_models(client)}


async def read_models(client: EngineClient, report: WorkerReport) -> None:
    first_names: dict[str, str] = {}
    for model in await listed_models(client):
        report.models[model.id], report.engine = model.max_model_len, report.engine or model.owned_by
        if model.parent:
            report.parents[model.id] = model.parent
        elif (first := first_names.setdefault(model.root or model.id, model.id)) != model.id:
            report.aliases[model.id] = first
