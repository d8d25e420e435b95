"""Lining up routed experts, sampling masks, top logprobs and media with a sample's tokens.

A token's row of experts is made by the forward pass that predicts the next token. So the row of position i
comes from the turn that first held token i + 1:

    turn 1   a b C            rows for   a b
    turn 2   a b c d E        rows for       c d
    sample   a b C d E        from turn  1 1 2 2      E was never fed to the model

A shared prefix thus has the routing of the weights that first computed it, and the row that predicts a trained
token is of that token's own turn. In a tree, several tokens can follow one position, which has room for one
row: that of the earliest turn that sampled a next token there.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.columns import NO_VERSION, SampleMedia
from gateway.training.sample import Layout, Run, Sample, TokenSource
from storage.rows import Media, Turn
from storage.vocabulary import Note, Signal

NO_EXPERT = -1  # in a tree, the row of a leaf's last token


class _Incomplete(Exception):
    """Some trained turn lacks the signal, or has it in another shape than the others."""


class _Places:
    """Where in the sample each token of a trained turn stands."""

    def __init__(self, layout: Layout) -> None:
        self._segments = layout.segments or []
        self._starts = np.array([segment.start for segment in self._segments])
        self._ends = {run.turn.trace_id: run.position + run.end - run.first for run in layout.runs}

    def of(self, turn: Turn) -> NDArray[np.int64]:
        end = self._ends[turn.trace_id]
        if not self._segments:
            return np.arange(end)
        segment = self._segments[int(np.searchsorted(self._starts, end)) - 1]
        pieces = [np.arange(segment.start, end)]
        while segment.parent >= 0:
            segment = self._segments[segment.parent]
            pieces.append(np.arange(segment.start, segment.end))
        return np.concatenate(pieces[::-1])


def add_signals(
    sample: Sample, trained: list[Turn], layout: Layout, runs: list[Run], source: TokenSource
) -> None:
    """Fills in each signal that all trained turns have. `runs` are the layout's runs without the forced tokens."""
    fillers: dict[Signal, Callable[[], None]] = {
        "routed_experts": lambda: _add_experts(sample, trained, _Places(layout), source),
        "sampling_mask": lambda: _add_masks(sample, runs, source),
        "top_logprobs": lambda: _add_top(sample, runs, source),
    }
    for name in {name for turn in trained for name in turn.signals}:
        try:
            if not all(name in turn.signals for turn in trained):
                raise _Incomplete
            fillers[name]()
        except _Incomplete:
            sample.notes = sorted({*sample.notes, Note.SIGNAL_PARTIAL.value})


def _add_experts(sample: Sample, trained: list[Turn], places: _Places, source: TokenSource) -> None:
    """First chooses the turn that supplies each row, by the rule at the top of this file. Then copies the rows."""
    count = len(sample.token_ids) - 1
    owners = np.full(count, -1)  # for each row, an index into `trained`
    predicts_trained = np.zeros(count, np.bool_)
    for index, turn in enumerate(trained):
        fed = places.of(turn)[:-1]
        predicting = fed[max(0, turn.prompt_tokens - 1) :]
        owners[fed[owners[fed] < 0]] = index
        owners[predicting[~predicts_trained[predicting]]] = index
        predicts_trained[predicting] = True
    shape = _present(source.signals(trained[0]).routed_experts).shape[1:]
    experts, versions = np.full((count, *shape), NO_EXPERT, np.int16), np.full(count, NO_VERSION, np.int64)
    for index, turn in enumerate(trained):
        fed = places.of(turn)[:-1]
        owned = np.flatnonzero(owners[fed] == index)
        while len(owned):  # a turn stores only its last rows, and the earlier ones are with its bases
            rows = _present(source.signals(turn).routed_experts)
            if rows.shape[1:] != shape:
                raise _Incomplete
            owned, held = np.split(owned, [np.searchsorted(owned, turn.experts_start)])
            experts[fed[held]] = rows[held - turn.experts_start]
            versions[fed[held]] = _row_versions(turn, held)
            if len(owned):
                turn = source.turns[turn.experts_base_id or ""]
    sample.routed_experts, sample.routing_versions = experts, versions


def _row_versions(turn: Turn, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """The weight version behind each row. Rows of the prompt have the version of the first sampled token."""
    predicted = np.maximum(positions + 1 - turn.prompt_tokens, 0)  # counted from the completion's start
    versions = np.full(len(positions), turn.oldest_version, np.int64)
    for span in turn.version_spans:
        versions[(span.start <= predicted) & (predicted < span.end)] = span.version
    return versions


def _add_top(sample: Sample, runs: list[Run], source: TokenSource) -> None:
    ids = [_present(source.signals(run.turn).top_token_ids)[run.first : run.end] for run in runs]
    if len({each.shape[1] for each in ids}) > 1:
        raise _Incomplete
    sample.top_token_ids = np.concatenate(ids)
    sample.top_logprobs = np.concatenate(
        [_present(source.signals(run.turn).top_logprobs)[run.first : run.end] for run in runs]
    )


def _add_masks(sample: Sample, runs: list[Run], source: TokenSource) -> None:
    ids, sizes = [], [np.zeros(1, np.int32)]
    for turn, _, first, end in runs:
        signals = source.signals(turn)
        own = _present(signals.mask_sizes)
        ids.append(_present(signals.mask_ids)[own[:first].sum() : own[:end].sum()])
        sizes.append(own[first:end])
    sample.sampling_mask_ids = np.concatenate(ids)
    sample.sampling_mask_offsets = np.concatenate(sizes).cumsum(dtype=np.int64)


def _present(array: NDArray[Any] | None) -> NDArray[Any]:
    if array is None:
        raise ValueError("a turn lacks a signal that it lists; run `pane db check`")
    return array


def media_of(trained: list[Turn], layout: Layout, turns: Mapping[str, Turn]) -> list[SampleMedia]:
    """In the order of the sample's tokens. In a tree, media that branches share are listed once."""
    if not any(turn.new_media or turn.media_base_id for turn in trained):
        return []
    places = _Places(layout)
    found: dict[tuple[int, str | None, int | None], SampleMedia] = {}
    for turn in trained if layout.segments else trained[-1:]:
        positions = places.of(turn)
        for number, media in enumerate(_media_in(turn, turns)):
            offset = None if media.offset is None else int(positions[media.offset])
            found[number, media.sha256, offset] = SampleMedia(
                sha256=media.sha256, mime=media.mime, offset=offset, length=media.length
            )
    if any(media["offset"] is None for media in found.values()):
        return list(found.values())
    return sorted(found.values(), key=lambda media: media["offset"] or 0)


def _media_in(turn: Turn, turns: Mapping[str, Turn]) -> Iterator[Media]:
    chain = [turn]
    while base_id := chain[-1].media_base_id:
        chain.append(turns[base_id])
    return (media for step in reversed(chain) for media in step.new_media)
