"""Peak memory of a gateway's processes."""

import contextlib
import re
from pathlib import Path

import psutil


def peak_mib(gateway):
    """The highest resident size that any one of its living processes has had, helper processes included."""
    statuses = ""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(gateway.process.pid).children(recursive=True):
            with contextlib.suppress(OSError):  # it has just ended
                statuses += Path(f"/proc/{child.pid}/status").read_text()
    return max(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses)), default=0) >> 10
