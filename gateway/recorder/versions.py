"""Which weights sampled a turn's tokens.

Pane knows the worker's version when the turn began, and whether it changed meanwhile. Some replies also say what the
engine called its weights for each run of tokens:

    began at   changed to   the reply's labels        the turn
    3          -            none, or "3" throughout   version 3
    3          4            "3" to token 9, then "4"  spans, if the change went through a freeze
    3          4            none                      mixed
    3          -            "step-80"                 mixed: somebody has changed the weights unannounced
"""

from gateway.engines.reply import Choice, version_in
from gateway.ipc.calls import AttemptFacts
from storage.rows import Turn, VersionSpan
from storage.vocabulary import Problem


def judge_versions(turn: Turn, attempt: AttemptFacts, choice: Choice | None, *, answered: bool) -> None:
    if changed_to := _unknown_change(turn, attempt, choice, answered):
        turn.problems.append(mixed_versions(turn, changed_to))
    if attempt.earlier_spans and choice:
        _add_earlier_spans(turn, attempt, len(choice.token_ids))


def _add_earlier_spans(turn: Turn, attempt: AttemptFacts, length: int) -> None:
    """So far the turn's versions describe only the tokens since its last cut."""
    cut, last_version = attempt.earlier_spans[-1][1], turn.weight_version or 0
    ends = [(span.version, cut + span.end) for span in turn.version_spans] or [(last_version, length)]
    spans: list[VersionSpan] = []
    for version, end in (*attempt.earlier_spans, *ends):
        if spans and spans[-1].version == version:
            spans[-1].end = end
        else:
            spans.append(VersionSpan(version, spans[-1].end if spans else 0, end))
    turn.weight_version, turn.labelled = spans[0].version, False
    if len(spans) > 1 and turn.final_version is None:
        turn.final_version = spans[-1].version
    turn.version_spans = spans if len(spans) > 1 and not Problem.MIXED_VERSIONS.among(turn.problems) else []


def mixed_versions(turn: Turn, changed_to: str) -> str:
    return Problem.MIXED_VERSIONS.because(f"from {turn.weight_version} to {changed_to}")


def _unknown_change(turn: Turn, attempt: AttemptFacts, choice: Choice | None, answered: bool) -> str | None:
    """Sets the turn's spans where they are proved. Otherwise says what the weights changed to, if they did."""
    if attempt.ended_frozen and answered:
        return "unknown, as the engine ran on during a pause"
    if attempt.unannounced:
        return f"unknown, as {attempt.unannounced}"
    labels = {span.label for span in choice.label_spans} if choice else set()
    versions = _versions_by_label(attempt, labels)
    spans = (
        _spans_of(choice, versions, attempt.earlier_spans[-1][1] if attempt.earlier_spans else 0)
        if choice
        else []
    )
    if attempt.versions_from_labels and spans:
        turn.labelled, turn.weight_version = True, spans[0].version
        has_changed = len({span.version for span in spans}) > 1
        turn.final_version, turn.version_spans = (spans[-1].version, spans) if has_changed else (None, [])
        return None
    if attempt.final_version is None:
        is_checked = attempt.label is not None or len(labels) > 1
        if is_checked and any(versions.get(label) != attempt.weight_version for label in labels):
            return "unknown, as the engine reports a change"
        turn.labelled = bool(spans)
        return None
    # The change must have gone through a freeze, or the engine's labels say nothing of it.
    if spans and {attempt.weight_version, attempt.final_version} <= set(attempt.version_labels.values()):
        turn.labelled, turn.version_spans = True, spans
        return None
    return str(attempt.final_version)


def _versions_by_label(attempt: AttemptFacts, labels: set[str]) -> dict[str, int | None]:
    versions: dict[str, int | None] = dict.fromkeys(
        filter(None, (attempt.label, str(attempt.weight_version))), attempt.weight_version
    )
    if attempt.versions_from_labels:
        versions |= {label: version for label in labels if (version := version_in(label)) is not None}
    return versions | attempt.version_labels


def _spans_of(choice: Choice, versions: dict[str, int | None], cut: int) -> list[VersionSpan]:
    """None unless they cover every token since the `cut`, and each label stands for one version."""
    spans, position = [], 0
    for label, start, end in choice.label_spans:
        version = versions.get(label)
        if version is None or start != position or end < position:
            return []
        spans.append(VersionSpan(version, position, end))
        position = end
    return spans if position == len(choice.token_ids) - cut else []
