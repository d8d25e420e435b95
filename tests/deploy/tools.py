"""The programs that scripts/install-deploy-tools.sh installs."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
BIN = ROOT / ".cache/deploy/bin"


def clean_environment():
    """Keeps pip's settings, and nothing that could lead back to this checkout."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("PANE_", "PYTHON", "VIRTUAL_ENV"))}


def run(*command, **options):
    options = {"env": clean_environment()} | options
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout
