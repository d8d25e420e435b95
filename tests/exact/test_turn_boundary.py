"""Where a bridge is cut, for each way that a turn can end. Words take the place of token ids."""

import pytest

from gateway.exact import probe_messages
from gateway.exact.turn_boundary import Declined, TurnBoundary


def boundary(between, if_last, closer="<end>", *, after_call=False, answers_call=False):
    return TurnBoundary(
        between.split(),
        if_last.split(),
        closer,
        after_call,
        answers_call,
        needs_tools=False,
        keeps_reasoning=False,
    )


PLAIN = boundary("<end> nl <user>", "<end> nl")
TWO_ENDINGS = boundary("<end> <user>", "<return>")  # the last turn ends with another token than earlier turns
CALL = boundary("} </call> <end> <tool>", "} </call> <end>", after_call=True, answers_call=True)
CALL_THEN_USER = boundary("} </call> <end> <user>", "} </call> <end>", after_call=True)
NO_CLOSER = boundary("} nl <tool>", "} nl", None, after_call=True, answers_call=True)

NEW_MESSAGE = ["text", "<end>", "<eos>", "more", "<end>", "<assistant>"]  # its text holds stop tokens

# The template, the last sampled token and whether the model stopped itself, then the bridge up to the new message.
CUTS = {
    "the model closed its turn": (PLAIN, "<end>", True, "nl <user>"),
    "max_tokens cut the turn": (PLAIN, "word", False, "<end> nl <user>"),
    "the request named the closer as a stop": (PLAIN, "<end>", False, "nl <user>"),
    "the last turn's ending counts as the closer": (TWO_ENDINGS, "<return>", True, "<user>"),
    "the request named that ending as a stop": (TWO_ENDINGS, "<return>", False, "<user>"),
    "the model closed its call": (CALL, "<end>", True, "<tool>"),
    "a call ends with the model's own stop token": (CALL, "<eos>", True, "<tool>"),
    "a call was stopped before the closer": (CALL, "</call>", False, "<end> <tool>"),
    "a call was stopped on its brace": (CALL, "}", False, "<end> <tool>"),
}


@pytest.mark.parametrize(("template", "last", "stopped_itself", "opening"), CUTS.values(), ids=CUTS)
def test_where_the_bridge_begins(template, last, stopped_itself, opening):
    tail = template.between + NEW_MESSAGE
    assert tail[template.cut(tail, last, stopped_itself) :] == opening.split() + NEW_MESSAGE


DECLINED = {
    "the stop token is only in the new message": (PLAIN, "<eos>", True, "does not put before these messages"),
    "an unknown stop token, and no tool result": (
        CALL_THEN_USER,
        "<eos>",
        True,
        "does not put before these messages",
    ),
    "a cut call that nothing closes": (NO_CLOSER, "word", False, "stops inside a tool call"),
}


@pytest.mark.parametrize(("template", "last", "stopped_itself", "reason"), DECLINED.values(), ids=DECLINED)
def test_a_cut_that_would_be_a_guess_is_declined(template, last, stopped_itself, reason):
    with pytest.raises(Declined, match=reason):
        template.cut(template.between + NEW_MESSAGE, last, stopped_itself)


def test_a_tail_that_lacks_the_closer_is_declined():
    with pytest.raises(Declined, match="unlike its self-test"):
        PLAIN.cut(["nl", "<user>", "text"], "<end>", True)


@pytest.mark.parametrize(("template", "last"), [(PLAIN, "nl"), (CALL, "}"), (CALL, "</call>")])
def test_a_requested_stop_that_the_template_also_writes_is_declined(template, last):
    with pytest.raises(Declined, match="may or may not close it"):
        template.check_requested_stop(last)


@pytest.mark.parametrize(("last", "cut"), [("<end>", 1), ("word", 0)])
def test_a_requested_stop_that_is_the_closer_or_plain_text_is_bridged(last, cut):
    PLAIN.check_requested_stop(last)
    assert PLAIN.cut(PLAIN.between + NEW_MESSAGE, last, False) == cut


@pytest.mark.parametrize(
    ("ids", "ends"), [([1, 7, 8, 2, 7, 8], [3, 6]), ([8, 7, 7, 8, 8], [4]), ([7, 1, 8], []), ([], [])]
)
def test_where_the_markers_end(ids, ends):
    assert probe_messages.marker_ends(ids, [7, 8]) == ends
