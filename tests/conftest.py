import uuid

import pytest

from gateway.simulator import Options, running
from tests.support.gateway import Gateway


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
