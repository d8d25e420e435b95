"""Today's code offers all that the release offered, and demands no more."""

import json

import pytest

from tests.released import release
from tests.released.surface import PINNED, surface_of

RELEASED = json.loads(PINNED.read_text())


def breaks(released, today):
    """Things and facts may be added. A fact that begins with "requires" is a demand, and may only be dropped."""
    found = []
    for name, facts in released.items():
        if name not in today:
            found.append(f"{name}: is gone")
            continue
        for fact in sorted(set(facts) ^ set(today[name])):
            if fact.startswith("requires ") and fact not in facts:
                found.append(f"{name}: {fact}, unlike the release")
            elif not fact.startswith("requires ") and fact in facts:
                found.append(f"{name}: lost '{fact}'")
    return found


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return surface_of(release.ROOT, tmp_path_factory.mktemp("surface"))


@pytest.mark.parametrize("part", RELEASED)
def test_nothing_released_is_taken_away(today, part):
    assert breaks(RELEASED[part], today[part]) == []


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ({"f": ["requires a", "b defaults to 1", "c defaults to 2"], "g": ["requires a"]}, []),
        ({"f": ["a defaults to 0", "b defaults to 1"]}, []),
        ({}, ["f: is gone"]),
        ({"f": ["requires a", "b defaults to 2"]}, ["f: lost 'b defaults to 1'"]),
        ({"f": ["requires a", "b defaults to 1", "requires c"]}, ["f: requires c, unlike the release"]),
    ],
)
def test_what_counts_as_a_break(changed, expected):
    assert breaks({"f": ["requires a", "b defaults to 1"]}, changed) == expected
