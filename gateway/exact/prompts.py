"""Building the exact prompt for a request that continues a recorded turn."""

import functools
import random
import time

from xxhash import xxh3_128_digest

from gateway.engines.client import EngineError, GateClosed
from gateway.engines.protocol import ImagePlan, Misread
from gateway.engines.request import Request
from gateway.exact import bridge
from gateway.exact.self_test import MAX_SHAPES, TemplateProofs
from gateway.exact.turn_boundary import Declined
from gateway.ipc import calls
from gateway.runtime.settings import Settings
from gateway.sessions import id_text, lineage
from gateway.sessions.conversation import Conversation, echo_of
from gateway.sessions.media import parts_in
from gateway.sessions.tree import Node, Tree
from storage.vocabulary import Problem, cause_of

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
_WITHOUT_EFFECT = ("stream", "stream_options")  # on a prompt


class _ByChoice(Declined):
    """A break that the settings ask for, which even `require` lets pass."""


async def prepare(
    call: calls.Prepare,
    settings: Settings,
    proofs: TemplateProofs,
    tree: Tree,
    request: Request,
    conversation: Conversation,
    with_images: bridge.WithImages,
) -> calls.Prepared:
    """Also chooses the route. A prompt with images goes by the token route where it can, bridged or not."""
    match = None if settings.exact_tokens == "off" else lineage.match_messages(tree, conversation)
    prepared = calls.Prepared()
    if match:
        prepared = await _bridged(call, settings, proofs, tree, request, conversation, match, with_images)
    if (
        prepared.by_tokens
        or prepared.sent
        or not (call.token_route != "if_needed" or conversation.whole.has_media)
    ):
        return prepared
    try:
        if conversation.whole.has_media:
            prepared.images = await _plan_images(proofs, conversation, None)
        elif fault := await proofs.why_no_token_route():
            raise Declined(fault)
        prepared.by_tokens = True
    except Declined as error:
        prepared.no_token_route = str(error) if call.token_route == "required" else None
    except EngineError as error:
        prepared.declined, prepared.may_pass = f"the worker did not answer: {error}", True
    return prepared


async def _plan_images(proofs: TemplateProofs, conversation: Conversation, parent: Node | None) -> ImagePlan:
    """With the ranges of the parent's images."""
    urls = [part.image_url for part in parts_in(conversation)]
    if None in urls:
        raise Declined("the conversation holds other media than images")
    ranges = [
        (each.offset, each.length)
        for each in (parent.media if parent else ())
        if each.offset is not None and each.length
    ]
    if parent and len(ranges) < len(parent.media):
        raise Declined("the engine has not said where the earlier images lie")
    try:
        image_token = await proofs.image_token()
    except Declined as error:
        raise Declined(f"the conversation holds media, which needs the token route, and {error}") from error
    return ImagePlan(image_token, list(filter(None, urls)), ranges)


async def _bridged(
    call: calls.Prepare,
    settings: Settings,
    proofs: TemplateProofs,
    tree: Tree,
    request: Request,
    conversation: Conversation,
    match: lineage.Match,
    with_images: bridge.WithImages,
) -> calls.Prepared:
    parent = match.candidates[-1]
    try:
        _check(proofs, request, match)
        images = await _plan_images(proofs, conversation, parent) if conversation.whole.has_media else None
        has_new_images = bool(images and len(images.urls) > len(images.ranges))
        build = functools.partial(
            bridge.build,
            proofs,
            request,
            match.position,
            _ending_of(parent),
            with_images,
            has_images=has_new_images,
        )
        try:
            built = await build()
        except GateClosed:  # it shared a self-test that was refused just before this turn was let in
            built = await build()
        if images:
            images.ranges += [
                (parent.turn.total_tokens + offset, length) for offset, length in built.image_ranges
            ]
        shape = _request_shape(built, request)
        if failure := proofs.failed_shapes.get(shape):
            raise Declined(f"for a request of this shape, {failure.cause}")
        if settings.old_reasoning == "template":
            _check_reasoning(tree, parent, conversation, match.position, built)
        by_tokens = bool(images) or await proofs.needs_token_route()
        if call.token_route != "if_needed":
            if (fault := await proofs.why_no_token_route()) and call.token_route == "required":
                raise Declined(fault)
            by_tokens = by_tokens or not fault
        is_parsed_with_prompt = parent.holds_reasoning and not by_tokens
        misread = await proofs.misread(built.shape.template_arguments) if is_parsed_with_prompt else Misread()
        if misread.unstreamed:
            raise Declined("the engine's parser would take the new reasoning for content after the kept one")
    except Declined as error:
        return calls.Prepared(declined=str(error), by_choice=isinstance(error, _ByChoice))
    except EngineError as error:
        return calls.Prepared(declined=f"the worker did not answer: {error}", may_pass=True)
    pieces: list[bytes | memoryview] = [*parent.pieces(), id_text.to_text(built.ids)]
    if by_tokens:
        prompt, ids = b"".join([*pieces[:-1], pieces[-1][:-1]]), slice(None)
    else:
        prompt, ids = proofs.renderer.prompt_key(request, pieces)
    digest = xxh3_128_digest(memoryview(prompt)[ids])
    sent = calls.SentPrompt(
        parent.turn.trace_id, match.position, digest, shape, call.base_model, parent.turn.expert_rows
    )
    if _wants_audit(proofs, settings.audit_rate, sent.shape, parent.turn.total_tokens):
        sent.audit_tail = built.tail
    return calls.Prepared(sent, prompt, by_tokens=by_tokens, images=images, unstreamed=misread.streamed)


def _request_shape(built: bridge.Bridge, request: Request) -> int:
    """With the request's keys, so that a failure which an odd key has caused costs other harnesses nothing."""
    return hash((built.shape, frozenset(request.names).difference(_WITHOUT_EFFECT)))


def _wants_audit(proofs: TemplateProofs, rate: float, shape: int, tokens: int) -> bool:
    """The first bridge of each shape is audited, and after it a random share."""
    if rate in (0, 1):
        return bool(rate)
    if proofs.audit_due_at.get(shape, 0) <= time.monotonic():
        if len(proofs.audit_due_at) >= MAX_SHAPES:
            proofs.audit_due_at.clear()
        proofs.audit_due_at[shape] = time.monotonic() + FIRST_AUDIT_WAIT_S
        return True
    return random.random() < rate * min(1, AUDIT_FULL_RATE_TOKENS / tokens)


def _check(proofs: TemplateProofs, request: Request, match: lineage.Match) -> None:
    turn = match.candidates[-1].turn
    if len(match.candidates) > 1:
        raise Declined("several recorded turns fit, with different tokens")
    if reason := proofs.renderer.why_ids_do_not_apply(request):
        raise Declined(reason)
    if turn.status not in ("complete", "truncated") or any(
        cause_of(problem) in _DOUBTFUL_IDS for problem in turn.problems
    ):
        raise Declined("the tokens of the turn that it continues are not proved")


def _ending_of(node: Node) -> bridge.Sampled:
    turn = node.turn
    ending = node.own_ids.ending
    last_id = id_text.ids_around(ending, len(ending), 1, 0)[0]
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
