"""What an exchange asks of each attempt, and the ways in which an attempt can fall short."""

from typing import Any, NamedTuple

from gateway.relay.cut_turn import CutTurn
from gateway.relay.downstream import Downstream
from gateway.relay.model_call import ModelCall
from gateway.relay.reply_writer import ReplyWriter


class Order(NamedTuple):
    """What every attempt of one exchange is to do, and for whom."""

    call: ModelCall
    overrides: dict[str, Any]  # the session's pins, and `--model`
    choices: int
    client: Downstream
    writer: ReplyWriter
    token_cap: int | None = None  # what the session's budget allows each choice
    cut: CutTurn | None = None  # the turn goes on from here


class Aborted(Exception):
    """The engine gave the turn up, though it answered 200."""


class Cut(Exception):
    """A pause or a drain would not wait for the turn."""


class Overloaded(Exception):
    """The engine answered 503, so the same request may pass later or elsewhere."""
