"""Building the exact prompt for a request that continues a recorded turn."""

import logging
import random
import time

from xxhash import xxh3_128_digest

from gateway.engines.client import Engine, EngineError
from gateway.engines.request import Request
from gateway.engines.vllm import rendering
from gateway.exact import bridge
from gateway.exact.self_test import TemplateProofs
from gateway.exact.turn_boundary import Declined
from gateway.http.pool import bearer
from gateway.ipc import calls
from gateway.ipc.answerer import WithBlob
from gateway.runtime.settings import Settings
from gateway.sessions import id_text, lineage
from gateway.sessions.conversation import Conversation, echo_of
from gateway.sessions.tree import Node, Tree
from storage.vocabulary import Problem, cause_of

log = logging.getLogger(__name__)

# An audit prefills the whole conversation, so long ones are audited less often, at the same cost per turn.
AUDIT_FULL_RATE_TOKENS = 8192
FIRST_AUDIT_WAIT_S = 30.0  # after this long without a verdict, another bridge of that shape is audited
# These leave the stored ids in doubt. A bad logprob or a change of weights does not.
_DOUBTFUL_IDS = (
    Problem.PROMPT_IDS_MISSING,
    Problem.IDS_MISSING,
    Problem.BAD_ID,
    Problem.USAGE_MISSING,
    Problem.USAGE_MISMATCH,
    Problem.AUDIT_FAILED,
)


class _ByChoice(Declined):
    """A break that the settings ask for, which even `require` lets pass."""


class Prompts:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._templates: dict[str, TemplateProofs] = {}

    def template(self, worker: calls.WorkerAddress) -> TemplateProofs:
        if worker.url not in self._templates:
            self._templates[worker.url] = TemplateProofs(
                Engine(worker.url, worker.api_path, bearer(self._settings.worker_key))
            )
        return self._templates[worker.url]

    async def test_worker(self, call: calls.TestWorker) -> str | None:
        template = self.template(call.worker)
        template.forget()  # a worker that comes back may serve another template
        if call.trust_again:
            template.stopped = None
        faults = {name: fault for name, fault in (await template.self_test()).items() if fault}
        summary = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
        if summary:
            log.warning("worker %s cannot be given exact tokens for %s", call.worker.url, summary)
        return summary or None

    async def prepare(
        self, worker: calls.WorkerAddress, tree: Tree, request: Request, conversation: Conversation
    ) -> calls.Prepared | WithBlob:
        match = lineage.match_messages(tree, conversation)
        if match is None:
            return calls.Prepared()
        template, parent = self.template(worker), match.candidates[-1]
        try:
            _check(request, conversation, match)
            built = await bridge.build(template, request, match.position, _ending_of(parent))
            if self._settings.old_reasoning == "template":
                _check_reasoning(tree, parent, conversation, match.position, built)
        except Declined as error:
            chosen = isinstance(error, _ByChoice)
            return calls.Prepared(declined=str(error), by_choice=chosen, worker_fault=template.stopped)
        except EngineError as error:
            return calls.Prepared(declined=f"the worker did not answer: {error}", may_pass=True)
        key, ids = rendering.prompt_key(request, [*parent.pieces(), id_text.to_text(built.ids)])
        digest = xxh3_128_digest(memoryview(key)[ids])
        sent = calls.SentPrompt(parent.turn.trace_id, match.position, digest, hash(built.shape))
        if self._wants_audit(template, sent.shape, parent.turn.total_tokens):
            sent.audit_tail = built.tail
        return WithBlob(calls.Prepared(sent), key)

    def _wants_audit(self, template: TemplateProofs, shape: int, tokens: int) -> bool:
        rate = self._settings.audit_rate
        if rate in (0, 1):
            return bool(rate)
        if template.audit_due_at.get(shape, 0) <= time.monotonic():
            template.audit_due_at[shape] = time.monotonic() + FIRST_AUDIT_WAIT_S
            return True
        return random.random() < rate * min(1, AUDIT_FULL_RATE_TOKENS / tokens)


def _check(request: Request, conversation: Conversation, match: lineage.Match) -> None:
    turn = match.candidates[-1].turn
    if len(match.candidates) > 1:
        raise Declined("several recorded turns fit, with different tokens")
    if conversation.whole.has_media:
        raise Declined("the conversation holds media")
    if reason := rendering.why_ids_do_not_apply(request):
        raise Declined(reason)
    if turn.status not in ("complete", "truncated") or any(
        cause_of(problem) in _DOUBTFUL_IDS for problem in turn.problems
    ):
        raise Declined("the tokens of the turn that it continues are not proved")


def _ending_of(node: Node) -> bridge.Sampled:
    turn = node.turn
    last_id = id_text.ids_around(node.own_text, len(node.own_text), 1, 0)[0]
    requested_token = last_id in (turn.sampling.get("stop_token_ids") or ())
    finished = turn.status == "complete" and turn.finish_reason in ("stop", "tool_calls")
    stopped_itself = finished and not requested_token and not isinstance(turn.stop_reason, str)
    return bridge.Sampled(node.calls, last_id, stopped_itself, requested_token)


def _check_reasoning(
    tree: Tree, parent: Node, conversation: Conversation, position: int, built: bridge.Bridge
) -> None:
    dropped = parent.echo.reasoning and not echo_of(conversation.message(position)).reasoning
    if dropped or parent.context.echoes != conversation.prefixes[position].echoes:
        raise _ByChoice("the harness dropped the reasoning, and old_reasoning is template")
    node: Node | None = parent
    while node is not None and not built.keeps_reasoning:
        if node.echo.reasoning:
            raise _ByChoice("the template strips old reasoning, and old_reasoning is template")
        node = tree.nodes.get(node.turn.parent_id or "")
