"""The page's own files. They hold nothing recorded, so the relay lets them out without a key."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from gateway.http.routes import RouteTable

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # With Trusted Types required and no policy allowed, the browser refuses to parse any string as markup.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}

ROUTES = RouteTable("api")


@ROUTES.get("/ui", needs_key=False, flush="nothing")
@ROUTES.get("/ui/{name}", needs_key=False, flush="nothing")
def page_file(request: Request, name: str = "index.html") -> Response:
    for path in _FOLDER.iterdir():
        if path.name == name and path.suffix in _MEDIA_TYPES:
            return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])
    raise HTTPException(404)


@ROUTES.get("/ui/", needs_key=False, flush="nothing")
async def drop_slash(request: Request) -> Response:
    """The page's addresses are relative to /ui, so that it also works under a proxy's prefix."""
    return RedirectResponse("../ui")
