"""Worker URLs."""

from urllib.parse import urlsplit


def split_worker_url(url: str) -> tuple[str, str]:
    """The server's root and the path of its OpenAI routes. Raises ValueError, naming the fault."""
    parts = urlsplit(url.strip())
    if parts.username is not None:
        raise ValueError("a worker URL cannot hold credentials; set PANE_WORKER_KEY")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url!r} is not a URL of the form http://host:port")
    if parts.query or parts.fragment or not all("!" <= character <= "~" for character in url.strip()):
        raise ValueError(f"{url!r} must be plain ASCII, without spaces, a query or a fragment")
    root = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc.lower()}{root}", "/v1"
