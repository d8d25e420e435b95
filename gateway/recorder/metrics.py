"""What the recorder counts."""

from collections.abc import Callable
from typing import get_args

from probes.metrics import Metrics
from storage.retention import Rule
from storage.rows import Turn
from storage.vocabulary import BreakKind, Status, cause_of

_DISK_WAITS_S = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 30)


class RecorderMetrics(Metrics):
    def __init__(self, tree_bytes: Callable[[], int]) -> None:
        super().__init__()
        turns = self.counter("pane_turns_total", "Recorded turns by status.", "status")
        tokens = self.counter("pane_tokens_total", "Recorded tokens: prompt or completion.", "kind")
        self._turns = {status: turns.labels(status) for status in get_args(Status)}
        self._prompt_tokens, self._completion_tokens = tokens.labels("prompt"), tokens.labels("completion")
        self._cached = self.counter("pane_cached_tokens_total", "Prompt tokens that hit a worker's cache.")
        self._packed = self.counter("pane_packed_tokens_total", "Tokens that turns add to packed samples.")
        self._unpacked = self.counter("pane_unpacked_tokens_total", "Tokens in the same turns, one by one.")
        self._bridged = self.counter("pane_bridged_turns_total", "Turns that ran on exact prompt ids.")
        self._breaks = self.counter("pane_prefix_breaks_total", "Prefix breaks by kind.", "kind")
        self._untrainable = self.counter(
            "pane_untrainable_turns_total", "Untrainable turns by their first cause.", "cause"
        )
        self.set_aside = self.counter("pane_set_aside_total", "Exchanges that could not be read.")
        self.checkpoints = self.histogram("pane_checkpoint_seconds", "WAL checkpoints.", _DISK_WAITS_S)
        self.retired = self.counter("pane_retention_removed_total", "Sessions removed, by rule.", "rule")
        for rule in get_args(Rule):
            self.retired.labels(rule)
        self.gauge("pane_tree_cache_bytes", "Memory held by live sessions' trees.", tree_bytes)
        self.tree_reloads = self.counter(
            "pane_tree_reloads_total", "Trees that were evicted for lack of room and then needed again."
        )
        for kind in get_args(BreakKind):
            self._breaks.labels(kind)  # a rate needs the zero before the first break

    def count_turn(self, turn: Turn, extended: Turn | None) -> None:
        """`extended` is the turn whose sample this one joins, if it joins one."""
        self._turns[turn.status].inc()
        self._completion_tokens.inc(turn.completion_tokens)
        if turn.choice == 0 or turn.route == "completions":
            self._prompt_tokens.inc(turn.prompt_tokens)
            self._cached.inc(max(0, turn.cached_tokens or 0) if turn.choice == 0 else 0)
        if turn.bridged:
            self._bridged.inc()
        if turn.problems:
            self.count_untrainable(turn.problems[0])
        else:
            self._unpacked.inc(turn.total_tokens)
            self._packed.inc(turn.total_tokens - (extended.total_tokens if extended else 0))

    def count_untrainable(self, problem: str) -> None:
        self._untrainable.labels(cause_of(problem)).inc()

    def count_break(self, kind: BreakKind) -> None:
        self._breaks.labels(kind).inc()
