"""The Python examples of the manual."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Example(NamedTuple):
    page: str
    heading: str
    code: str


def examples():
    """The tutorial's blocks are one script."""
    blocks = list(_blocks())
    yield from (each for each in blocks if each.page != "tutorial.md")
    yield Example(
        "tutorial.md", "whole", "\n".join(each.code for each in blocks if each.page == "tutorial.md")
    )


def _blocks():
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))):
        heading = ""
        for found in re.finditer(
            r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
        ):
            heading = found[1] or heading
            if found[2] == "python":
                yield Example(page.name, heading, found[3])
