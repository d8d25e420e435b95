"""Anthropic's Messages API, which Claude Code and the anthropic SDK speak."""

from gateway.dialects.dialect import Dialect
from gateway.dialects.messages.reply import MessageWriter, error_body
from gateway.dialects.messages.request import to_chat

MESSAGES = Dialect("anthropic", to_chat, MessageWriter, error_body)
