"""Worker URLs."""

import re
from urllib.parse import urlsplit

_RANK = re.compile(r"\?rank=([0-9]{1,4})\Z")


def rank_of(url: str) -> int | None:
    """`?rank=N` names one data-parallel rank of a server as a worker."""
    named = _RANK.search(url.strip())
    return int(named[1]) if named else None


def split_worker_url(url: str) -> tuple[str, str]:
    """The server's root and the path of its OpenAI routes. Raises ValueError, naming the fault."""
    parts = urlsplit(_RANK.sub("", url.strip()))
    if parts.username is not None:
        raise ValueError("a worker URL cannot hold credentials; set PANE_WORKER_KEY")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url!r} is not a URL of the form http://host:port")
    if parts.query or parts.fragment or not all("!" <= character <= "~" for character in url.strip()):
        raise ValueError(f"{url!r} must be plain ASCII, without spaces, a fragment or a query but ?rank=N")
    root = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc.lower()}{root}", "/v1"
