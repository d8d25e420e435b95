"""Bounds on the values in requests."""

from typing import Annotated

from msgspec import Meta

MAX_IDS = 10_000  # in one request
_EXACT_BELOW = 1 << 53  # SQLite and every reader of JSON hold smaller integers exactly

Natural = Annotated[int, Meta(ge=0, lt=_EXACT_BELOW)]
Positive = Annotated[int, Meta(ge=1, lt=_EXACT_BELOW)]
