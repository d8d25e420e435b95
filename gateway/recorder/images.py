"""Storing the images that the relay lifts out of requests, and putting them back into what a worker is asked."""

import asyncio
import base64
from collections.abc import Callable, Collection

from gateway.dialects import inline_images
from gateway.exact.turn_boundary import Declined
from gateway.http.joining import joined
from gateway.ipc.calls import KeepImage
from gateway.recorder.tree_cache import TreeCache
from storage import writing
from storage.async_reading import AsyncReader
from storage.writer import Writer


class ImageStore:
    def __init__(
        self, reader: AsyncReader, writer: Writer, trees: TreeCache, on_growth: Callable[[str, int], None]
    ) -> None:
        """`on_growth` is given a session's id, and the bytes that the session takes in the store."""
        self._reader = reader
        self._writer = writer
        self._trees = trees
        self._on_growth = on_growth
        self._uncommitted: dict[str, bytes] = {}

    def keep(self, call: KeepImage) -> "asyncio.Future[None]":
        """Submitted at once, so that it is stored before a turn or a deletion that was sent after it."""
        self._uncommitted[call.sha256] = call.data
        committed = self._writer.submit(
            lambda db: writing.add_image(
                db, call.session_id, call.created_at, call.sha256, call.data, live=call.live
            )
        )
        return asyncio.ensure_future(self._count(call, committed))

    async def _count(self, call: KeepImage, committed: "asyncio.Future[bool]") -> None:
        try:
            is_new = await committed
        finally:
            self._uncommitted.pop(call.sha256, None)
        if is_new and (
            tree := self._trees.cached(call.session_id)
        ):  # any other is measured when it is loaded
            tree.stored_bytes += len(call.data)
            self._on_growth(call.session_id, tree.stored_bytes)

    async def put_back(self, lifted: Collection[str], text: bytes) -> bytes:
        """Only for the names in `lifted`, or a harness could read any image by writing its name."""
        if not lifted:
            return text
        encoded: dict[str, bytes] = {}
        for name in inline_images.names_in(text).intersection(lifted):
            data = self._uncommitted.get(name) or await self._reader.image(name)
            if data is None:
                raise Declined("an image of the request is no longer stored")
            encoded[name] = base64.b64encode(data)
            await asyncio.sleep(0)
        return await joined(inline_images.put_back(text, encoded.get))
