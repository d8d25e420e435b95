"""Copied to a `sitecustomize.py` on a gateway's path: on SIGUSR1 a process does what the order file says."""

import ctypes
import gc
import os
import signal
import time
from pathlib import Path

ORDER = Path(os.environ["STALL_ORDER"])
PR_SET_DUMPABLE = 4


def guilty_sleep():
    prompt = "a secret " + "prompt"
    while ORDER.exists():
        time.sleep(0.05)
    return prompt


def guilty_c_call():
    """One read of a pipe, which ends when the test writes. A PyDLL keeps the GIL during its calls."""
    pipe = os.open(ORDER.with_name("pipe"), os.O_RDWR)
    ctypes.PyDLL(None).read(pipe, ctypes.create_string_buffer(1), 1)
    os.close(pipe)


def untraceable_c_call():
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    guilty_c_call()


def guilty_collection():
    cycles = [[] for _ in range(100_000)]
    while ORDER.exists():
        gc.collect()
    return cycles


def brief_work():
    until = time.thread_time() + 0.03
    while time.thread_time() < until:
        pass


signal.signal(signal.SIGUSR1, lambda *_: globals()[ORDER.read_text()]())
