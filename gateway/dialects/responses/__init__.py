"""OpenAI's Responses API, as Codex and the Agents SDK speak it. No response is stored."""

from gateway.dialects.dialect import Dialect
from gateway.dialects.responses.reply import ResponseWriter, error_body
from gateway.dialects.responses.request import to_chat

RESPONSES = Dialect("responses", to_chat, ResponseWriter, error_body, items_key="input")
