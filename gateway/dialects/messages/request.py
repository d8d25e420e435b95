"""Turns a Messages request into a chat completions request."""

import json
from typing import Annotated, Any, Literal

import msgspec

from gateway.dialects.dialect import Translation, read_as
from gateway.dialects.message_builder import Call, Json, MessageBuilder, Part, image
from gateway.dialects.stretch import Stretch
from gateway.dialects.warm_up import WARM_UP, WARM_UP_TOKENS
from gateway.http.refusal import Refusal
from storage.vocabulary import Note

_BILLING_LINE = "x-anthropic-billing-header:"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Tools that Anthropic runs. Its other built-in ones are run by the harness, but come with no schema.
_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset")
_HOSTED_FIELDS = ("container", "mcp_servers")


class _Source(msgspec.Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: Any = None


class _Block(msgspec.Struct):
    """Any content block, so that one of an unknown type can be refused by name."""

    type: str
    text: str | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json | None = None
    tool_use_id: str = ""
    tool_name: str = ""
    content: Any = None
    is_error: bool | None = None
    status: str | None = None
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None
    cache_control: Any = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: Any = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class _Request(msgspec.Struct):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    model: str | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None  # these two are not Anthropic's, but the engines take them
    chat_template_kwargs: Json | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    output_format: Json | None = None  # the beta's name for output_config.format


def to_chat(body: Json, left_out: Stretch | None = None) -> Translation:
    request = read_as(body, _Request, "request")
    builder = MessageBuilder(left_out)
    for name, value in body.items():
        if value and name in _HOSTED_FIELDS:
            raise Refusal(400, "not_supported", f"{name} needs Anthropic's servers.")
        if value is not None and name not in _Request.__struct_fields__:
            builder.note(Note.LEFT_OUT.because(name[:64]))
    _add_system(builder, _blocks(builder, request.system or []))
    for position, message in enumerate(request.messages):
        builder.begin_item(position)
        _add_message(builder, message, f"messages.{position}")
    messages = builder.messages()
    if not messages:
        raise Refusal(400, "bad_request", "messages has no content.")
    warm_up = request.max_tokens == 0
    if warm_up:
        builder.note(WARM_UP)
    settings = {
        "model": request.model,
        "max_tokens": WARM_UP_TOKENS if warm_up else request.max_tokens,
        "stream": request.stream,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k,
        "seed": request.seed,
        "chat_template_kwargs": request.chat_template_kwargs,
        "stop": request.stop_sequences or None,
        "response_format": _response_format(builder, request),
    }
    chat: Json = {name: value for name, value in settings.items() if value is not None}
    chat |= {"messages": messages, **_tool_settings(builder, request)}
    prefill = request.messages[-1].role == "assistant"
    if prefill and "tool_calls" in messages[-1]:
        raise Refusal(400, "bad_request", "messages ends with a tool_use that has no tool_result.")
    if request.thinking:
        builder.note(Note.LEFT_OUT.because("thinking (the chat template decides whether the model reasons)"))
    context = {"model": request.model, "call_ids": builder.used_call_ids(), "warm_up": warm_up}
    return Translation(chat, builder.notes(), context, prefill, builder.next_stretch())


def _blocks(builder: MessageBuilder, content: str | list[_Block]) -> list[_Block]:
    if isinstance(content, str):
        return [_Block("text", content)]
    if any(block.cache_control for block in content):
        builder.note(Note.LEFT_OUT.because("cache_control"))
    return content


def _text(block: _Block, where: str) -> str:
    if block.type != "text":
        raise Refusal(400, "not_supported", f"{where}: a block of type {block.type!r} cannot be served here.")
    if block.text is None:
        raise Refusal(400, "bad_request", f"{where}: a text block needs text.")
    return block.text


def _add_system(builder: MessageBuilder, blocks: list[_Block], where: str = "system") -> None:
    for block in blocks:
        text = _text(block, where)
        if text.startswith(_BILLING_LINE):
            builder.note(Note.LEFT_OUT.because("the billing line"))
            text = text.partition("\n")[2]
        builder.system(text)


def _add_message(builder: MessageBuilder, message: _Message, where: str) -> None:
    blocks = _blocks(builder, message.content or "")
    if message.role == "system":
        _add_system(builder, blocks, where)
        return
    for block in blocks:
        if message.role == "assistant":
            _add_said(builder, block, where)
        elif block.type == "tool_result":
            builder.tool_result(block.tool_use_id, _result(builder, block, where))
        else:
            builder.user(_parts(builder, block, where))


def _add_said(builder: MessageBuilder, block: _Block, where: str) -> None:
    if block.type == "thinking":
        builder.assistant(reasoning=block.thinking)
    elif block.type == "redacted_thinking":
        builder.note(Note.LEFT_OUT.because("redacted_thinking"))
        builder.assistant()
    elif block.type == "tool_use":
        if not block.id or block.input is None:
            raise Refusal(400, "bad_request", f"{where}: a tool_use block needs id and input.")
        arguments = json.dumps(block.input, ensure_ascii=False)
        builder.assistant(call=Call(block.id, block.name, arguments))
    else:
        builder.assistant(text=_text(block, where))


def _inner_blocks(builder: MessageBuilder, content: Any, where: str) -> list[_Block]:
    """The content of a tool result, a search result or a document."""
    if not isinstance(content, str):
        content = read_as([] if content is None else content, list[_Block], f"{where} content")
    return _blocks(builder, content)


def _result(builder: MessageBuilder, block: _Block, where: str) -> list[Part]:
    blocks = _inner_blocks(builder, block.content, f"{where}: tool_result")
    parts = [part for inner in blocks for part in _parts(builder, inner, where)]
    if block.status == "running":
        builder.note(Note.LEFT_OUT.because("a tool result's status 'running'"))
    if block.is_error or block.status == "failed":
        builder.note(Note.EDITED.because("is_error is sent as a first line, 'Error:'"))
        return ["Error:", *parts]
    return parts


def _parts(builder: MessageBuilder, block: _Block, where: str) -> list[Part]:
    source = block.source
    heading: tuple[str | None, ...]
    if block.type == "search_result" and isinstance(source, str):
        heading, content = (block.title, source), block.content
    elif block.type == "document" and isinstance(source, _Source) and source.type == "content":
        heading, content = (block.title, block.context), source.content
    else:
        return [_part(builder, block, where)]
    builder.note(Note.EDITED.because(f"a {block.type} is sent as text, without citations"))
    blocks = _inner_blocks(builder, content, f"{where}: {block.type}")
    return [*filter(None, heading), *(_part(builder, inner, where) for inner in blocks)]


def _part(builder: MessageBuilder, block: _Block, where: str) -> Part:
    if block.type == "tool_reference":
        builder.note(Note.EDITED.because("a tool_reference is sent as text"))
        return f"The tool {block.tool_name} is available."
    if block.type not in ("image", "document"):
        return _text(block, where)
    source = block.source
    if not isinstance(source, _Source):
        raise Refusal(400, "bad_request", f"{where}: the {block.type} block needs a source.")
    match block.type, source.type:
        case "image", "base64" if source.media_type and source.data:
            return image(f"data:{source.media_type};base64,{source.data}")
        case "image", "url" if source.url:
            return image(source.url)
        case "image", "base64" | "url":
            raise Refusal(400, "bad_request", f"{where}: the image's source is incomplete.")
        case "document", "text":
            builder.note(Note.EDITED.because("a document is sent as text, without citations"))
            return "\n".join(filter(None, (block.title, block.context, source.data)))
    raise Refusal(
        400, "not_supported", f"{where}: {block.type} sources of type {source.type!r} cannot be served."
    )


def _function(builder: MessageBuilder, tool: _Tool, where: str) -> Json | None:
    if tool.type not in (None, "custom"):
        if not str(tool.type).startswith(_HOSTED_TOOLS):
            raise Refusal(
                400, "not_supported", f"{where}: {tool.type} has no schema; send it as a custom tool."
            )
        builder.note(Note.LEFT_OUT.because(f"hosted tool {tool.type}"))
        return None
    if not tool.name or tool.input_schema is None:
        raise Refusal(400, "bad_request", f"{where} needs name and input_schema.")
    if tool.defer_loading:
        builder.note(Note.EDITED.because("deferred tools are loaded at once"))
    if tool.input_examples:
        builder.note(Note.LEFT_OUT.because("input_examples"))
    fields = {"description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
    return {"name": tool.name} | {name: value for name, value in fields.items() if value is not None}


def _tool_settings(builder: MessageBuilder, request: _Request) -> Json:
    listed = (_function(builder, tool, f"tools.{at}") for at, tool in enumerate(request.tools or ()))
    functions = [function for function in listed if function]
    choice = request.tool_choice
    if choice and choice.type == "tool" and all(function["name"] != choice.name for function in functions):
        raise Refusal(400, "not_supported", f"tool_choice names {choice.name!r}, which is not a custom tool.")
    if not functions:
        if choice and choice.type == "any":
            raise Refusal(400, "not_supported", "tool_choice 'any' needs a custom tool.")
        return {}
    settings: Json = {"tools": [{"type": "function", "function": function} for function in functions]}
    if choice:
        named = {"type": "function", "function": {"name": choice.name}}
        settings["tool_choice"] = _TOOL_CHOICES.get(choice.type, named)
        if choice.disable_parallel_tool_use:
            settings["parallel_tool_calls"] = False
    return settings


def _response_format(builder: MessageBuilder, request: _Request) -> Json | None:
    config = dict(request.output_config or {})
    asked = config.pop("format", None) or request.output_format
    for name in config:
        builder.note(Note.LEFT_OUT.because(f"output_config.{name[:64]}"))
    if asked is None:
        return None
    schema = read_as(asked, _Format, "output_config.format").schema
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}
