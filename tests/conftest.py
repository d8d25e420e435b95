import functools
import gc
import ssl
import uuid

import pytest

from gateway.simulator import Options, running
from tests.support.cluster import cluster_on
from tests.support.gateway import Gateway

# These start first, so that no test process is left alone with a long file at the end.
LONG_FILES = """templates crashes stalls exact demo sync_property upkeep weight_sync client shards placement bulk
    responses storage routing lost_turns messages""".split()
# These use only sessions of their own, and leave the gateway and the simulator as they found them.
SHARING_FILES = "dialect_turns layouts limits relay run trees".split()

# Each SDK client would spend 30 ms on loading certificates that no test needs.
ssl.create_default_context = functools.cache(ssl.create_default_context)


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


def pytest_collection_modifyitems(items):
    rank = {f"test_{name}": place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


@pytest.fixture(scope="session")
def shared_gateway(tmp_path_factory):
    with (
        running(Options()) as simulator,
        Gateway(tmp_path_factory.mktemp("shared"), [simulator.url]) as started,
    ):
        yield simulator, started


def shares(request):
    return request.path.stem.removeprefix("test_") in SHARING_FILES


@pytest.fixture(scope="module")
def sim(request):
    if shares(request):
        yield request.getfixturevalue("shared_gateway")[0]
    else:
        with running(Options()) as simulator:
            yield simulator


@pytest.fixture(scope="module")
def gateway(request, sim, tmp_path_factory):
    if shares(request):
        yield request.getfixturevalue("shared_gateway")[1]
    else:
        with Gateway(tmp_path_factory.mktemp("gateway"), [sim.url]) as started:
            yield started


@pytest.fixture
def session_id():
    return f"session-{uuid.uuid4().hex}"


@pytest.fixture
def cluster(gateway):
    with cluster_on(gateway) as cluster:
        yield cluster
