"""Who may call what. The agent being trained is not trusted: it holds a key to its own model calls at most."""

import base64
import hmac
import ipaddress
from typing import NamedTuple
from urllib.parse import urlsplit

from gateway.http.refusal import Refusal
from gateway.relay.downstream import Downstream
from gateway.runtime.settings import Settings

_PREFIX = "pane-"


class SessionKey(NamedTuple):
    session_id: str
    nonce: str  # stored with the session, so that deleting the session revokes the key


class Access:
    def __init__(self, settings: Settings) -> None:
        self._admin_key = (settings.admin_key or "").encode()
        self._api_key = (settings.api_key or "").encode()
        self._any_host = settings.insecure

    def key_for(self, session: SessionKey) -> str | None:
        """Derived from the admin key, so the store holds nothing that opens a route."""
        if not self._admin_key:
            return None
        claim = f"{_PREFIX}{_base64(session.session_id.encode())}.{session.nonce}"
        return f"{claim}.{_base64(hmac.digest(self._admin_key, claim.encode(), 'sha256')[:18])}"

    def check_trainer(self, client: Downstream) -> None:
        if not self._admin_key:
            self._check_browser(client)
        elif not any(hmac.compare_digest(key, self._admin_key) for key in _keys_of(client)):
            raise Refusal(401, "unauthorized", "This route needs PANE_ADMIN_KEY as a bearer token.")

    def check_harness(self, client: Downstream) -> SessionKey | None:
        """The one session that the caller is confined to, if it is."""
        if not self._admin_key:
            self._check_browser(client)
            return None
        for key in _keys_of(client):
            if self._api_key and hmac.compare_digest(key, self._api_key):
                return None
            if (claimed := _claim_of(key)) and hmac.compare_digest(key, str(self.key_for(claimed)).encode()):
                return claimed
        message = "Model routes need the session's own key, from POST /sessions, or PANE_API_KEY."
        raise Refusal(401, "unauthorized", message)

    def _check_browser(self, client: Downstream) -> None:
        """Any web page can make its visitor's browser call a loopback port."""
        headers = client.headers
        if not (
            b"origin" in headers
            or b"sec-fetch-site" in headers
            or headers.get(b"user-agent", b"")[:8] == b"Mozilla/"
        ):
            return
        host, origin = client.header(b"host").lower(), client.header(b"origin").lower()
        foreign = origin and origin.partition("://")[2] != host
        if foreign or client.header(b"sec-fetch-site") not in ("", "none", "same-origin"):
            raise Refusal(403, "cross_site", "Without PANE_ADMIN_KEY, other sites' pages may not call Pane.")
        if not self._any_host and not _needs_no_dns(host):  # or a site could point its own name at loopback
            raise Refusal(
                403, "cross_site", "Without PANE_ADMIN_KEY, browse to localhost or to an IP address."
            )


def _keys_of(client: Downstream) -> list[bytes]:
    scheme, _, token = client.headers.get(b"authorization", b"").partition(b" ")
    return [
        token.strip() if scheme.lower() == b"bearer" else b"",
        client.headers.get(b"x-api-key", b"").strip(),
    ]


def _claim_of(key: bytes) -> SessionKey | None:
    try:
        session_id, nonce, _ = key.decode("ascii").removeprefix(_PREFIX).split(".")
        return SessionKey(base64.urlsafe_b64decode(session_id + "==").decode(), nonce)
    except ValueError:
        return None


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _needs_no_dns(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
