"""Who a request is from, and whether a web page from elsewhere could have sent it."""

from contextlib import suppress
from hashlib import sha256
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from einfold.server.settings import Settings, is_loopback

ANONYMOUS = "anonymous"
"""The owner of everything on a server without tokens."""


class AccessControl:
    """Checks a request's token, or else its host and origin."""

    def __init__(self, settings: Settings) -> None:
        # Looking up a digest takes no time that depends on how much of a guess was right.
        self._owners = {
            _digest(secret.get_secret_value()): owner for owner, secret in settings.tokens
        }
        self._hosts = {settings.host.lower(), *settings.allowed_hosts}

    def require_own_site(self, headers: Headers, local_address: str) -> None:
        """Refuse a request that a web page from elsewhere sent to a server without tokens.

        There, being able to connect is all the proof, and a browser connects for any page. A page
        whose name resolves to this address shows in Host, and any other in Origin.
        """
        if self._owners:
            return
        host = headers.get("host", "")
        name = _host_name(f"//{host}")
        if not (name == local_address or name in self._hosts or is_loopback(name)):
            raise HTTPException(
                403, f"the host {host[:100]!r} is not this server's; see EINFOLD_ALLOWED_HOSTS"
            )
        origin = headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            raise HTTPException(403, f"a page from {origin[:100]!r} may not use this server")

    def owner(self, headers: Headers) -> str:
        if not self._owners:
            return ANONYMOUS
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise HTTPException(401, "this server needs a token: Authorization: Bearer <secret>")
        owner = self._owners.get(_digest(secret.strip()))
        if owner is None:
            raise HTTPException(401, "the token is not one of this server's")
        return owner


def _digest(secret: str) -> bytes:
    return sha256(secret.encode()).digest()


def _host_name(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""
