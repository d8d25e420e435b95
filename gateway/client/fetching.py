"""Getting samples from each session's shard: as Arrow where both sides can, else as JSON."""

import hashlib
import json
import warnings
from collections import Counter
from importlib.util import find_spec
from typing import Any

import msgspec

from gateway.client.arrow import ArrowReader, SessionRows
from gateway.client.connection import HttpRequest, Steps, decoding
from gateway.client.errors import PaneError, PaneWarning
from gateway.client.sample import Sample, SampleOptions, Samples, sample_from
from gateway.client.sessions import batches
from gateway.client.shards import Shards, ask_all, session_url


def given_options(options: SampleOptions) -> dict[str, Any]:
    """The options that were given, in the form that the gateway takes."""
    if unknown := sorted(options.keys() - SampleOptions.__annotations__.keys()):
        raise TypeError(f"samples() has no option {', '.join(unknown)}.")
    given = {name: value for name, value in options.items() if value is not None}
    if (notes := options.get("exclude_notes")) is not None and not isinstance(notes, str):
        given["exclude_notes"] = ",".join(notes)
    return given


def fetch(shards: Shards, session_ids: list[str], options: SampleOptions) -> Steps[Samples]:
    given = given_options(options)
    homes = yield from shards.find(session_ids)
    parts = yield from ask_all(
        dict.fromkeys(homes.values()),
        lambda url: _from_shard(url, [each for each in session_ids if homes[each] == url], given),
        "Some of the samples cannot be fetched.",
    )
    order = {session_id: place for place, session_id in enumerate(session_ids)}
    samples = Samples(
        sorted((sample for part in parts.values() for sample in part), key=lambda one: order[one.session_id]),
        sum((Counter(part.left_out) for part in parts.values()), Counter[str]()),
    )
    sampled = {sample.session_id for sample in samples}
    samples.empty_sessions = [session_id for session_id in session_ids if session_id not in sampled]
    # A session may be empty because its harness called another shard. Looking it up afresh raises in that case.
    for session_id in samples.empty_sessions:
        shards.forget(session_id)
    homes = yield from shards.find(samples.empty_sessions)
    samples.rewards = dict.fromkeys(session_ids) | {sample.session_id: sample.reward for sample in samples}
    for session_id, url in homes.items():
        reply = yield HttpRequest(session_url(url, session_id))
        with decoding("a session"):
            samples.rewards[session_id] = json.loads(reply.content)["reward"]
    _warn_of_several_models(samples)
    return samples


def media(shards: Shards, sample: Sample) -> Steps[list[bytes]]:
    hashes = []
    for number, part in enumerate(sample.media):
        if part["sha256"] is None:
            raise PaneError(
                f"Pane does not have the bytes of media[{number}] ({part['mime']}) of sample {sample.sample_id}. "
                "It keeps images that are sent inline, and never fetches a URL. "
                "Leave such turns out with exclude_notes='media_not_stored'.",
                "media_not_found",
            )
        hashes.append(part["sha256"])
    if not hashes:
        return []
    home = yield from shards.home_of(sample.session_id)
    images: dict[str, bytes] = {}
    for sha256 in dict.fromkeys(hashes):
        images[sha256] = (yield HttpRequest(f"{home}/media/{sha256}")).content
        if hashlib.sha256(images[sha256]).hexdigest() != sha256:
            raise PaneError(f"The bytes that {home} sent for the image {sha256} have another hash.")
    return [images[sha256] for sha256 in hashes]


def _warn_of_several_models(samples: Samples) -> None:
    models: dict[str, set[str]] = {}
    for sample in samples:
        if sample.model is not None and not sample.in_policy:
            models.setdefault(sample.session_id, set()).add(sample.model)
    if mixed := {model for names in models.values() if len(names) > 1 for model in names}:
        # The message names no session, so that Python shows it once and not at every step.
        message = (
            f"A session has samples of several models ({', '.join(sorted(mixed))}), each with the session's reward. "
            "Name what is trained with --policy or session(policy=...), or filter by sample.model."
        )
        warnings.warn(message, PaneWarning, stacklevel=1)


def _from_shard(url: str, session_ids: list[str], given: dict[str, Any]) -> Steps[Samples]:
    if find_spec("pyarrow"):
        try:
            return (yield from _as_arrow(url, session_ids, given))
        except PaneError as error:
            if error.code != "arrow_missing":
                raise
    return (yield from _as_json(url, session_ids, given))


def _as_json(url: str, session_ids: list[str], options: dict[str, Any]) -> Steps[Samples]:
    samples, left_out = Samples(), Counter[str]()
    for session_id in session_ids:
        reply = yield HttpRequest(f"{session_url(url, session_id)}/samples", query=options)
        with decoding("samples"):
            samples.extend(map(sample_from, msgspec.json.decode(reply.content, type=list[dict[str, Any]])))
            left_out += json.loads(reply.headers["x-pane-left-out"])
    return Samples(samples, left_out)


def _as_arrow(url: str, session_ids: list[str], options: dict[str, Any]) -> Steps[Samples]:
    samples, left_out = Samples(), Counter[str]()
    for batch in batches(session_ids):
        for _, counts, rows in (yield from _stream(url, batch, options)):
            with decoding("samples"):
                samples.extend(map(sample_from, rows))
                left_out += Counter(counts)
    return Samples(samples, left_out)


def _stream(url: str, session_ids: list[str], options: dict[str, Any]) -> Steps[list[SessionRows]]:
    reader = ArrowReader()
    parts: list[SessionRows] = []

    def take(chunk: bytes) -> None:
        with decoding("samples"):
            parts.extend(reader.feed(chunk))

    yield HttpRequest(f"{url}/samples", {"session_ids": session_ids, **options}, sink=take)
    with decoding("samples"):
        reader.close()
    if [session_id for session_id, _, _ in parts] != session_ids:
        raise PaneError("The gateway's stream does not hold the sessions that were asked for.")
    return parts
