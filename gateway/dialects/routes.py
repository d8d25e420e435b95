"""The model routes: each one's dialect, and the worker's route that serves it."""

from typing import NamedTuple

from gateway.dialects.dialect import Dialect
from gateway.dialects.messages import MESSAGES
from gateway.dialects.openai import OPENAI
from gateway.dialects.responses import RESPONSES
from storage.vocabulary import Route


class ModelRoute(NamedTuple):
    dialect: Dialect
    upstream: Route


COUNT_TOKENS = "messages/count_tokens"
MODEL_ROUTES = {
    "chat/completions": ModelRoute(OPENAI, "chat"),
    "completions": ModelRoute(OPENAI, "completions"),
    "messages": ModelRoute(MESSAGES, "chat"),
    COUNT_TOKENS: ModelRoute(MESSAGES, "chat"),
    "responses": ModelRoute(RESPONSES, "chat"),
}
