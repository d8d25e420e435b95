"""Integers in requests, bounded so that SQLite and every reader of JSON hold them exactly."""

from typing import Annotated

from msgspec import Meta

_EXACT_BELOW = 1 << 53

Natural = Annotated[int, Meta(ge=0, lt=_EXACT_BELOW)]
Positive = Annotated[int, Meta(ge=1, lt=_EXACT_BELOW)]
