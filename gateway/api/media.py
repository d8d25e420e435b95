"""The bytes of the images that samples name."""

import re

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.store import store_of
from gateway.http.refusal import Refusal
from gateway.http.routes import RouteTable
from storage import media

ROUTES = RouteTable("api")

# The type is read from the bytes. If a harness could choose it, it could have a browser run a script here.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}
_ANY_TYPE = "application/octet-stream"


@ROUTES.get("/media/{sha256}", "Get an image", reply=_ANY_TYPE)
def get_media(request: Request, sha256: str) -> Response:
    """The id is the [image's](signals.md#images) SHA-256."""
    data = media.find(store_of(request).db, sha256)
    if data is None:
        raise Refusal(404, "media_not_found", f"No stored image has the SHA-256 {sha256!r}.")
    kind = next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, data)), _ANY_TYPE)
    return Response(data, media_type=kind, headers={"x-content-type-options": "nosniff"})
