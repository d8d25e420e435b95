"""The images, audio and video in a conversation."""

import re
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from gateway.sessions.conversation import TEXT_PARTS, Conversation
from gateway.sessions.tree import Node
from storage.rows import Media, Turn
from storage.vocabulary import IMAGE_MARK, Note

_DATA_URL = re.compile(rf"data:([\w.+-]{{1,32}}/[\w.+-]{{1,64}})(?:;base64,{IMAGE_MARK}([0-9a-f]{{64}})\Z)?")
_NO_MEDIA = (*TEXT_PARTS, "thinking", "refusal", "tool_reference")


class Part(NamedTuple):
    media: Media  # with no range yet
    image_url: str | None  # None if it is no image that can be given by its URL


def parts_in(conversation: Conversation, start: int = 0) -> Iterator[Part]:
    """From the message at `start` on. Only the messages that have media are parsed."""
    prefixes = conversation.prefixes
    for position in range(start, len(conversation.messages)):
        if prefixes[position + 1].media != prefixes[position].media:
            for part in conversation.message(position)["content"]:
                if isinstance(part, dict) and part.get("type") not in _NO_MEDIA:
                    yield _part_of(part)


def _part_of(part: dict[str, Any]) -> Part:
    name = str(part.get("type") or next(iter(part), ""))
    kind = next((kind for kind in ("image", "audio", "video") if kind in name), None)
    source = part.get(name) or part.get("image_url")
    url = source.get("url") if isinstance(source, dict) else source
    unknown = Media(None, f"{kind or 'application'}/*")
    if not isinstance(url, str):
        return Part(unknown, None)
    inline = _DATA_URL.match(url)
    return Part(Media(inline[2], inline[1]) if inline else unknown, url if kind == "image" else None)


def place_media(
    turn: Turn,
    conversation: Conversation,
    extended: Node | None,
    ranges: Sequence[tuple[int, int]] | None,
    stored: Container[str | None],
) -> None:
    """Lists the media that the turn adds to those of the turn that it extends. `ranges` are of all of them.

    A name that is not among `stored` was written by the harness, and stands for no bytes.
    """
    known: Sequence[Media] = ()
    start = 0
    if extended and ranges and any(media.offset is None for media in extended.media):
        extended = None  # all are listed again, now with the ranges that the next bridge needs
    if extended and extended.media and extended.message_count <= len(conversation.messages):
        turn.media_base_id, known, start = extended.turn.trace_id, extended.media, extended.message_count
    new = [
        media if media.sha256 in stored else Media(None, media.mime)
        for media, _ in parts_in(conversation, start)
    ]
    if ranges is not None and len(ranges) == len(known) + len(new):
        new = [
            msgspec.structs.replace(media, offset=offset, length=length)
            for media, (offset, length) in zip(new, ranges[len(known) :], strict=True)
        ]
    turn.new_media = new
    if lacking := {media.mime.partition("/")[0] for media in (*known, *new) if media.sha256 is None}:
        kinds = " and ".join(sorted(lacking))
        turn.notes.append(Note.MEDIA_NOT_STORED.because(f"Pane does not have the bytes of its {kinds} parts"))
