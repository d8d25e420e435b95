"""A model request as the rest of Pane sees it, whichever engine it goes to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from gateway.engines.values import as_bool, as_int
from storage.vocabulary import Route

# Left out of a request, these come from the model's generation_config.json, so they are unknown.
CORE_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens", "seed")


class RequestHead(msgspec.Struct, omit_defaults=True):
    """The little that the relay reads of a request."""

    route: Route
    stream: bool = False
    n: int = 1
    prompts: int = 1
    model: str | None = None
    max_tokens: int | None = None
    empty: bool = False  # the body has no keys at all
    has_replies: bool = False  # whether the request may continue an earlier turn
    keys: dict[str, Any] = {}  # those that an engine wants skimmed, if the request has them

    @property
    def streams_usage(self) -> bool:
        options = self.keys.get("stream_options")
        return isinstance(options, dict) and is_true(options.get("include_usage"))


@dataclass(slots=True)
class Request:
    """What the recorder reads of a request. Each message stays raw JSON."""

    messages: Sequence[msgspec.Raw]
    tools: msgspec.Raw | None
    prompt: msgspec.Raw
    options: dict[str, Any]  # the other known keys that are not null, as the engine reads them
    sampling: dict[str, Any]  # these two are parts of `options`
    template_arguments: dict[str, Any]
    names: Sequence[str]  # of every key that is not null, known or not

    @property
    def model(self) -> str:
        return str(self.options.get("model", ""))

    @property
    def has_tools(self) -> bool:
        return self.tools is not None and b"{" in bytes(memoryview(self.tools)[:64])

    def text_prompts(self) -> list[str]:
        """The prompts of a completions request; none if they are token ids."""
        try:
            prompts = msgspec.json.decode(self.prompt, type=str | list[str] | None)
        except msgspec.ValidationError:
            return []
        return [prompts] if isinstance(prompts, str) else list(prompts or ())


def is_true(value: Any) -> bool:
    return as_bool(value) is True


def count_of(n: Any) -> int:
    return max(1, as_int(n) or 1)
