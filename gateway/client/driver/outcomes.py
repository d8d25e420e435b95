"""What rollouts came to, and their figures."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from gateway.client.results import SessionInfo
from gateway.client.sample import Samples


@dataclass(slots=True, eq=False, kw_only=True)
class Outcome:
    """One rollout. Without a reward it has no samples, since nothing says how to weigh them."""

    task: Any
    session: SessionInfo
    samples: Samples
    result: Any = None  # what the agent returned
    error: BaseException | None = field(default=None, repr=False)  # what ended it, or failed its reward
    seconds: float

    @property
    def session_id(self) -> str:
        return self.session.session_id

    @property
    def reward(self) -> float | None:
        return self.session.reward


class Outcomes(list[Outcome]):
    """Rollouts in the order of their tasks, with a group's members side by side."""

    @property
    def session_ids(self) -> list[str]:
        return [each.session_id for each in self]

    @property
    def rewards(self) -> list[float | None]:
        return [each.reward for each in self]

    @property
    def samples(self) -> Samples:
        """A rollout may have several or none, so match them by `session_id`."""
        left_out = sum((Counter(each.samples.left_out) for each in self), Counter[str]())
        samples = Samples((sample for each in self for sample in each.samples), left_out)
        samples.empty_sessions = [each.session_id for each in self if not each.samples]
        samples.rewards = {each.session_id: each.reward for each in self}
        return samples

    @property
    def context_cost(self) -> float:
        """The tokens in the samples, over those in each rollout's longest. It is 1 if every rollout packs into one."""
        lengths = [[len(sample.token_ids) for sample in each.samples] for each in self if each.samples]
        return sum(map(sum, lengths)) / sum(map(max, lengths)) if lengths else 1.0

    def metrics(self) -> dict[str, float]:
        """For a trainer's own log. All but `context_cost` are means over the rollouts."""
        columns: dict[str, list[float]] = {
            "reward": [each.reward for each in self if each.reward is not None],
            "failed": [each.error is not None for each in self],
            "out_of_budget": [each.session.state == "budget_exhausted" for each in self],
            "empty": [not each.samples for each in self],
            "turns": [each.session.trace_count for each in self],
            "untrainable_turns": [each.session.untrainable_turns for each in self],
            "prefix_breaks": [each.session.prefix_breaks for each in self],
            "samples": [len(each.samples) for each in self],
            "trained_tokens": [sum(int(sample.loss_mask.sum()) for sample in each.samples) for each in self],
            "seconds": [each.seconds for each in self],
            "context_cost": [self.context_cost],
        }
        return {f"pane/{name}": fmean(values) for name, values in columns.items() if values}
