"""Going on with a cut turn. Its earlier tokens become part of the prompt, which is sound only for some requests."""

from collections.abc import Awaitable, Callable

from gateway.engines.protocol import Json, Unfit
from gateway.engines.vllm.generated import Generated

# Each of these starts again with every request, or counts only the tokens that this request has sampled.
_STATEFUL = """structured_outputs presence_penalty frequency_penalty bad_words repetition_detection""".split()


def params_for_the_rest(params: Json, sampled: int) -> Json:
    """Raises Unfit. `params` are as render gave them, so they include the server's defaults and any grammar."""
    unsound = [name for name in _STATEFUL if params.get(name)]
    if params.get("thinking_token_budget") not in (None, -1):
        unsound.append("thinking_token_budget")
    if params.get("seed") is not None and params.get("temperature") != 0:
        unsound.append("seed")
    if unsound:
        raise Unfit(f"the request has {', '.join(unsound)}")
    rest = params | {"min_tokens": max(0, params.get("min_tokens", 0) - sampled)}
    if "max_tokens" in params:
        rest["max_tokens"] -= sampled
        if rest["max_tokens"] < 1:
            raise Unfit("it has no tokens left")
    return rest


async def stop_across_cut(
    generated: Generated, cut: int, stops: list[str], detokenize: Callable[[list[int]], Awaitable[str]]
) -> None:
    """The engine seeks stop strings only in what it has sampled itself, so it runs past one that spans the cut."""
    reach = max(len(stop.encode()) for stop in stops)  # a token has at least one byte
    ids, start = generated.token_ids, max(0, cut - reach)

    async def has_stop(end: int) -> bool:
        text = await detokenize(ids[start:end])
        return any(stop in text for stop in stops)

    if await has_stop(cut + reach):
        for end in range(cut + 1, min(cut + reach, len(ids) - 1) + 1):
            if await has_stop(end):
                generated.end_at(end, cut)
                return
        if len(ids) <= cut + reach:  # its last token completes the string, whatever else ended the turn
            generated.finish_reason, generated.stop_reason = "stop", None
