"""Lifting the images out of a request, handing the new ones to the recorder, and putting them back for a worker."""

import asyncio
import binascii
import hashlib
import time
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from xxhash import xxh3_128

from gateway.dialects.inline_images import MARK, NAME, base64_spans, put_back
from gateway.engines.protocol import Pieces
from gateway.fleet.session import LiveSession
from gateway.http.joining import joined
from gateway.ipc.caller import Caller
from gateway.ipc.calls import KeepImage
from gateway.relay.session_life import SessionLife

MAX_LIFTED_IMAGES = 4096  # of one request; any further ones stay in its body

_STEP_S = 0.001
_SLICE_BYTES = 256 << 10


class Image(NamedTuple):
    base64: memoryview  # as the harness wrote it
    digest: int  # of that text; it takes a hundredth of the time that finding the image's name does


Images = Mapping[str, Image]  # by name
NO_IMAGES: Images = MappingProxyType({})


class _Pace:
    """Lets the loop run whenever a step's time is up."""

    def __init__(self) -> None:
        self._step_ends = time.monotonic() + _STEP_S

    async def rest_if_due(self) -> None:
        if time.monotonic() > self._step_ends:
            await asyncio.sleep(0)
            self._step_ends = time.monotonic() + _STEP_S


async def lift(body: bytes, session: LiveSession | None) -> tuple[bytes, Images]:
    """The body with names in place of its images. One that has a name of its own is left as it is."""
    view, pace, position = memoryview(body), _Pace(), 0
    pieces: list[bytes | memoryview] = []
    images: dict[str, Image] = {}
    for span in base64_spans(body):
        await pace.rest_if_due()
        if span is None:
            continue
        image = await _image_of(view[span[0] : span[1]], pace)
        name = (session.image_names.get(image.digest) if session else None) or await _name_of(image, pace)
        if name:
            images[name] = image
            pieces += (view[position : span[0]], MARK + name.encode())
            position = span[1]
            if len(pieces) == 2 * MAX_LIFTED_IMAGES:
                break
    if not images:
        return body, NO_IMAGES
    pieces.append(view[position:])
    for text in pieces[::2]:
        for start in range(0, len(text), _SLICE_BYTES):
            if NAME.search(text, start, start + _SLICE_BYTES + len(pieces[1])):
                return body, NO_IMAGES
            await pace.rest_if_due()
    return await joined(pieces), images


def with_images(images: Images, body: Pieces) -> Pieces:
    if not images:
        return body
    texts = {name: image.base64 for name, image in images.items()}
    return [part for piece in body for part in put_back(piece, texts.get)]


async def hand_over_images(recorder: Caller, session: LiveSession, life: SessionLife, images: Images) -> None:
    """Those that the recorder lacks. Retention may have removed a closed session, so that one's go again."""
    pace = _Pace()
    if session.closed or len(session.image_names) > 2 * MAX_LIFTED_IMAGES:
        session.image_names.clear()
    for name, image in images.items():
        if image.digest not in session.image_names:
            data = await joined(await _decoded(image.base64, pace))
            if life.deleted:
                return
            recorder.tell(KeepImage(session.id, session.facts.created_at, not session.closed, name, data))
            session.image_names[image.digest] = name
            await pace.rest_if_due()


async def _image_of(text: memoryview, pace: _Pace) -> Image:
    digest = xxh3_128()
    for start in range(0, len(text), _SLICE_BYTES):
        digest.update(text[start : start + _SLICE_BYTES])
        await pace.rest_if_due()
    return Image(text, digest.intdigest())


async def _name_of(image: Image, pace: _Pace) -> str | None:
    try:
        pieces = await _decoded(image.base64, pace)
    except binascii.Error:
        return None
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
        await pace.rest_if_due()
    return digest.hexdigest() if pieces else None


async def _decoded(text: memoryview, pace: _Pace) -> list[bytes]:
    """Raises binascii.Error unless encoding the bytes again gives the same JSON string."""
    pieces: list[bytes] = []
    left = b""
    for start in range(0, len(text), _SLICE_BYTES):
        letters = left + text[start : start + _SLICE_BYTES]
        if b"\\" in letters:
            letters = letters.replace(b"\\/", b"/")
        is_last = start + _SLICE_BYTES >= len(text)
        # Padding, and an escape that the slice cuts in two, wait for the next slice.
        end = len(letters) if is_last else (len(letters) - 1) // 4 * 4
        letters, left = letters[:end], letters[end:]
        piece = binascii.a2b_base64(letters, strict_mode=True)
        last_group = binascii.b2a_base64(piece[-(len(piece) % 3 or 3) :], newline=False)
        if letters[-4:] != last_group or (len(piece) % 3 and not is_last):
            raise binascii.Error("the padding is not the usual one")
        pieces.append(piece)
        await pace.rest_if_due()
    return pieces
