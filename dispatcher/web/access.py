"""Who may ask: no other web site, and where there is a token, only those who have it."""

from __future__ import annotations

import base64
import hmac
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dispatcher.web import TOKEN_VARIABLE
from dispatcher.web.refusals import refusal

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ip_address(host)
        return ((isinstance(address, IPv6Address) and address.ipv4_mapped) or address).is_loopback
    return host == "localhost"


def from_loopback(request: HTTPConnection) -> bool:
    """Whether the caller is on this machine, and not just its proxy."""
    proxied = any(name in request.headers for name in _PROXY_HEADERS)
    return bool(request.client and is_loopback(request.client.host)) and _names_loopback(request) and not proxied


class Guard:
    """Stands before every route, and puts the security headers on every reply."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._refuse(HTTPConnection(scope)) or self._app)(scope, receive, send_with_headers)

    def _refuse(self, request: HTTPConnection) -> Response | None:
        if _from_another_site(request):
            return refusal(403, "forbidden", "requests from other web sites are refused")
        if self._token is None:
            # Another site can point a name of its own at 127.0.0.1, and is then its own origin.
            if not _names_loopback(request):
                return refusal(403, "forbidden", f"use localhost as the host, or give the server {TOKEN_VARIABLE}")
        elif not hmac.compare_digest(_presented_token(request), self._token.encode()):
            # Basic makes a browser ask for the token and then send it in a header, so it is never part of a URL.
            challenge = {"WWW-Authenticate": 'Basic realm="dispatcher: the password is the token"'}
            return refusal(401, "unauthorized", "send the token as a bearer token, or as the password", challenge)
        return None


def _names_loopback(request: HTTPConnection) -> bool:
    try:
        return is_loopback(urlsplit(f"//{request.headers.get('host', '')}").hostname or "")
    except ValueError:
        return False


def _from_another_site(request: HTTPConnection) -> bool:
    headers = request.headers
    if "origin" in headers and headers["origin"].lower().partition("://")[2] != headers.get("host", "").lower():
        return True
    # An image or a link sends no Origin, and reading a result starts its retention. A link to the page is harmless.
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and request.scope["path"] != "/"


def _presented_token(request: HTTPConnection) -> bytes:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode() if scheme.lower() == "bearer" else b""
