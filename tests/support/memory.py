"""Peak memory of a gateway's processes."""

import re
from pathlib import Path

import psutil


def peak_mib(gateway):
    """The highest resident size that any one of its living processes has had, helper processes included."""
    children = psutil.Process(gateway.process.pid).children(recursive=True)
    statuses = "".join(Path(f"/proc/{child.pid}/status").read_text() for child in children)
    return max(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses))) >> 10
