"""The request fields that the simulator reads, and vLLM's error bodies."""

import json
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

Json = dict[str, Any]
T = TypeVar("T")
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Fault = Literal[
    "drop_ids",
    "no_ids",
    "no_logprobs",
    "floored_logprob",
    "null_logprob",
    "positive_logprob",
    "missing_choice",
    "reset_before_headers",
    "reset_after_headers",
    "reset_after_events",
    "early_end",
    "abort",
    "error",
    "unhealthy",
    "repeat_call_ids",
]


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, kind: str = "BadRequestError", param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        printable = message.encode(errors="backslashreplace").decode()
        self.body = {"error": {"message": printable, "type": kind, "param": param, "code": status}}

    def body_for(self, engine: str) -> Json:
        return {"object": "error", **self.body["error"]} if engine == "sglang" else self.body


def bad_parameter(message: str, name: str, value: object = None) -> ApiError:
    shown = "" if value is None else f", value={value}"
    return ApiError(f"{message} (parameter={name}{shown})", param=name)


class Script(Struct, forbid_unknown_fields=True):
    text: str | Annotated[list[str], Meta(min_length=1)] | None = None
    token_delay_s: float | None = None
    hold: str | None = None
    hold_at: Count | None = None
    finish_reason: str | None = None
    fault: Fault | None = None
    after: Count = 2
    status: Annotated[int, Meta(ge=400, le=599)] = 500
    match: str = ""
    times: Positive = 1


class RenderRequest(Struct, kw_only=True):
    """The body of /tokenize, and the part of a model call that makes its prompt."""

    model: str | None = None
    prompt: Any = None
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: Json | None = None
    return_token_strs: bool | None = False


class StreamOptions(Struct):
    include_usage: bool | None = False


class GenerationRequest(RenderRequest, kw_only=True):
    """The body of /v1/chat/completions or /v1/completions. The other routes that run the model are read into it."""

    n: Positive | None = 1
    seed: int | None = None
    temperature: Any = None
    top_k: int | None = None
    allowed_token_ids: list[Count] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    stream_interval: Positive | None = None
    echo: bool | None = False
    logprobs: bool | int | str | None = None  # text is read by `check_call`
    top_logprobs: Count | None = None
    logprob_token_ids: list[Count] | None = None
    thinking_token_budget: Annotated[int, Meta(ge=-1)] | None = None
    prompt_logprobs: Count | None = None
    return_token_ids: bool | None = False
    return_weight_versions: bool | None = False
    return_tokens_as_token_ids: bool | None = False
    routed_experts_prompt_start: Count = 0
    content_parts: list[Json] | None = None  # of the token route
    include_reasoning: bool = True
    reasoning_effort: str | None = None
    documents: list[Json] | None = None
    tool_choice: str | Json | None = None
    response_format: Json | None = None
    kv_transfer_params: Json | None = None
    cache_salt: str | None = None
    sim: Script | None = None
    # Only SGLang reads these.
    input_ids: Any = None
    lora_path: str | None = None
    return_input_ids_in_sglext: bool | None = False
    return_output_ids_in_sglext: bool | None = False
    return_meta_info: bool = False
    return_sampling_mask: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: Count = 0

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def top_count(self) -> int:
        """The chat route has a key of its own for this number."""
        return self.top_logprobs or (self.logprobs if type(self.logprobs) is int else 0)

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"


def validation_error(kind: str, where: str, message: str, **details: object) -> ApiError:
    problem = {"type": kind, "loc": where, "msg": message, **details}
    return ApiError(f"1 validation error:\n  {problem}", kind="Bad Request", param=where)


def parse(body: bytes, shape: type[T]) -> T:
    # The standard parser, as in vLLM: it takes a byte-order mark and NaN, and the last duplicate key wins.
    try:
        return msgspec.convert(json.loads(body), shape, strict=False)
    except json.JSONDecodeError as error:
        details = {"input": "<dict of 0 items>", "ctx": {"error": error.msg}}
        raise validation_error("json_invalid", f"body.{error.pos}", "JSON decode error", **details) from error
    except msgspec.ValidationError as error:
        raise validation_error("value_error", "body", str(error)) from error
    except (ValueError, RecursionError) as error:
        raise ApiError("There was an error parsing the body", kind="Bad Request") from error
