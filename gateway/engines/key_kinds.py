"""The types, conditions and kinds of row that the engines' key tables are written in."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta

from gateway.engines.key_table import Effect, Key
from gateway.engines.request import Request
from gateway.engines.strict_tools import has_strict_tool
from gateway.engines.values import as_float


# Skimmed as one of these two, a large schema or a long list of ids costs the relay nothing.
class Typed(TypedDict, total=False):
    type: Any


class AnyList(msgspec.Struct, array_like=True):
    """Takes any array, and keeps none of it."""


class Format(TypedDict):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]


Other = str | AnyList | float | bool | None
Object = dict[str, Any]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
CountOrAll = Annotated[int, Meta(ge=-1)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Text = Annotated[str, Meta(min_length=1)]
TokenIdText = Annotated[str, Meta(pattern=r"^\s*\+?\d+\s*$")]

harmless = partial(Key, Effect.HARMLESS)
sampling = partial(Key, Effect.SAMPLING, stored=True)
prompt = partial(Key, Effect.PROMPT)
overrides_prompt = partial(Key, Effect.OVERRIDES_PROMPT)
constrains = partial(Key, Effect.CONSTRAINS)
tilts = partial(Key, Effect.TILTS, stored=True)
steers = partial(Key, Effect.STEERS, stored=True)

# OpenAI's SDKs send these, and the engines ignore them.
IGNORED = dict.fromkeys(
    """metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention verbosity
    modalities prediction web_search_options""".split(),
    harmless(),
)


def has_format(keys: Mapping[str, Any]) -> bool:
    wanted = keys.get("response_format")
    return isinstance(wanted, dict) and wanted.get("type") != "text"


def may_call(request: Request) -> bool:
    return request.has_tools and request.options.get("tool_choice") != "none"


def may_call_strictly(request: Request) -> bool:
    return request.tools is not None and may_call(request) and has_strict_tool(request.tools)


def has_bias(request: Request) -> bool:
    bias = request.options["logit_bias"]
    return isinstance(bias, dict) and any(as_float(value) != 0 for value in bias.values())
