import os
import uuid
from typing import NamedTuple

import pytest

from tests.real_engines import sglang, vllm
from tests.real_engines.tap import tapping
from tests.support.gateway import Gateway
from tests.support.loopback import bring_up_loopback, other_interfaces


class RealEngine(NamedTuple):
    name: str
    url: str


def pytest_configure(config):
    config.addinivalue_line("markers", "both_engines: runs against vLLM and SGLang; the rest get vLLM")
    config.addinivalue_line("markers", "only_on(engine): narrows both_engines to one")
    config.addinivalue_line("markers", "signals: needs a slow server of its own; `make test-signals` runs it")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_engines") and "real_engine" in metafunc.fixturenames:
        metafunc.parametrize("real_engine", ["vllm", "sglang"], indirect=True, scope="module")


def applies(item):
    only_on = item.get_closest_marker("only_on")
    return not only_on or only_on.args[0] == item.callspec.params["real_engine"]


def pytest_collection_modifyitems(items):
    # Dropped only now, because pytest groups tests by a parameter's place in its list.
    items[:] = filter(applies, items)
    # The first test also waits for its engine to start.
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


@pytest.fixture(scope="session")
def sglang_url(tmp_path_factory):
    """The SGLang at PANE_TEST_SGLANG_URL (`python -m tests.real_engines.sglang --model tiny`), or a new one."""
    if url := os.environ.get("PANE_TEST_SGLANG_URL"):
        yield url.rstrip("/").removesuffix("/v1")
    else:
        with sglang.running(tmp_path_factory.mktemp("sglang") / "sglang.log") as url:
            yield url


@pytest.fixture(scope="module")
def own_vllm_url(request, tmp_path_factory):
    """A vLLM with the module's SERVED model: the one at PANE_TEST_<SERVED>_URL, or a new one."""
    name = request.module.SERVED
    if url := os.environ.get(f"PANE_TEST_{name.upper()}_URL"):
        yield url
    else:
        with vllm.running(tmp_path_factory.mktemp(name) / "vllm.log", vllm.ALL_MODELS[name]) as url:
            yield url


@pytest.fixture(scope="module")
def real_engine(request):
    name = getattr(request, "param", "vllm")
    return RealEngine(name, request.getfixturevalue(f"{name}_url"))


@pytest.fixture(scope="module")
def tap(real_engine):
    with tapping(real_engine.url) as tap:
        yield tap


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, tap):
    with Gateway(tmp_path_factory.mktemp("gateway"), [tap.url]) as gateway:
        yield gateway


@pytest.fixture
def session_id():
    return uuid.uuid4().hex
