"""Builds a session's tree in process, from messages and token ids that a test writes out."""

import msgspec

from gateway.engines.parsing import read_request
from gateway.engines.prompt_ids import PromptIds
from gateway.sessions import deltas, id_text, parents
from gateway.sessions.conversation import conversation_of
from storage.rows import Turn


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def add_turn(tree, name, messages, prompt, reply=None, completion=(99,), *, tools=None, keys=None, **facts):
    """Places one turn, adds it to the tree under the trace id `name`, and returns its node."""
    request = read_request(
        msgspec.json.encode({"model": "m", "messages": messages, "tools": tools}), keys or {}
    )
    conversation = conversation_of(request, request.messages)
    listed = id_text.to_text(prompt)[:-1]
    prompt_ids = PromptIds(listed, 0, len(listed))
    turn = Turn(trace_id=name, session_id="s", exchange_id=name, model=request.model, **facts)
    parents.link(tree, turn, conversation, prompt_ids, None)
    deltas.share_messages(tree, turn, conversation)
    shared_bytes = deltas.share_tokens(tree, turn, conversation, prompt_ids)
    turn.prompt_tokens, turn.completion_tokens = len(prompt), len(completion)
    own_text = prompt_ids[shared_bytes:] + id_text.to_text(completion)
    reply = reply or assistant(f"Reply {name}")
    return tree.add(turn, conversation.setting, conversation.prefixes, reply, shared_bytes, own_text)
