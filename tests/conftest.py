import functools
import gc
import ssl
import uuid

import pytest

from gateway.simulator import Options, running
from tests.support.cluster import cluster_on
from tests.support.gateway import FRONT_FLAGS, Gateway, eventually

# These start first, so that no test process is left alone with a long file at the end.
LONG_FILES = """front templates crashes stalls lineage demo sync_property retention weight_sync client shards placement
    bulk responses storage routing lost_turns messages""".split()

# Each SDK client would spend 30 ms on loading certificates that no test needs.
ssl.create_default_context = functools.cache(ssl.create_default_context)


def pytest_addoption(parser):
    parser.addoption("--front", action="store_true", help="make each gateway a front with three shards")


def pytest_configure(config):
    if config.getoption("--front"):
        Gateway.default_flags = FRONT_FLAGS


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """A simulator shares this process, and would stand still whenever the collector walked the SDKs' classes."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("--front") and (mark := item.get_closest_marker("no_front")):
            item.add_marker(pytest.mark.skip(f"not through a front: {mark.args[0]}"))
    rank = {f"test_{name}": place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


@pytest.fixture(scope="module")
def sim():
    with running(Options()) as simulator:
        yield simulator


@pytest.fixture(scope="session")
def plain_gateway(tmp_path_factory):
    """A start is the dearest thing that a test does, so the modules of one process take turns on this one."""
    with Gateway(tmp_path_factory.mktemp("plain"), []) as started:
        yield started


@pytest.fixture(scope="module")
def gateway(plain_gateway, sim):
    """With no sessions, at version 0, and with `sim` as its only worker. Its metrics and log go on."""
    plain_gateway.post("/admin/workers", url=sim.url)
    eventually(lambda: plain_gateway.get("/admin/workers")[0]["exact_tokens_fault"] != "not tested")
    yield plain_gateway
    plain_gateway.clear()


@pytest.fixture(scope="module")
def own_gateway(sim, tmp_path_factory):
    """For a module that kills processes, or needs counters and a file that nobody has used."""
    with Gateway(tmp_path_factory.mktemp("gateway"), [sim.url]) as started:
        yield started


@pytest.fixture
def session_id():
    return f"session-{uuid.uuid4().hex}"


@pytest.fixture
def cluster(gateway):
    with cluster_on(gateway) as cluster:
        yield cluster
