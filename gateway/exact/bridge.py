"""The tokens that lead from a sampled turn to the next one, and the audit that checks them afterwards."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from gateway.engines.client import EngineError
from gateway.engines.request import Request
from gateway.exact import probe_messages
from gateway.exact.self_test import Shape, TemplateProofs
from gateway.exact.turn_boundary import Declined
from gateway.http.body import canonical

# Puts back the images that a piece of JSON only names.
WithImages = Callable[[bytes], Awaitable[bytes]]


@dataclass(frozen=True, slots=True)
class Sampled:
    """How the turn that is being continued ended."""

    calls: list[tuple[str, str]]  # id and name
    last_id: int
    stopped_itself: bool
    on_requested_token: bool = False  # whether its last id is one of the request's stop_token_ids


class Bridge(NamedTuple):
    ids: list[int]
    tail: list[int]  # all that followed the probe turn's words, for the audit
    shape: Shape
    keeps_reasoning: bool
    image_ranges: list[tuple[int, int]]  # the offset and length of each among `ids`


async def build(
    proofs: TemplateProofs,
    request: Request,
    position: int,
    sampled: Sampled,
    with_images: WithImages,
    *,
    has_images: bool,
) -> Bridge:
    """The bridge over the messages after `position`. Raises Declined, or EngineError if the worker is silent."""
    new = request.messages[position + 1 :]
    if not new:
        raise Declined("no message follows the assistant's")
    if any(probe_messages.MARKER_END in bytes(message) for message in new):
        raise Declined("a new message holds the stand-in's marker")
    shape = _shape_of(request, new, sampled)
    boundary, marker = await proofs.boundary(shape), await proofs.marker()
    tools = request.tools if boundary.needs_tools else None
    whole = [msgspec.Raw(await with_images(bytes(message))) for message in new]
    messages = [probe_messages.OPENING, probe_messages.assistant(sampled.calls), *whole]
    render = proofs.renderer.render_with_images if has_images else proofs.renderer.render
    try:
        rendered = await render(messages, request.template_arguments, tools)
    except EngineError as error:
        if error.refused:  # without its words, which may quote the prompt
            raise Declined(
                f"{proofs.renderer.render_path} answered {error.status} to the new messages"
            ) from error
        raise
    limit = request.sampling.get("max_tokens")
    if isinstance(limit, int) and limit > (rendered.context_length or limit):
        raise Declined("max_tokens is over the model's length, which only the rendered path refuses")
    ends = probe_messages.marker_ends(rendered.ids, marker)
    if len(ends) != 2:
        raise Declined("the stand-in's marker cannot be told apart in the rendered messages")
    tail = rendered.ids[ends[1] :]
    if sampled.on_requested_token:
        boundary.check_requested_stop(sampled.last_id)
    ids = tail[boundary.cut(tail, sampled.last_id, sampled.stopped_itself) :]
    if not ids:
        raise Declined("the template renders nothing after the assistant's turn")
    start = len(rendered.ids) - len(ids)
    if any(offset < start for offset, _ in rendered.image_ranges):
        raise Declined("the template moves an image ahead of the new messages")
    ranges = [(offset - start, length) for offset, length in rendered.image_ranges]
    return Bridge(ids, tail, shape, boundary.keeps_reasoning, ranges)


def _shape_of(request: Request, new: Sequence[msgspec.Raw], sampled: Sampled) -> Shape:
    messages = [msgspec.json.decode(message) for message in new]
    if not all(isinstance(message, dict) for message in messages):
        raise Declined("a message is not an object")
    with_tools = request.has_tools
    chat_only: dict[str, Any] = {}
    choice = request.options.get("tool_choice", "auto")
    response_format = request.options.get("response_format")
    if with_tools and choice != "auto":
        named = {"type": "function", "function": {"name": probe_messages.PROBE_CALL[1]}}
        chat_only["tool_choice"] = choice if isinstance(choice, str) else named
    if response_format:
        chat_only["response_format"] = response_format
    roles = probe_messages.roles_of(messages)
    return Shape(
        bool(sampled.calls), roles, with_tools, canonical(request.template_arguments), canonical(chat_only)
    )


async def audit(
    proofs: TemplateProofs,
    body: dict[str, Any],
    position: int,
    calls: list[tuple[str, str]],
    tail: list[int],
) -> str | None:
    """Sends the whole request through the chat route, and says what is wrong with the bridge, if anything."""
    messages = msgspec.json.decode(body["messages"], type=list[msgspec.Raw])
    messages[position] = msgspec.Raw(msgspec.json.encode(probe_messages.assistant(calls)))
    rendered = await proofs.renderer.chat_prompt(body | {"messages": messages})
    ends = probe_messages.marker_ends(rendered, await proofs.marker())
    real = rendered[ends[-1] :] if ends else []
    if real == tail:
        return None
    at = probe_messages.first_difference(real, tail)
    where = f"from token {at} of the new messages ({len(real)} against {len(tail)})"
    return f"the chat route and {proofs.renderer.render_path} differ {where}"
