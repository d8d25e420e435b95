"""Installs the peers into throw-away environments under .cache/bench/."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from bench.errors import BenchError
from bench.processes import ROOT

CACHE = ROOT / ".cache" / "bench"


def python_program(package: str, version: str) -> Path:
    """The package's command of the same name."""
    home = CACHE / f"{package}-{version}"
    program = home / "bin" / package
    if not program.exists():
        python, requirement = str(home / "bin" / "python"), f"{package}=={version}"
        print(f"Installing {requirement} into {home}", file=sys.stderr)
        if importlib.util.find_spec("uv"):
            _run(sys.executable, "-m", "venv", "--clear", "--without-pip", str(home))
            _run(sys.executable, "-m", "uv", "pip", "install", "--python", python, requirement)
        else:
            _run(sys.executable, "-m", "venv", "--clear", str(home))
            _run(python, "-m", "pip", "install", requirement)
    return program


def nginx() -> Path:
    if found := shutil.which("nginx"):
        return Path(found)
    home = CACHE / "nginx"
    program = home / "sbin" / "nginx"
    if not program.exists():
        if not shutil.which("micromamba"):
            raise BenchError(
                "nginx is not on PATH, nor is micromamba, which could install it. "
                "Install either, or leave nginx out with --only."
            )
        print(f"Installing nginx into {home}", file=sys.stderr)
        _run(
            "micromamba", "create", "-y", "-p", str(home), "--override-channels", "-c", "conda-forge", "nginx"
        )
    return program


def _run(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchError(f"`{' '.join(command)}` failed:\n{done.stderr[-1500:]}")
