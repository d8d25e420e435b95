"""Renders a chat template as transformers does, from messages prepared as vLLM prepares them."""

import json
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gateway.simulator.images import IMAGE
from gateway.simulator.options import Options
from gateway.simulator.protocol import ApiError, Json, RenderRequest

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


class _GenerationTag(Extension):
    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@lru_cache(maxsize=64)
def compile_template(source: str | None) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment.from_string(source or Path(__file__).with_name("chatml.jinja").read_text())


def has_media(messages: list[Json]) -> bool:
    return any(
        isinstance(part, dict) and part.get("type") not in _TEXT_PARTS
        for message in messages
        if isinstance(message.get("content"), list)
        for part in message["content"]
    )


def _part_text(options: Options, part: str | Json) -> str:
    if isinstance(part, str):
        return part
    kind = part["type"]
    if kind == "image_url" and options.vision:
        return IMAGE
    return str(part.get("text", part.get(kind, ""))) if kind in _TEXT_PARTS else f"<{kind}>"


def _with_parsed_arguments(call: Json) -> Json:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _prepare(options: Options, message: Json) -> Json:
    content = message.get("content") or ""
    prepared = {
        "role": message["role"],
        "content": content
        if isinstance(content, str)
        else "\n".join(_part_text(options, part) for part in content),
    }
    if message.get("tool_calls"):
        prepared["tool_calls"] = [_with_parsed_arguments(call) for call in message["tool_calls"]]
    if options.is_sglang:
        if (reasoning := message.get("reasoning_content")) is not None:
            prepared["reasoning_content"] = reasoning
    elif (reasoning := message.get("reasoning") or message.get("reasoning_content")) is not None:
        prepared["reasoning"] = prepared["reasoning_content"] = reasoning
    return prepared | {key: message[key] for key in ("tool_call_id", "name") if key in message}


def render(options: Options, conversation: RenderRequest, route_arguments: Json) -> str:
    """`route_arguments` are the template variables that the chat route passes on and /tokenize does not."""
    try:
        text = compile_template(options.chat_template).render(
            {"bos_token": options.bos_token, "eos_token": options.eos_token, "documents": None}
            | route_arguments
            | (conversation.chat_template_kwargs or {})
            | {
                "messages": [_prepare(options, message) for message in conversation.messages or ()],
                "tools": conversation.tools,
                "add_generation_prompt": conversation.add_generation_prompt,
            }
        )
    except KeyError as error:
        raise ApiError(f"A message lacks the field {error}.") from error
    except (TemplateError, ValueError, TypeError, AttributeError) as error:
        raise ApiError(str(error)) from error
    if conversation.continue_final_message and conversation.messages:
        before, last, _ = text.rpartition(
            _prepare(options, conversation.messages[-1])["content"].strip() or text
        )
        return before + last
    return text


def turn_opening(options: Options) -> str:
    """The generation prompt, or nothing if the template does not show it apart."""
    asked = [{"role": "user", "content": "."}]
    try:
        closed, opened = (
            render(options, RenderRequest(messages=asked, add_generation_prompt=each), {})
            for each in (False, True)
        )
    except ApiError:
        return ""
    return opened[len(closed) :] if opened.startswith(closed) else ""
