"""The variables by which a harness that runs as a command finds its session."""

import os
from typing import Any

# The agent must not inherit these. Pane's keys and its config file would open more than the agent's own session,
# and a harness would send ANTHROPIC_AUTH_TOKEN in place of its session's key.
_WITHHELD = ("PANE_ADMIN_KEY", "PANE_API_KEY", "PANE_WORKER_KEY", "PANE_CONFIG", "ANTHROPIC_AUTH_TOKEN")


def environment_for(
    session_id: str, base_url: str, key: str, workers: list[dict[str, Any]]
) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    environment.setdefault("ENABLE_TOOL_SEARCH", "false")  # it would change Claude Code's tools midway
    # Tracing would post the key and the rollout to OpenAI.
    environment.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
    if lengths := [worker["max_model_len"] for worker in workers if worker["max_model_len"]]:
        environment.setdefault("CLAUDE_CODE_MAX_CONTEXT_TOKENS", str(min(lengths)))
    if models := [model for worker in workers for model in worker["models"]]:
        # Claude Code ignores CLAUDE_CODE_MAX_CONTEXT_TOKENS under a Claude model's name, so give it the worker's.
        environment.setdefault("ANTHROPIC_MODEL", models[0])
    return environment | {
        "PANE_SESSION_ID": session_id,
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": key,
    }
