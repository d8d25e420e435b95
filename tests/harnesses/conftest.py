import pytest

from tests.harnesses.rollout import INSTALL, Rollout
from tests.support.cluster import cluster_on
from tests.support.gateway import Gateway
from tests.support.loopback import bring_up_loopback, other_interfaces


@pytest.fixture(scope="session")
def loopback_alone():
    """The harnesses call their makers' servers when they can, so they start only where nothing else is in reach."""
    if interfaces := other_interfaces():
        pytest.exit(f"Run `make test-harnesses`: these tests allow loopback alone, and see {interfaces}.", 1)
    if not (INSTALL / "installed").exists():
        pytest.exit("Run `make test-harnesses`: the harnesses are not installed.", 1)
    bring_up_loopback()


@pytest.fixture(scope="session")
def gateway(loopback_alone, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), []) as started:
        yield started


@pytest.fixture
def rollout(gateway, tmp_path):
    with cluster_on(gateway) as cluster:
        yield Rollout(cluster, tmp_path)
