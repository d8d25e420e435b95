"""The scrape settings, the alerts and the dashboard, in a real Prometheus that watches a gateway or a front."""

import contextlib
import json
import re
import shutil
import subprocess

import httpx
import pytest
import yaml

from tests.deploy.tools import BIN, DEPLOY, ROOT, run
from tests.sessions.test_lineage import user
from tests.support.gateway import Gateway, eventually
from tests.support.metrics import Scrape

KEY = "an-admin-key"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
[ALERTS] = [group["rules"] for group in yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"]]


@pytest.fixture(scope="module", params=["gateway", "front"])
def role(request):
    return request.param


@pytest.fixture(scope="module")
def gateway(role, sim, tmp_path_factory):
    """After traffic that gives every metric a series."""
    with contextlib.ExitStack() as stack:

        def start(workers, flag):
            folder = tmp_path_factory.mktemp("gateway")
            return stack.enter_context(Gateway(folder, workers, flag, env={"PANE_ADMIN_KEY": KEY}))

        gateway = start([sim.url], f"--role={role}")
        serving = start([], f"--join={gateway.url}") if role == "front" else gateway
        eventually(lambda: gateway.http.get("/health").is_success)
        body = {"messages": [user("Find it")], "sim": {"fault": "floored_logprob"}}
        edited = [user("Find it " * 40), {"role": "assistant", "content": "Edited"}, user("Go on")]
        agent = {"authorization": "Bearer " + gateway.post("/sessions", session_id="s")["api_key"]}
        for request in ({"messages": [user("Find it " * 40)]}, body, {"messages": edited}):
            serving.http.post("/v1/chat/completions", json=request, headers=agent).raise_for_status()
        sample = gateway.samples("s")[0]
        wrong = {"sample_id": sample["sample_id"], "logprobs": [-30.0] * len(sample["token_ids"])}
        assert not gateway.post("/sessions/s/logprob_check", samples=[wrong])["ok"]
        yield gateway


@pytest.fixture(scope="module")
def prometheus(gateway, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "key").write_text(KEY)
    shutil.copy(DEPLOY / "alerts.yml", folder)
    config = (DEPLOY / "prometheus.yml").read_text().replace("15s", "500ms")
    config = config.replace("/run/secrets/pane_admin_key", "key").replace(
        "pane:8090", f"127.0.0.1:{gateway.port}"
    )
    (folder / "prometheus.yml").write_text(config)
    run(BIN / "promtool", "check", "config", "prometheus.yml", cwd=folder)
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    log_path = folder / "log"
    with (
        log_path.open("w") as log,
        subprocess.Popen([BIN / "prometheus", *flags], cwd=folder, stderr=log) as process,
    ):
        try:
            address = eventually(lambda: re.search(r"127\.0\.0\.1:[1-9]\d*", log_path.read_text()))[0]
            with httpx.Client(base_url=f"http://{address}", trust_env=False) as http:
                eventually(lambda: http.get("/-/ready").is_success)

                def query(text):
                    return (
                        http.get("/api/v1/query", params={"query": text})
                        .raise_for_status()
                        .json()["data"]["result"]
                    )

                eventually(lambda: query('sum_over_time(up{job="pane"}[1m]) >= 3'), timeout_s=40)
                yield query
        finally:
            process.terminate()


def test_the_alerts_fire_when_they_should():
    run(BIN / "promtool", "test", "rules", ROOT / "tests/deploy/alert_cases.yml")


def test_each_metric_and_label_that_is_named_exists(role, gateway):
    samples = Scrape(gateway).samples
    uses = [
        (alert["expr"], re.findall(r"\$labels\.(\w+)", alert["annotations"]["summary"])) for alert in ALERTS
    ]
    uses += [(target["expr"], re.findall(r"{{(\w+)}}", target["legendFormat"])) for target in TARGETS]
    uses += [(variable["query"], []) for variable in DASHBOARD["templating"]["list"]]
    absent = {"instance"} if role == "front" else {"instance", "shard"}
    for query, shown in uses:
        if role != "front" and "pane_shard_up" in query:
            continue
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        for name, matchers in re.findall(r"(pane_\w+)(?:{(.*?)})?", query):
            labels = {*shown, *grouped, *re.findall(r"(\w+)=", matchers)} - absent
            values = set(re.findall(r'(\w+)="(.*?)"', matchers))
            series = [sample.labels for sample in samples if sample.name == name]
            assert any(labels <= each.keys() and values <= each.items() for each in series), query


def test_each_panel_has_data(role, prometheus):
    queries = [re.sub(r"\$\w+", ".*", each["expr"].replace("$__rate_interval", "1m")) for each in TARGETS]
    empty = [query.partition("{")[0] for query in queries if not prometheus(query)]
    assert empty == ([] if role == "front" else ["pane_shard_up"])


def test_the_failed_check_raises_its_alert_and_nothing_critical_is_raised(prometheus):
    eventually(lambda: prometheus('ALERTS{alertname="PaneLogprobCheckFailed", alertstate="firing"}'))
    eventually(lambda: not prometheus('ALERTS{severity="critical"}'))
