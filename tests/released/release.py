"""The released code, taken from the repository's history."""

import subprocess
from pathlib import Path

from tests.support.gateway import Gateway

COMMIT = "1cf76ec"
ROOT = Path(__file__).parents[2]


def is_in_history():
    found = subprocess.run(["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"], cwd=ROOT, capture_output=True)
    return found.returncode == 0


def extract(folder):
    command = ["git", "archive", COMMIT, "gateway", "storage", "probes"]
    archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def gateway_from(tree, folder, worker_url, *flags, **env):
    """A gateway that runs the code in `tree`."""
    return Gateway(folder, [worker_url], *flags, env={"PYTHONPATH": str(tree), **env})
