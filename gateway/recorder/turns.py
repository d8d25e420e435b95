"""From one raw exchange to one turn per choice."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from xxhash import xxh3_64_intdigest as digest_of

from gateway.engines.protocol import Engine
from gateway.engines.reply import Choice, Reply
from gateway.engines.request import Request, count_of
from gateway.engines.soundness import token_problems
from gateway.http.body import canonical
from gateway.ipc.calls import Record
from gateway.recorder import verdict
from gateway.recorder.signals import signals_of, use_masked_logprobs
from gateway.sessions import deltas, id_text, parents
from gateway.sessions.conversation import (
    Conversation,
    continuation_key,
    conversation_of,
    pieces_of,
)
from gateway.sessions.media import place_media
from gateway.sessions.tree import Node, Tree, text_mark
from storage.codec import EncodedTurn, NewTokens, encode_turn
from storage.rows import Text, Turn

MAX_MISSING_CHOICES = 1024


@dataclass(slots=True)
class _Draft:
    """A choice on its way into the tree."""

    turn: Turn
    choice: Choice
    conversation: Conversation
    prompt_text: str | None
    signals: bytes | None = None


def add_exchange(
    tree: Tree,
    record: Record,
    engine: Engine | None,
    request: Request,
    conversation: Conversation,
    reply: Reply,
) -> Iterator[tuple[Node, EncodedTurn]]:
    """Adds to the tree each choice that it does not hold yet. `engine` is that of the record's attempt."""
    per_prompt = count_of(request.options.get("n"))
    prompts = request.text_prompts() if record.route == "completions" else []
    expected = range(min(record.choices, MAX_MISSING_CHOICES) if reply.choices else 1)
    usage_problems: list[str] | None = None
    for index in sorted({*expected, *reply.choices}):
        turn = _facts(record, request, reply, index)
        if turn.trace_id in tree.nodes:
            continue
        verdict.judge(turn, record, reply)
        if engine and index in reply.choices:
            verdict.judge_sampling(turn, engine, request, record.pinned, reply.choices[index])
        prompt_text = prompts[index // per_prompt] if 0 <= index // per_prompt < len(prompts) else None
        if prompt_text is not None:
            conversation = conversation_of(request, pieces_of(prompt_text))
        draft = _Draft(turn, reply.choices.get(index) or Choice(), conversation, prompt_text)
        if record.attempt:
            use_masked_logprobs(turn, record.attempt, draft.choice)
        tokens, text, shared_bytes = _place(tree, draft, request)
        extended = tree.nodes.get(turn.extends_id or "")
        if conversation.whole.has_media:
            place_media(turn, conversation, extended, reply.image_ranges, record.images)
        if turn.status in ("complete", "truncated"):
            if usage_problems is None:
                usage_problems = verdict.usage_problems(reply, _prompt_tokens(turn, reply, per_prompt))
            turn.problems += token_problems(draft.choice) + usage_problems
            if record.attempt and record.attempt.recording:
                draft.signals = signals_of(
                    turn, record.attempt, draft.choice, extended.turn if extended else None
                )
        yield _add_to_tree(tree, draft, tokens, text, shared_bytes)


def add_copy(
    tree: Tree,
    turn: Turn,
    source: Node,
    choice: Choice,
    request: Request,
    conversation: Conversation,
    signals: bytes | None,
) -> tuple[Node, EncodedTurn]:
    """For a replayed turn. Its tokens and its verdict are the source's, and its place follows from its own messages."""
    draft = _Draft(turn, choice, conversation, None, signals)
    problems = list(turn.problems)
    tokens, text, shared_bytes = _place(tree, draft, request)
    turn.problems, turn.notes = problems, list(dict.fromkeys(turn.notes))
    extended = tree.nodes.get(turn.extends_id or "")
    turn.new_media = list(source.media)
    if extended and extended.media and source.media[: len(extended.media)] == extended.media:
        turn.media_base_id, turn.new_media = extended.turn.trace_id, turn.new_media[len(extended.media) :]
    broken, explained = turn.prefix_break, source.turn.prefix_break
    if broken and explained and broken.position == explained.position:
        turn.prefix_break = msgspec.structs.replace(explained, against=broken.against)
    return _add_to_tree(tree, draft, tokens, text, shared_bytes)


def _facts(record: Record, request: Request, reply: Reply, index: int) -> Turn:
    turn = Turn(
        trace_id=f"{record.exchange_id}-{index}",
        session_id=record.session_id,
        exchange_id=record.exchange_id,
        choice=index,
        route=record.route,
        dialect=record.dialect,
        model=request.model,
        timestamp=record.timestamp,
        notes=list(record.notes),
        sampling=dict(request.sampling),
        cached_tokens=reply.usage.cached_tokens if reply.usage else None,
        latency_ms=record.latency_ms,
        held_ms=round(record.held_ms, 3),
        first_byte_ms=record.first_byte_ms,
        with_tools=request.has_tools,
        agent=record.agent,
        kind=record.kind,
        marked_by=record.marked_by,
        after_finish=record.after_finish,
    )
    if reply.model and reply.model != turn.model:
        turn.served_model = reply.model
    if attempt := record.attempt:
        turn.http_status, turn.worker_id = attempt.http_status, attempt.worker.id
        turn.weight_version, turn.final_version = attempt.weight_version, attempt.final_version
        turn.in_policy, turn.served_model = attempt.in_policy, attempt.served_model or turn.served_model
        if attempt.logprobs_mode:
            turn.sampling["logprobs_mode"] = attempt.logprobs_mode
    if choice := reply.choices.get(index):
        turn.finish_reason, turn.stop_reason = choice.finish_reason, choice.stop_reason
    return turn


def _prompt_tokens(turn: Turn, reply: Reply, per_prompt: int) -> int:
    """As usage counts them: each prompt once, however many choices it has."""
    prompts = {index // per_prompt: choice.prompt_ids for index, choice in reply.choices.items()}
    if len(prompts) == 1 and turn.prompt_tokens:
        return turn.prompt_tokens  # spares a count over the whole text
    return sum(prompt.count() for prompt in prompts.values())


def _place(tree: Tree, draft: _Draft, request: Request) -> tuple[NewTokens, Text, int]:
    turn, choice, conversation = draft.turn, draft.choice, draft.conversation
    prompt = choice.prompt_ids
    parents.link(tree, turn, conversation, prompt, draft.prompt_text)
    new_messages = deltas.share_messages(tree, turn, conversation)
    shared_bytes = deltas.share_tokens(tree, turn, conversation, prompt)
    tokens = NewTokens(id_text.to_ids(prompt[shared_bytes:]), choice.token_ids, choice.logprobs)
    turn.prompt_tokens = turn.shared_tokens + len(tokens.new_prompt_ids)
    turn.completion_tokens = len(tokens.completion_ids)
    asked = conversation.whole.meaning if turn.route == "chat" else digest_of(prompt.text)
    # A request that is sent again is the same one, though a budget has lowered its limit meanwhile.
    sampling = {name: value for name, value in turn.sampling.items() if name != "max_tokens"}
    turn.request_digest = digest_of(canonical((conversation.setting, sampling)), asked)

    text = Text(new_messages, choice.message)
    if preamble := request.template_arguments | ({"tools": request.tools} if request.tools else {}):
        turn.preamble_base_id = tree.preamble_owners.get(deltas.preamble_digest(preamble))
        text.preamble = None if turn.preamble_base_id else preamble
    return tokens, text, shared_bytes


def _add_to_tree(
    tree: Tree, draft: _Draft, tokens: NewTokens, text: Text, shared_bytes: int
) -> tuple[Node, EncodedTurn]:
    """Encodes before touching the tree, so that no later turn can lean on one that failed to be stored."""
    turn, choice, conversation = draft.turn, draft.choice, draft.conversation
    key = None
    if turn.route == "chat" and choice.message:
        key = continuation_key(conversation.setting, conversation.whole.meaning, choice.message)
    row = encode_turn(turn, tokens, text, key)._replace(signals=draft.signals)
    sampled = id_text.to_text(choice.token_ids)
    own_text = choice.prompt_ids[shared_bytes:] + sampled
    node = tree.add(turn, conversation.setting, conversation.prefixes, choice.message, shared_bytes, own_text)
    node.digest = choice.prompt_ids.digest(more=sampled)
    if text.preamble:
        tree.preamble_owners[deltas.preamble_digest(text.preamble)] = turn.trace_id
    if draft.prompt_text is not None:
        node.text_mark = text_mark(draft.prompt_text + (choice.message.get("content") or ""))
    return node, row
