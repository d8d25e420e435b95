"""Getting samples from one gateway: as Arrow where both sides can, else as JSON."""

import json
from collections import Counter
from importlib.util import find_spec
from typing import Any

import msgspec

from gateway.client.connection import Call, Steps, decoding
from gateway.client.errors import PaneError
from gateway.client.sample import SampleOptions, Samples, sample_from
from gateway.client.sessions import batches, path_of

_Part = tuple[str, dict[str, int], list[dict[str, Any]]]  # a session's id, what it left out, and its rows


def fetch(session_ids: list[str], options: SampleOptions) -> Steps[Samples]:
    if unknown := sorted(options.keys() - SampleOptions.__annotations__.keys()):
        raise TypeError(f"samples() has no option {', '.join(unknown)}.")
    given = {name: value for name, value in options.items() if value is not None}
    samples = yield from _as_either(session_ids, given)
    sampled = {sample.session_id for sample in samples}
    samples.empty_sessions = [session_id for session_id in session_ids if session_id not in sampled]
    return samples


def _as_either(session_ids: list[str], given: dict[str, Any]) -> Steps[Samples]:
    if len(session_ids) > 1 and find_spec("pyarrow"):
        try:
            return (yield from _as_arrow(session_ids, given))
        except PaneError as error:
            if error.code != "arrow_missing":
                raise
    return (yield from _as_json(session_ids, given))


def _as_json(session_ids: list[str], options: dict[str, Any]) -> Steps[Samples]:
    samples, left_out = Samples(), Counter[str]()
    for session_id in session_ids:
        reply = yield Call(path_of(session_id, "samples"), query=options)
        with decoding("samples"):
            samples.extend(map(sample_from, msgspec.json.decode(reply.content)))
            left_out += json.loads(reply.headers["x-pane-left-out"])
    return Samples(samples, left_out)


def _as_arrow(session_ids: list[str], options: dict[str, Any]) -> Steps[Samples]:
    samples, left_out = Samples(), Counter[str]()
    for batch in batches(session_ids):
        for _, counts, rows in (yield from _stream(batch, options)):
            with decoding("samples"):
                samples.extend(map(sample_from, rows))
                left_out += Counter(counts)
    return Samples(samples, left_out)


def _stream(session_ids: list[str], options: dict[str, Any]) -> Steps[list[_Part]]:
    from gateway.client.arrow import ArrowReader

    reader = ArrowReader()
    parts: list[_Part] = []

    def take(chunk: bytes) -> None:
        with decoding("samples"):
            parts.extend(reader.feed(chunk))

    yield Call("/samples", {"session_ids": session_ids, **options}, sink=take)
    with decoding("samples"):
        reader.close()
    if [session_id for session_id, _, _ in parts] != session_ids:
        raise PaneError("The gateway's stream does not hold the sessions that were asked for.")
    return parts
