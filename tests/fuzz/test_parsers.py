"""Seeded bytes, in any pieces, for the parsers that Pane wrote."""

import random

import pytest

from tests.fuzz.inputs import Inputs
from tests.fuzz.properties import PROPERTIES


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 10_000), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("name", PROPERTIES)
def test_the_property_holds(name, seeds):
    for seed in seeds:
        try:
            PROPERTIES[name](Inputs(random.Random(seed).randbytes(1024)))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
