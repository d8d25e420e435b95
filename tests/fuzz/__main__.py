"""Runs one property under atheris, which is installed by hand.

python -m tests.fuzz http_client -max_total_time=20 -len_control=0 -max_len=1024
"""

import sys

import atheris

with atheris.instrument_imports(include=["gateway", "storage", "tests"]):
    from tests.fuzz.inputs import Inputs
    from tests.fuzz.properties import PROPERTIES

check = PROPERTIES[sys.argv.pop(1)]
atheris.Setup(sys.argv, lambda data: check(Inputs(data)))
atheris.Fuzz()
