"""A benchmark's verdicts, and how they are printed."""

from typing import NamedTuple


class Check(NamedTuple):
    passed: bool
    text: str


def report(*checks: Check) -> bool:
    """Prints them, and says whether all passed."""
    for check in checks:
        print("pass " if check.passed else "FAIL ", check.text, flush=True)
    return all(check.passed for check in checks)
