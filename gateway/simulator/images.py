"""Images in the simulated model's prompt. The template writes one id for each, which is then expanded:

a b <|image|> c    becomes    a b <|image_start|> <|image|> <|image|> <|image|> <|image_end|> c
"""

import base64
import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from gateway.simulator.protocol import ApiError, Json
from gateway.simulator.tokenizer import Tokenizer

IMAGE, START, END = IMAGE_TOKENS = ("<|image|>", "<|image_start|>", "<|image_end|>")


class Image(NamedTuple):
    sha256: str
    offset: int
    length: int  # with both markers


class Prompt(list[int]):
    images: tuple[Image, ...] = ()


def urls_in(messages: list[Json]) -> list[str]:
    parts = (part for each in messages if isinstance(each.get("content"), list) for part in each["content"])
    sources = [
        part.get("image_url") for part in parts if isinstance(part, dict) and part["type"] == "image_url"
    ]
    return [str(source.get("url") if isinstance(source, dict) else source) for source in sources]


def _sha256_of(url: str) -> str:
    """Nothing is fetched: any other URL stands for its own pixels."""
    try:
        data = (
            base64.b64decode(url.partition(",")[2], validate=True)
            if url.startswith("data:")
            else url.encode()
        )
    except ValueError as error:
        raise ApiError(f"The image cannot be read: {error}") from error
    return hashlib.sha256(data).hexdigest()


def expanded(tokenizer: Tokenizer, ids: list[int], urls: list[str], surplus: int = 0) -> Prompt:
    """As in vLLM, the first such ids are expanded, even if they are part of an expansion already."""
    image, start, end = (tokenizer.special_ids[token] for token in IMAGE_TOKENS)
    prompt, position = Prompt(), 0
    for sha256 in map(_sha256_of, urls):
        try:
            at = ids.index(image, position)
        except ValueError:
            raise ApiError("The prompt has fewer image placeholders than images.") from None
        prompt += ids[position:at]
        tokens = [start, *[image] * (4 + int(sha256[0], 16) + surplus), end]
        prompt.images += (Image(sha256, len(prompt), len(tokens)),)
        prompt += tokens
        position = at + 1
    prompt += ids[position:]
    return prompt


def images_in(ids: list[int]) -> tuple[Image, ...]:
    return ids.images if isinstance(ids, Prompt) else ()


def with_pixels(ids: list[int], images: Iterable[Image] | None = None) -> list[int]:
    """The context that logprobs and experts depend on: each image's range holds a number made of its bytes."""
    context = list(ids)
    for sha256, offset, length in images_in(ids) if images is None else images:
        context[offset : offset + length] = [int(sha256[:8], 16)] * length
    return context
