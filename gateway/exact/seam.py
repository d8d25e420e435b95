"""Where to cut a stand-in's tokens so that the rest follows what the model really sampled."""

from dataclasses import dataclass


class Declined(Exception):
    """No bridge can be proved. The message says why."""


@dataclass(frozen=True, slots=True)
class Seam:
    """How one template gets from an assistant's last word to the next message's first."""

    between: list[int]  # the ids between those two words
    if_last: list[int]  # the ids after the assistant's last word when nothing follows
    closer: int | None  # the id that ends a user's message, unless it is mere white space
    after_call: bool
    needs_tools: bool  # whether what follows depends on the request's tools
    keeps_reasoning: bool

    def cut(self, tail: list[int], last_id: int, stopped_itself: bool) -> int:
        """Where the bridge begins in `tail`, the real ids that follow the stand-in assistant's last word.

        Only an id that is known to come before the new messages is searched for. One that occurs inside
        them, such as end-of-turn text in a tool result, would cut the observation away.
        """
        if stopped_itself or last_id == self.closer:
            return _index(tail, self._counterpart(last_id)) + 1
        if not self.after_call:
            return 0  # the turn was cut off, so the bridge closes it
        if self.closer is not None and self.closer in self.between:
            return _index(tail, self.closer)
        raise Declined("the turn stops inside a tool call, and the template has no token that closes it")

    def _counterpart(self, last_id: int) -> int:
        if last_id in self.between:
            return last_id
        # Some templates end the final turn with one token and earlier turns with another.
        if self.closer is not None and last_id in self.if_last:
            lead = self.if_last[: self.if_last.index(last_id)]
            if self.between[: len(lead) + 1] == [*lead, self.closer]:
                return self.closer
        raise Declined(
            f"the turn ends with token {last_id}, which the template does not put before these messages"
        )


def _index(tail: list[int], token: int) -> int:
    if token not in tail:
        raise Declined("the template rendered these messages unlike its self-test")
    return tail.index(token)
