"""Images that a request carries as base64, and the short names that stand for them inside Pane.

    as sent     "url":"data:image/png;base64,iVBORw0KGgoAAAANSUhEUg..."
    as kept     "url":"data:image/png;base64,pane-sha256-9f86d081..."

A rollout with screenshots sends all of them again with each turn. With names in their place its requests are small,
so they are translated, compared and stored like any other. The worker gets the bytes that the harness sent.
"""

import base64
import re
from collections.abc import Callable, Iterator
from hashlib import sha256

from storage.vocabulary import IMAGE_MARK

MARK = IMAGE_MARK.encode()
NAME = re.compile(rb"%s([0-9a-f]{64})" % MARK)
HINT = b"base64"  # every dialect writes this word beside an image

_WINDOW_BYTES = 1 << 20
_LONGEST_OPENING_BYTES = 256
# A quote inside a JSON string is escaped, so these match no message's text. The second is the Messages dialect's.
_OPENING = re.compile(
    rb'"(?:(?:image_)?url"\s*:\s*"data:image\\?/[\w.+-]{1,64};base64,|data"\s*:\s*"(?=iVBOR|\\?/9j|R0lGOD|UklGR))'
)


def base64_spans(body: bytes) -> Iterator[tuple[int, int] | None]:
    """Where each image's base64 starts and ends. Yields None after each MiB without one, so a caller can pause."""
    position = 0
    while position < len(body):
        if opening := _OPENING.search(body, position, position + _WINDOW_BYTES + _LONGEST_OPENING_BYTES):
            position = body.find(b'"', opening.end())
            if position < 0:
                return
            yield opening.end(), position
        else:
            position += _WINDOW_BYTES
            yield None


def put_back(
    text: bytes | memoryview, base64_of: Callable[[str], bytes | memoryview | None]
) -> list[bytes | memoryview]:
    """The text in pieces, with each known image's base64 in place of its name."""
    view, position = memoryview(text), 0
    pieces: list[bytes | memoryview] = []
    for name in NAME.finditer(text):
        if (image := base64_of(name[1].decode())) is not None:
            pieces += (view[position : name.start()], image)
            position = name.end()
    return [*pieces, view[position:]]


def names_in(text: bytes | memoryview) -> set[str]:
    return {name.decode() for name in NAME.findall(text)}


def named_url(url: str) -> str:
    """The URL with the image's name in place of its base64."""
    opening, separator, letters = url.partition(";base64,")
    if not (letters and opening.startswith("data:image/")):
        return url
    try:
        return opening + separator + IMAGE_MARK + sha256(base64.b64decode(letters, validate=True)).hexdigest()
    except ValueError:
        return url
