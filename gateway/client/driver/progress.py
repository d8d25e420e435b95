"""One line on standard error that tells how the rollouts stand."""

import sys
import time

from gateway.client.driver.outcomes import Outcome

TERMINAL_INTERVAL_S = 0.1
LOG_INTERVAL_S = 30.0  # longer, since a log keeps every line


class Progress:
    def __init__(self, *, shown: bool) -> None:
        self._shown = shown
        self._reset()

    def _reset(self) -> None:
        self._begun = self._ended = self._failed = self._rewarded = 0
        self._reward_sum, self._shown_at = 0.0, time.monotonic()

    def begin(self) -> None:
        self._begun += 1

    def end(self, outcome: Outcome | None) -> None:
        self._ended += 1
        self._failed += outcome is None or outcome.error is not None
        if outcome and outcome.reward is not None:
            self._rewarded, self._reward_sum = self._rewarded + 1, self._reward_sum + outcome.reward
        is_last, in_terminal = self._ended == self._begun, sys.stderr.isatty()
        is_due = time.monotonic() > self._shown_at + (TERMINAL_INTERVAL_S if in_terminal else LOG_INTERVAL_S)
        if self._shown and (is_last or is_due):
            line = f"pane: {self._ended} of {self._begun} rollouts, {self._failed} failed"
            line += f", mean reward {self._reward_sum / self._rewarded:.3g}" if self._rewarded else ""
            start, end = ("\r\x1b[K", "\n" * is_last) if in_terminal else ("", "\n")
            print(start + line, end=end, file=sys.stderr, flush=True)
            self._shown_at = time.monotonic()
        if is_last:
            self._reset()
