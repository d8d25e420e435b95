"""What a request's keys mean for training on its turn, by the table of the engine that served it."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from gateway.engines.key_table import Effect, Key, KeyTable
from gateway.engines.request import Request
from storage.vocabulary import Note, Problem

MAX_NAMED_KEYS = 8
MAX_NAME_CHARS = 64

_UNREMARKABLE = (Effect.HARMLESS, Effect.SAMPLING, Effect.PROMPT)
_UNTRUE = "a raw logprob does not say how its token was chosen"
_NOTES = {
    Effect.CONSTRAINS: Note.CONSTRAINED.because(
        "its logprobs are those among the tokens that a grammar allowed"
    ),
    Effect.TILTS: Note.STEERED.because(_UNTRUE),
    Effect.FORCES: Note.FORCED_TOKENS.because("the engine may have put in tokens that Pane cannot find"),
    Effect.OVERRIDES_PROMPT: Note.PROMPT_OVERRIDDEN.because(
        "the model may not have seen this prompt as it was sent"
    ),
}
_PROBLEMS = {
    Effect.STEERS: Problem.STEERED.because(_UNTRUE),
    Effect.HIDES_MODEL: Problem.MODEL_UNKNOWN.because(
        "an adapter must be named as the `model`, and by itself"
    ),
}


class Remarks(NamedTuple):
    notes: list[str]
    problems: list[str]


def remarks_on(keys: KeyTable, request: Request, pinned: Collection[str], *, forced_known: bool) -> Remarks:
    """`forced_known`: the reply shows which tokens the engine forced, so those can be masked."""
    active: defaultdict[Effect, list[str]] = defaultdict(list)
    unknown = []
    for name in request.names:
        if (key := keys.get(name)) is None:
            unknown.append(name)
        elif _is_active(name, key, request):
            # A trainer that pins a key has chosen its effect, so it needs only to be told.
            chosen = key.effect is Effect.STEERS and name in pinned
            active[Effect.TILTS if chosen else key.effect].append(name)
    if forced_known:
        active.pop(Effect.FORCES, None)
    notes, problems = (
        [f"{remark} ({_listed(active[effect])})" for effect, remark in remarks.items() if effect in active]
        for remarks in (_NOTES, _PROBLEMS)
    )
    if unknown:
        notes.append(Note.UNKNOWN_KEY.because(_listed(unknown)))
    return Remarks(notes, problems)


def _is_active(name: str, key: Key, request: Request) -> bool:
    if key.effect in _UNREMARKABLE or request.options.get(name) in key.neutral:
        return False
    return key.when is None or key.when(request)


def _listed(names: list[str]) -> str:
    shown = ", ".join(name[:MAX_NAME_CHARS] for name in names[:MAX_NAMED_KEYS])
    return shown if len(names) <= MAX_NAMED_KEYS else f"{shown} and {len(names) - MAX_NAMED_KEYS} more"
