"""A row of verl's dataset as an agent's task."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from PIL import Image


def task_from(row: Mapping[str, Any]) -> dict[str, Any]:
    """In plain types, so that a command can get it as JSON. `raw_prompt` can be sent to the chat route as it is."""
    task = {name: _plain(value) for name, value in row.items() if name != "dummy_tensor"}
    for message in task.get("raw_prompt", ()):
        if isinstance(message.get("content"), list):
            message["content"] = [_chat_part(part) for part in message["content"]]
    return task


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return _plain(value.tolist()) if hasattr(value, "tolist") else value


def _chat_part(part: dict[str, Any]) -> dict[str, Any]:
    if part.get("type") != "image":
        return part
    image = part["image"]
    if not (isinstance(image, str) and image.startswith(("http://", "https://", "data:"))):
        opened = Image.open(image.removeprefix("file://")) if isinstance(image, str) else image
        opened.convert("RGB").save(encoded := io.BytesIO(), "PNG")
        image = f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": image}}
