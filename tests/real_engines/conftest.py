import os
import uuid

import pytest

from tests.real_engines import vllm
from tests.real_engines.tap import tapping
from tests.support.gateway import Gateway
from tests.support.loopback import bring_up_loopback, other_interfaces


def pytest_collection_modifyitems(items):
    # The first test also waits for vLLM to start.
    for item in items:
        if item.path.is_relative_to(vllm.ROOT / "tests/real_engines"):
            item.add_marker(pytest.mark.timeout(vllm.START_TIMEOUT_S + 300))


@pytest.fixture(scope="session", autouse=True)
def loopback():
    if not other_interfaces():
        bring_up_loopback()


@pytest.fixture(scope="session")
def vllm_url(tmp_path_factory):
    """The vLLM at PANE_TEST_VLLM_URL (`python -m tests.real_engines.vllm --model tiny`), or a new one."""
    if url := os.environ.get("PANE_TEST_VLLM_URL"):
        yield url.rstrip("/").removesuffix("/v1")
    else:
        with vllm.running(tmp_path_factory.mktemp("vllm") / "vllm.log") as url:
            yield url


@pytest.fixture(scope="module")
def tap(vllm_url):
    with tapping(vllm_url) as tap:
        yield tap


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, tap):
    with Gateway(tmp_path_factory.mktemp("gateway"), [tap.url]) as gateway:
        yield gateway


@pytest.fixture
def session_id():
    return uuid.uuid4().hex
