import gc
import uuid

import pytest

from gateway.simulator import Options, running
from tests.support.gateway import Gateway

# These start first, so that no test process is left alone with a long file at the end.
LONG_FILES = """templates crashes stalls exact demo sync_property upkeep weight_sync client shards placement bulk
    responses storage routing lost_turns messages""".split()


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


@pytest.fixture(scope="module")
def sim():
    with running(Options()) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def gateway(sim, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), [sim.url]) as started:
        yield started


@pytest.fixture
def session_id():
    return f"session-{uuid.uuid4().hex}"
