"""Whether a choice's ids and logprobs can be trained on: the one rule of the recorder and `pane doctor`."""

from gateway.engines.vllm.reply import MISSING_LOGPROB, Choice


def token_problems(choice: Choice) -> list[str]:
    ids = choice.token_ids
    problems = []
    if not choice.prompt_ids:
        problems.append("prompt_ids_missing: the reply holds no prompt token ids")
    if not ids:
        problems.append("ids_missing: the reply holds no completion token ids")
    elif min(ids) < 0:
        problems.append(f"bad_id: {min(ids)} is not a token id")
    return problems + logprob_problems(choice)


def logprob_problems(choice: Choice) -> list[str]:
    ids, logprobs = choice.token_ids, choice.logprobs
    problems = []
    if ids and not logprobs:
        problems.append(f"logprobs_missing: {len(ids)} ids came without logprobs")
    elif ids and len(ids) != len(logprobs):
        problems.append(f"logprobs_mismatch: {len(ids)} ids came with {len(logprobs)} logprobs")
    elif ids and choice.misaligned:
        problems.append("logprobs_mismatch: an event held unequal numbers of ids and logprobs")
    for position, logprob in enumerate(logprobs):
        if logprob is None or not MISSING_LOGPROB < logprob <= 0:  # NaN fails this too
            shown = "null" if logprob is None else logprob
            problems.append(f"bad_logprob: token {position} has the logprob {shown}")
            break
    return problems
