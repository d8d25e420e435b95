"""/openapi.json, and schemathesis against it."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from gateway.api import control, routes

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
INTERNAL = ("/ui", "/admin/front/", "/admin/shard/", "/stats/parts", "/report/parts")
SERVED = [route for route in (*control.ROUTES, *routes.ROUTES) if not route.path.startswith(INTERNAL)]
OPERATIONS = sorted({f"{route.method} {route.path_format}" for route in SERVED})


@pytest.fixture(scope="module")
def schema(gateway):
    loaded = schemathesis.openapi.from_dict(gateway.get("/openapi.json"))
    loaded.validate()
    return loaded


@pytest.fixture
def real_ids(gateway, sim):
    """So that some requests get past a 404."""
    gateway.post("/admin/resume", weight_version=None)
    worker_id = gateway.post("/admin/workers", url=sim.url, worker_id="w", weight_version=0)["worker_id"]
    gateway.post("/admin/workers/w/restore", weight_version=0)
    gateway.http.delete("/sessions/s")
    gateway.chat("s", [{"role": "user", "content": "Hi"}], n=2).raise_for_status()
    sample = gateway.samples("s")[0]
    wrong = {"sample_id": sample["sample_id"], "logprobs": [-9.0] * len(sample["token_ids"])}
    [snapshot_id] = gateway.post("/sessions/s/logprob_check", samples=[wrong])["snapshots"]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "AAAA" * 100}}
    gateway.chat("s", [{"role": "user", "content": [image]}]).raise_for_status()
    ids = {
        "sha256": gateway.samples("s")[-1]["media"][0]["sha256"],
        "session_id": "s",
        "shard_id": "s-0",  # a gateway that is no front has none
        "worker_id": worker_id,
        "snapshot_id": snapshot_id,
    }
    return ids | {"sample_id": sample["sample_id"], "trace_id": sample["trace_ids"][0]}


def tame(case, sim):
    """Keeps the gateway from calling a made-up host, and from waiting as long as it is asked to."""
    if isinstance(case.body, dict):
        if isinstance(url := case.body.get("url"), str):
            case.body["url"] = url.replace(":", "") if len(url) % 2 else sim.url
        if case.path.endswith(("pause", "drain")):
            case.body["timeout_s"] = 0
    if case.query and "wait_s" in case.query:
        case.query["wait_s"] = 0


def test_every_trainer_route_is_described(gateway):
    served = {(route.path_format, method.lower()) for route in SERVED for method in route.methods - {"HEAD"}}
    paths = gateway.get("/openapi.json")["paths"]
    assert {(path, method) for path in paths for method in paths[path]} == served


@pytest.mark.parametrize("route", OPERATIONS)
def test_no_request_gets_a_500_or_an_undescribed_answer(gateway, sim, schema, real_ids, route):
    method, path = route.split()
    operation = schema[path][method]
    modes = (
        list(schemathesis.GenerationMode)
        if operation.body or operation.query
        else [schemathesis.GenerationMode.POSITIVE]
    )
    cases = hypothesis.strategies.one_of(operation.as_strategy(generation_mode=mode) for mode in modes)

    @hypothesis.settings(
        max_examples=30,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases, hypothesis.strategies.booleans())
    def check(case, real):
        tame(case, sim)
        if real and case.path_parameters:
            case.path_parameters = {name: real_ids[name] for name in case.path_parameters}
        case.call_and_validate(base_url=gateway.url, checks=CHECKS)

    check()
