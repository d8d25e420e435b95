"""The Kubernetes manifests that run Pane."""

import yaml

from tests.deploy.tools import DEPLOY


def workloads():
    return [
        next(yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text()))
        for name in ("front", "shards", "sidecar")
    ]


def pane_container(workload):
    pod = workload["spec"]["template"]["spec"]
    [container] = [
        each for each in pod["containers"] + pod.get("initContainers", []) if each["name"] == "pane"
    ]
    return container


def pane_containers():
    return [pane_container(workload) for workload in workloads()]
