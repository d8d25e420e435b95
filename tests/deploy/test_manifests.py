"""The Compose and Kubernetes files, read by their own tools and held against Pane's settings."""

import argparse
import json
import os
import re
import subprocess

import pytest
import yaml

from gateway.runtime.settings import Settings, add_flags, load_settings
from tests.deploy.manifests import pane_container, workloads
from tests.deploy.tools import BIN, DEPLOY, ROOT, clean_environment, run

COMPOSE = [BIN / "docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format", "json"]
STOP_MARGIN_S = 6  # how long past shutdown_timeout_s the supervisor waits for its processes


def settings_of(variables):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return load_settings(parser.parse_args([]), variables)


def variables_of(container):
    """As the kubelet gives them to the first pod of a set in the namespace `rl`."""
    fields, variables = {"metadata.name": "pane-0", "metadata.namespace": "rl"}, {}
    for variable in container["env"]:
        field = variable.get("valueFrom", {}).get("fieldRef")
        value = fields[field["fieldPath"]] if field else variable.get("value", "a-secret")
        variables[variable["name"]] = re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], value)
    return variables


def resources_of(text):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text)}


@pytest.fixture(scope="module")
def rendered():
    return run(BIN / "kustomize", "build", DEPLOY)


@pytest.fixture(scope="module")
def with_front():
    return run(BIN / "kustomize", "build", DEPLOY / "kubernetes")


def test_each_variable_is_a_setting():
    files = [
        ROOT / "Dockerfile",
        ROOT / "docs/deployment.md",
        ROOT / "docs/monitoring.md",
        ROOT / "docs/operations.md",
        ROOT / "docs/shards.md",
        ROOT / "docs/reference/shards.md",
        *DEPLOY.rglob("*.y*ml"),
    ]
    used = {name for path in files for name in re.findall(r"\bPANE_(\w+)", path.read_text())}
    assert used - {name.upper() for name in Settings.__struct_fields__} == {
        "URL",
        "FRONT_URL",
    }  # the client's


def test_compose_reads_its_file():
    keys = {"PANE_ADMIN_KEY": "a-secret", "GRAFANA_PASSWORD": "another"}
    services = json.loads(run(*COMPOSE, env=clean_environment() | keys))["services"]
    settings = settings_of(services["pane"]["environment"])
    assert settings.admin_key == "a-secret"
    assert f"--logprobs-mode={settings.logprobs_mode}" in services["vllm"]["command"]
    assert (
        int(services["pane"]["stop_grace_period"].removesuffix("s"))
        > settings.shutdown_timeout_s + STOP_MARGIN_S
    )
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or (DEPLOY / volume["source"]).is_file()


def test_compose_asks_for_the_admin_key():
    env = clean_environment() | {"GRAFANA_PASSWORD": "another"}
    done = subprocess.run(COMPOSE, env=env, capture_output=True, text=True)
    assert done.returncode != 0
    assert "PANE_ADMIN_KEY" in done.stderr


def test_the_manifests_fit_the_kubernetes_schemas(rendered, with_front, tmp_path):
    validate = [BIN / "kubernetes-validate", "--strict"]
    (tmp_path / "all.yaml").write_text(f"{rendered}---\n{with_front}")
    run(*validate, tmp_path / "all.yaml", DEPLOY / "kubernetes/sidecar.yaml")
    (tmp_path / "typo.yaml").write_text(rendered.replace("livenessProbe", "livelinessProbe"))
    assert subprocess.run([*validate, tmp_path / "typo.yaml"], capture_output=True).returncode != 0


@pytest.mark.parametrize("workload", workloads(), ids=lambda workload: workload["metadata"]["name"])
def test_a_pod_suits_its_settings(workload):
    pod = workload["spec"]["template"]["spec"]
    settings = settings_of(variables_of(pane_container(workload)))
    assert settings.admin_key and (settings.workers or settings.join)
    assert settings.kv_share == 1
    assert pod["terminationGracePeriodSeconds"] > settings.shutdown_timeout_s + STOP_MARGIN_S
    assert pod["enableServiceLinks"] is False


def test_shards_and_their_front_reach_each_other_while_either_is_unhealthy(with_front):
    resources = resources_of(with_front)
    front, shards = (resources["StatefulSet", name] for name in ("pane-front", "pane"))
    assert settings_of(variables_of(pane_container(front))).role == "front"
    assert front["spec"]["replicas"] == 1 and front["spec"]["volumeClaimTemplates"]
    assert "httpGet" not in json.dumps(front)

    def address_of(workload):
        service = resources["Service", workload["spec"]["serviceName"]]
        assert service["spec"]["selector"] == workload["spec"]["template"]["metadata"]["labels"]
        [port] = service["spec"]["ports"]
        assert port["port"] == pane_container(workload)["ports"][0]["containerPort"]
        return service["metadata"]["name"], port["port"]

    settings = settings_of(variables_of(pane_container(shards)))
    assert settings.join == "http://{}:{}".format(*address_of(front))
    assert settings.shard_url == "http://pane-0.{}.rl.svc:{}".format(*address_of(shards))
    names = resources["Service", shards["spec"]["serviceName"]]["spec"]
    assert names["clusterIP"] == "None" and names["publishNotReadyAddresses"]


def test_shards_behind_nginx_join_no_front_and_split_the_cache(rendered):
    shards = resources_of(rendered)["StatefulSet", "pane"]
    settings = settings_of(variables_of(pane_container(shards)))
    assert settings.admin_key and settings.workers and not (settings.join or settings.shard_url)
    assert settings.kv_share == pytest.approx(1 / shards["spec"]["replicas"], rel=0.01)


def test_nginx_gets_one_service_for_each_shard(rendered, tmp_path):
    kinds = {}
    for resource in yaml.safe_load_all(rendered):
        kinds.setdefault(resource["kind"], []).append(resource)
    (tmp_path / "given.conf").write_text(kinds["ConfigMap"][0]["data"]["nginx.conf"])
    [container] = kinds["Deployment"][0]["spec"]["template"]["spec"]["containers"]
    *shell, script = container["command"]
    writing, starting = script.replace("/config/nginx.conf", "given.conf").split("exec ")
    env = {"PATH": f"{BIN}:/usr/bin:/bin"} | variables_of(container)
    run(*shell, writing, cwd=tmp_path, env=env)

    config = (tmp_path / "nginx.conf").read_text()
    shards = [f"pane-{index}" for index in range(kinds["StatefulSet"][0]["spec"]["replicas"])]
    assert re.findall(r"^\s*server (\S+) max_fails=0;", config, re.MULTILINE) == [
        f"{shard}:8090" for shard in shards
    ]
    selectors = {service["metadata"]["name"]: service["spec"]["selector"] for service in kinds["Service"]}
    for shard in shards:
        assert selectors[shard] == {"statefulset.kubernetes.io/pod-name": shard}

    # The Services' names resolve only in a cluster.
    config = re.sub(r"server pane-\d+:", "server 127.0.0.1:", config)
    config, listeners = re.subn(r"listen 8080\b", "listen unix:socket", config)
    assert listeners == 1
    if os.getuid() == 0:  # unlike in the pod, nginx then wants a user for its workers
        config += "user nobody nogroup;"
    (tmp_path / "nginx.conf").write_text(config)
    run(*shell, f"{starting.strip()} -t", cwd=tmp_path, env=env)
