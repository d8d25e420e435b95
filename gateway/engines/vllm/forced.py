"""Finding the tokens that `thinking_token_budget` made vLLM put in. With a budget of 3:

    <think> a b c </think> d      the budget was spent, so </think> was forced
    <think> a </think> d          the model ended its thought by itself
    a b </think> d                the thought began in the prompt, which used an unknown part of the budget
    <think> a b c x y </think>    the server ends a thought with a phrase of its own

Only the first two are proof.
"""

from collections.abc import Sequence

_START, _END = "<think>", "</think>"


def forced_ranges(spellings: Sequence[str | None], budget: int) -> list[tuple[int, int]] | None:
    """`spellings` are the completion's tokens, as its logprobs name them. None if they prove nothing."""
    if _START not in spellings:
        return None
    forced = []
    due: int | None = None  # where the open thought's budget runs out
    for position, spelling in enumerate(spellings):
        if spelling == _END and due is not None:
            if position == due:
                forced.append((position, position + 1))
            due = None
        elif spelling == _START and due is None:
            due = position + 1 + budget
        elif spelling in (_START, _END) or position == due:
            return None
    return forced
