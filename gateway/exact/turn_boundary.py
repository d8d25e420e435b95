"""Cutting a bridge: the ids that lead from a sampled turn, through the new messages, to the next reply.

The engine renders a probe message in place of the sampled turn, followed by the real new messages. The tail is all
that comes after the probe message's marker.

    sampled   ... It is sunny <end>
    tail                      <end> <newline> <user> Thanks <end> <newline> <assistant>
    bridge                          <newline> <user> Thanks <end> <newline> <assistant>

The bridge is the tail without what the model has already written. Here the model wrote <end>, so the cut falls after
the tail's first <end>. Had max_tokens stopped it at "sunny", the bridge would be the whole tail, and close the turn.
"""

from dataclasses import dataclass


class Declined(Exception):
    """No bridge can be proved. The message says why."""


@dataclass(frozen=True, slots=True)
class TurnBoundary:
    """What a chat template writes between an assistant's last word and the next message's first word."""

    between: list[int]  # the ids between those two words
    if_last: list[int]  # the ids after the assistant's last word when nothing follows
    closer: int | None  # the id that ends a user's message; None if that is only white space
    after_call: bool  # whether the assistant's turn ends in a tool call
    answers_call: bool  # whether a tool result comes next
    needs_tools: bool  # whether what follows depends on the request's tools
    keeps_reasoning: bool  # whether the template still shows the turn's reasoning once these messages follow
    last_is_unseen: bool = (
        False  # the engine cannot render a turn that nothing follows, so `if_last` is empty
    )

    def cut(self, tail: list[int], last_id: int, stopped_itself: bool) -> int:
        """The index in `tail` at which the bridge begins. `last_id` is the last id that the model sampled.

        It searches only for ids that the template writes before the new messages. Any other id might be found
        inside them, for example in a tool result, and cutting there would drop part of that result.
        """
        if stopped_itself or self._ends_a_turn(last_id):
            return _index(tail, self._counterpart(last_id)) + 1
        if not self.after_call:
            return 0  # the turn was cut off, so the bridge closes it
        if self.closer is not None and self.closer in self.between:
            return _index(tail, self.closer)
        raise Declined("the turn stops inside a tool call, and the template has no token that closes it")

    def check_requested_stop(self, last_id: int) -> None:
        """Declines if the turn stopped on one of the request's stop_token_ids and the cut would be a guess.

        If the template writes that token too, the model may have meant it to close the turn, or as plain text.
        """
        if last_id in (*self.between, *self.if_last) and not self._ends_a_turn(last_id):
            raise Declined(f"the turn stops on token {last_id}, which may or may not close it")

    def _ends_a_turn(self, last_id: int) -> bool:
        """Whether this id closes a turn. If so the bridge must not repeat it, whatever stop reason the engine gave."""
        if last_id == self.closer:
            return True
        return not self.after_call and last_id in (*self.between[:1], *self.if_last[:1])

    def _counterpart(self, last_id: int) -> int:
        """The id that the template writes where the model wrote `last_id`."""
        if last_id in self.between:
            return last_id
        # Some templates end the final turn with one token and earlier turns with another.
        if self.closer is not None and last_id in self.if_last:
            lead = self.if_last[: self.if_last.index(last_id)]
            if self.between[: len(lead) + 1] == [*lead, self.closer]:
                return self.closer
        # The model has ended the turn itself, and all that the template writes there is the closer.
        if (
            self.last_is_unseen
            and not self.after_call
            and self.closer is not None
            and self.between[:1] == [self.closer]
        ):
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
