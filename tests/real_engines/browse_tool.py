"""A tool, and a grammar that makes the small model call it."""

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "browse",
            "description": "Open a page",
            "parameters": {
                "type": "object",
                "properties": {"url": {"type": "string"}, "headless": {"type": "boolean"}},
                "required": ["url", "headless"],
            },
        },
    }
]

FORCED_CALL = {  # in vLLM's terms
    "structured_outputs": {
        "regex": r"[A-Za-z]{2,8}\.<tool_call>\n"
        r'\{"name": "browse", "arguments": \{"url": "[a-z]{3,6}", "headless": (true|false)\}\}'
        r"\n</tool_call>"
    }
}
FORCED_CALLS = {"vllm": FORCED_CALL, "sglang": {"regex": FORCED_CALL["structured_outputs"]["regex"]}}
