"""How a turn ended, and whether it is proved fit to train on. Only the turn's own exchange decides that."""

from gateway.dialects.warm_up import WARM_UP
from gateway.engines.key_effects import MAX_NAME_CHARS, remarks_on
from gateway.engines.protocol import Engine
from gateway.engines.reply import Choice, Reply
from gateway.engines.request import Request
from gateway.ipc.calls import AttemptFacts, Record
from gateway.recorder.versions import judge_versions
from storage.rows import Turn
from storage.vocabulary import TEMPERED_LOGPROBS, Note, Problem, Status

_STATUS_BY_ENDING: dict[str, Status] = {
    "client_gone": "client_gone",
    "cut": "aborted",
    "broken": "failed",
    "refused": "failed",
}


def judge(turn: Turn, record: Record, reply: Reply) -> None:
    """Sets the turn's status and versions, and adds the problems and notes that its tokens play no part in."""
    choice, attempt = reply.choices.get(turn.choice), record.attempt
    if attempt and (mode := attempt.logprobs_mode) and mode.endswith("logits"):
        turn.problems.append(Problem.NOT_LOGPROBS.because(f"the worker is declared to return {mode}"))
    turn.status, cause = _status_of(record, reply, choice)
    if cause is not None:
        turn.problems.append(Problem(turn.status).because(cause))
    elif choice is None:
        detail = f"the reply holds no choice {turn.choice} of {record.choices}"
        turn.problems.append(Problem.CHOICE_MISSING.because(detail))
    if attempt:
        _judge_bridge(turn, attempt, choice)
        judge_versions(turn, attempt, choice, answered=record.ending == "answered")
        if attempt.logprobs_mode == TEMPERED_LOGPROBS and (
            temperature := turn.sampling.get("temperature")
        ) not in (0, 1):
            used = (
                "the server's default temperature"
                if temperature is None
                else f"the temperature {temperature}"
            )
            turn.notes.append(Note.TEMPERED.because(f"its logprobs include {used}"))


def judge_sampling(turn: Turn, engine: Engine, request: Request, pinned: list[str], choice: Choice) -> None:
    """Adds what the engine's tables say of the request's keys and of the finish reason."""
    remarks = remarks_on(engine.keys, request, pinned, forced_known=choice.forced is not None)
    turn.notes += remarks.notes
    turn.problems += remarks.problems
    turn.forced = choice.forced or []
    if choice.finish_reason is not None and choice.finish_reason not in engine.endings:
        turn.notes.append(Note.UNKNOWN_FINISH.because(choice.finish_reason[:MAX_NAME_CHARS]))


def usage_problems(reply: Reply, prompt_tokens: int) -> list[str]:
    """Usage is counted for the whole call, so a disagreement taints every choice."""
    if (usage := reply.usage) is None:
        return [Problem.USAGE_MISSING.because("nothing confirms the number of tokens")]
    counts = {
        "completion": (
            sum(len(choice.token_ids) for choice in reply.choices.values()),
            usage.completion_tokens,
        ),
        "prompt": (prompt_tokens, usage.prompt_tokens),
    }
    return [
        Problem.USAGE_MISMATCH.because(f"{arrived} {part} ids arrived, usage says {claimed}")
        for part, (arrived, claimed) in counts.items()
        if arrived != claimed
    ]


def _status_of(record: Record, reply: Reply, choice: Choice | None) -> tuple[Status, str | None]:
    """The status, and its cause unless the turn ran to its end."""
    if record.ending != "answered" or record.attempt is None:
        return _STATUS_BY_ENDING[record.ending], record.error
    if record.attempt.http_status == 200 and reply.error is None and WARM_UP in record.notes:
        return "aborted", "the harness asked for no output, and got none"
    if record.attempt.http_status != 200:
        return "failed", f"the worker answered {record.attempt.http_status}: {reply.error}"
    if reply.error is not None:
        return "failed", f"the worker reported an error: {reply.error}"
    if choice is None:
        return "failed", None
    if choice.ending == "failed":
        return "failed", f"the finish reason is {choice.finish_reason or 'missing'}"
    return choice.ending, None


def _judge_bridge(turn: Turn, attempt: AttemptFacts, choice: Choice | None) -> None:
    if attempt.not_bridged:
        turn.notes.append(Note.NOT_BRIDGED.because(attempt.not_bridged))
    if attempt.sent_prompt and choice and choice.prompt_ids:
        turn.bridged = choice.prompt_ids.digest() == attempt.sent_prompt.digest
        if not turn.bridged:
            turn.notes.append(Note.NOT_BRIDGED.because("the engine echoed other prompt ids than it was sent"))
