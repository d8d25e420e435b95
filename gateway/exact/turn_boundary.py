"""Where to cut a stand-in's tokens so that the rest follows what the model really sampled."""

from dataclasses import dataclass


class Declined(Exception):
    """No bridge can be proved. The message says why."""


@dataclass(frozen=True, slots=True)
class TurnBoundary:
    """How one template gets from an assistant's last word to the next message's first."""

    between: list[int]  # the ids between those two words
    if_last: list[int]  # the ids after the assistant's last word when nothing follows
    closer: int | None  # the id that ends a user's message, unless it is mere white space
    after_call: bool
    answers_call: bool  # whether a tool result comes next
    needs_tools: bool  # whether what follows depends on the request's tools
    keeps_reasoning: bool

    def cut(self, tail: list[int], last_id: int, stopped_itself: bool) -> int:
        """Where the bridge begins in `tail`, the real ids that follow the stand-in assistant's last word.

        Only an id that is known to come before the new messages is searched for. One that occurs inside
        them, such as end-of-turn text in a tool result, would cut the observation away.
        """
        if stopped_itself or self._ends_a_turn(last_id):
            return _index(tail, self._counterpart(last_id)) + 1
        if not self.after_call:
            return 0  # the turn was cut off, so the bridge closes it
        if self.closer is not None and self.closer in self.between:
            return _index(tail, self.closer)
        raise Declined("the turn stops inside a tool call, and the template has no token that closes it")

    def check_requested_stop(self, last_id: int) -> None:
        """Such a token may be the model's way to close a turn, or plain text that the template also writes."""
        if last_id in (*self.between, *self.if_last) and not self._ends_a_turn(last_id):
            raise Declined(f"the turn stops on token {last_id}, which may or may not close it")

    def _ends_a_turn(self, last_id: int) -> bool:
        """A request may name the model's own stop token as a stop, and the bridge must not repeat it."""
        if last_id == self.closer:
            return True
        return not self.after_call and last_id in (*self.between[:1], *self.if_last[:1])

    def _counterpart(self, last_id: int) -> int:
        if last_id in self.between:
            return last_id
        # Some templates end the final turn with one token and earlier turns with another.
        if self.closer is not None and last_id in self.if_last:
            lead = self.if_last[: self.if_last.index(last_id)]
            if self.between[: len(lead) + 1] == [*lead, self.closer]:
                return self.closer
        # Some models end a call with a stop token of their own, where the template writes the usual one.
        if self.answers_call and self.closer is not None and self.closer in self.between:
            return self.closer
        raise Declined(
            f"the turn ends with token {last_id}, which the template does not put before these messages"
        )


def _index(tail: list[int], token: int) -> int:
    if token not in tail:
        raise Declined("the template rendered these messages unlike its self-test")
    return tail.index(token)
