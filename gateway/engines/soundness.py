"""Whether a choice's ids and logprobs can be trained on: the one rule of the recorder and `pane doctor`."""

from gateway.engines.reply import Choice
from storage.vocabulary import Problem


def token_problems(choice: Choice) -> list[str]:
    ids = choice.token_ids
    problems = []
    if not choice.prompt_ids:
        problems.append(Problem.PROMPT_IDS_MISSING.because("the reply holds no prompt token ids"))
    if not ids:
        problems.append(Problem.IDS_MISSING.because("the reply holds no completion token ids"))
    elif min(ids) < 0:
        problems.append(Problem.BAD_ID.because(f"{min(ids)} is not a token id"))
    return problems + logprob_problems(choice)


def logprob_problems(choice: Choice) -> list[str]:
    ids, logprobs = choice.token_ids, choice.logprobs
    problems = []
    if ids and not logprobs:
        problems.append(Problem.LOGPROBS_MISSING.because(f"{len(ids)} ids came without logprobs"))
    elif ids and len(ids) != len(logprobs):
        problems.append(
            Problem.LOGPROBS_MISMATCH.because(f"{len(ids)} ids came with {len(logprobs)} logprobs")
        )
    elif ids and choice.misaligned:
        problems.append(
            Problem.LOGPROBS_MISMATCH.because("an event held unequal numbers of ids and logprobs")
        )
    for position, logprob in enumerate(logprobs):
        if logprob is None or not choice.logprob_floor < logprob <= 0:  # NaN fails this too
            shown = "null" if logprob is None else logprob
            problems.append(Problem.BAD_LOGPROB.because(f"token {position} has the logprob {shown}"))
            break
    return problems
