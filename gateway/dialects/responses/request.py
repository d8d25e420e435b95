"""A Responses request as a chat request."""

import re
from typing import Literal

import msgspec

from gateway.dialects.dialect import Translation, is_json_object, read_as
from gateway.dialects.message_builder import Call, Json, MessageBuilder, Part, image
from gateway.dialects.responses.tools import Toolbox, custom_arguments, function_name
from gateway.dialects.stretch import Stretch
from gateway.dialects.warm_up import WARM_UP, WARM_UP_TOKENS
from gateway.http.refusal import Refusal
from storage.vocabulary import Note

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
# Keys that chat takes unchanged. All but the first three are the engines' own, which a client sends as `extra_body`.
_PASSED_ON = (
    *("model", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "presence_penalty"),
    *("frequency_penalty", "repetition_penalty", "chat_template_kwargs"),
)
_WITHOUT_EFFECT = (
    *("client_metadata", "prompt_cache_key", "prompt_cache_retention"),
    *("safety_identifier", "service_tier", "stream_options", "user"),
)
_OUR_ITEM_ID = re.compile(r"(?:rs|msg|fc|ctc)_([0-9a-f]{24})_\d+")


class _Format(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class _Text(msgspec.Struct):
    format: _Format | None = None
    verbosity: str | None = None


class _Reasoning(msgspec.Struct):
    effort: str | None = None
    mode: str | None = None
    context: str | None = None


class _CacheOptions(msgspec.Struct):
    prewarm: bool | None = None


class _Request(msgspec.Struct):
    input: str | list[Json] = []
    model: str | None = None
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = None
    stream: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    truncation: str | None = None
    metadata: Json | None = None
    prompt_cache_options: _CacheOptions | None = None


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Thought(msgspec.Struct):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None


class _FunctionCall(msgspec.Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(msgspec.Struct):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _Output(msgspec.Struct):
    output: str | list[_Part]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None


class _AdditionalTools(msgspec.Struct):
    tools: list[Json]


_KNOWN = {*_Request.__struct_fields__, *_PASSED_ON, *_WITHOUT_EFFECT}


def to_chat(body: Json, left_out: Stretch | None = None) -> Translation:
    for key in _STATEFUL:
        if body.get(key):
            raise Refusal(
                400, "not_supported", f"{key}: no responses are stored; send the whole input each time"
            )
    request = read_as(body, _Request, "request")
    tools = list(request.tools or ())
    builder = _builder_of(request, tools, left_out)
    warm_up = bool(request.prompt_cache_options and request.prompt_cache_options.prewarm)
    if warm_up:
        builder.note(WARM_UP)
    notes = builder.notes() + _left_out(request, body)
    toolbox = Toolbox(tools, notes)
    choice = request.tool_choice and toolbox.choice(request.tool_choice)
    chat = {key: body.get(key) for key in _PASSED_ON} | {
        "messages": builder.messages(),
        "max_tokens": WARM_UP_TOKENS if warm_up else request.max_output_tokens,
        "stream": request.stream,
        "response_format": _response_format(request.text.format if request.text else None),
        "reasoning_effort": request.reasoning and request.reasoning.effort,
    }
    if not chat["messages"]:
        raise Refusal(400, "bad_request", "input: at least one message is required")
    if toolbox.functions:
        chat["tools"] = list(toolbox.functions.values())
        chat["tool_choice"] = choice or None
        chat["parallel_tool_calls"] = request.parallel_tool_calls
    # Tools and instructions are not echoed: they are large, and would cross the relay's loop with every reply.
    echo: Json = {key: body.get(key) for key in ("temperature", "top_p", "max_output_tokens", "metadata")} | {
        "model": request.model or "",
        "tools": [],
        "tool_choice": request.tool_choice or "auto",
        "parallel_tool_calls": request.parallel_tool_calls is not False,
    }
    return Translation(
        {key: value for key, value in chat.items() if value is not None},
        list(dict.fromkeys(notes)),
        {"echo": echo, "aliases": toolbox.aliases, "call_ids": builder.used_call_ids(), "warm_up": warm_up},
        next_stretch=builder.next_stretch(),
    )


def _left_out(request: _Request, body: Json) -> list[str]:
    names = [key for key, value in body.items() if value and key not in _KNOWN]
    if request.text and request.text.verbosity:
        names.append("text.verbosity")
    if request.reasoning and request.reasoning.mode not in (None, "standard"):
        names.append("reasoning.mode")
    if request.reasoning and request.reasoning.context not in (None, "auto"):
        names.append("reasoning.context")
    if request.truncation == "auto":
        names.append("truncation")
    # Reasoning goes out in the clear, so it needs no encrypted copy to come back.
    names += [f"include {name}" for name in request.include or () if name != "reasoning.encrypted_content"]
    return [Note.LEFT_OUT.because(name) for name in names]


def _response_format(wanted: _Format | None) -> Json | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "json_object"}
    if wanted.schema is None or not wanted.name:
        raise Refusal(400, "bad_request", "text.format: json_schema needs a name and a schema")
    described = msgspec.to_builtins(wanted)
    return {"type": described.pop("type"), "json_schema": described}


def _builder_of(request: _Request, tools: list[Json], left_out: Stretch | None) -> MessageBuilder:
    """Tools that the input brings are added to `tools`."""
    builder = MessageBuilder(left_out)
    builder.system(request.instructions or "")
    if isinstance(request.input, str):
        builder.user([request.input])
    else:
        for at, item in enumerate(request.input):
            builder.begin_item(at)
            if item.get("type") == "additional_tools":
                builder.keep_out_of_stretches()
                builder.note(Note.EDITED.because("additional tools are listed with the others"))
                tools += read_as(item, _AdditionalTools, f"input[{at}]").tools
            else:
                _add_item(builder, item, f"input[{at}]")
    return builder


def _add_item(builder: MessageBuilder, item: Json, field: str) -> None:
    ours = _OUR_ITEM_ID.fullmatch(str(item.get("id")))
    reply_id = ours[1] if ours else None
    match kind := item.get("type") or "message":
        case "message":
            message = read_as(item, _Message, field)
            if message.role == "user":
                builder.user(_parts(message.content, field))
            elif message.role == "assistant":
                builder.assistant(text="".join(_texts(message.content, field)), reply_id=reply_id)
            else:
                builder.system("\n\n".join(_texts(message.content, field)))
        case "reasoning":
            thought = read_as(item, _Thought, field)
            if thought.content:
                builder.assistant(reasoning="".join(_texts(thought.content, field)), reply_id=reply_id)
            elif thought.summary or thought.encrypted_content:
                builder.note(Note.LEFT_OUT.because("reasoning that is only summarised or encrypted"))
        case "function_call":
            call = read_as(item, _FunctionCall, field)
            builder.assistant(call=_call(call, _renderable(call.arguments, builder)), reply_id=reply_id)
        case "custom_tool_call":
            custom = read_as(item, _CustomCall, field)
            builder.assistant(call=_call(custom, custom_arguments(custom.input)), reply_id=reply_id)
        case "function_call_output" | "custom_tool_call_output":
            output = read_as(item, _Output, field)
            name = function_name(output.namespace, output.name) if output.name else None
            builder.tool_result(output.call_id, _parts(output.output, field), name)
        case _:
            raise Refusal(400, "not_supported", f"{field}: items of type {kind!r} are not supported")


def _call(item: _FunctionCall | _CustomCall, arguments: str) -> Call:
    return Call(item.call_id, function_name(item.namespace, item.name), arguments)


def _renderable(arguments: str, builder: MessageBuilder) -> str:
    """Chat templates take only objects, and one broken call must not fail every later turn."""
    if is_json_object(arguments := arguments or "{}"):
        return arguments
    builder.note(Note.EDITED.because("a call's malformed arguments are wrapped in an object"))
    return msgspec.json.encode({"malformed_arguments": arguments}).decode()


def _parts(content: str | list[_Part], field: str) -> list[Part]:
    return [content] if isinstance(content, str) else [_part(part, field) for part in content]


def _part(part: _Part, field: str) -> Part:
    if part.type == "input_image":
        if not part.image_url:
            raise Refusal(400, "not_supported", f"{field}: an image needs an image_url; no files are stored")
        return image(part.image_url)
    if part.type not in ("input_text", "output_text", "reasoning_text", "text", "refusal"):
        raise Refusal(400, "not_supported", f"{field}: content of type {part.type!r} is not supported")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise Refusal(400, "bad_request", f"{field}: content of type {part.type!r} lacks its text")
    return text


def _texts(content: str | list[_Part], field: str) -> list[str]:
    parts = _parts(content, field)
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts):
        raise Refusal(400, "not_supported", f"{field}: only user messages and tool outputs take images")
    return texts
