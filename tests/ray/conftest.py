import os
import secrets

import pytest

from tests.support.loopback import bring_up_loopback, other_interfaces

# Ray reads these when it is imported.
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so that Ray does not look for this machine's outside address
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray writes one into the home folder
    "RAY_memory_monitor_refresh_ms": "0",
}


@pytest.fixture(scope="session")
def ray_cluster():
    """Two nodes, each with a raylet, an object store and an address of its own."""
    if interfaces := other_interfaces():
        pytest.exit(f"Run `make test-ray`: these tests allow loopback alone, and see {interfaces}.", 1)
    bring_up_loopback()
    import ray
    from ray.cluster_utils import Cluster

    cluster, size = Cluster(), {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20}
    try:
        cluster.add_node(node_ip_address="127.0.0.2", include_dashboard=False, **size)
        cluster.add_node(node_ip_address="127.0.0.3", **size)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.2")
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
