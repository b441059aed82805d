"""Who may send a request: API keys, and the checks that keep other sites' web pages out."""

import hashlib
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from twinkv_common.errors import RefusedError, StartupError

from ..api.refusal import refusal
from ..settings import Settings

_PATHS_WITHOUT_KEY = ("/", "/health")  # the dashboard's page holds no data


@dataclass(frozen=True)
class Access:
    """The rules for admitting a request. Each key is a tenant. The event loop uses it."""

    keys: Sequence[str] = ()  # with none, every client is the same tenant
    origins: Sequence[str] = ()  # allowed besides the server's own
    hosts: Sequence[str] | None = ()  # allowed besides loopback; None allows any

    def admit(self, path: str, headers: Headers) -> str:
        """Returns the request's tenant, or raises `RefusedError`."""
        host = headers.get("host", "")
        if not self._allows_host(host):
            raise RefusedError("this Host is not served: name it with --allow-host", 403)
        if not self._allows_origin(headers.get("origin"), host):
            raise RefusedError("this Origin is not allowed: name it with --allow-origin", 403)
        if not self.keys or path in _PATHS_WITHOUT_KEY:
            return ""
        for key in (_bearer_token(headers), headers.get("x-api-key", "")):
            # Digests are compared, so the time taken reveals nothing about a key.
            tenant = _tenant_of(key)
            if tenant in self._tenants:
                return tenant
        raise RefusedError("the API key is missing or wrong: send it as a bearer token", 401)

    def _allows_host(self, host: str) -> bool:
        """Stops DNS rebinding: a page whose name resolves to loopback passes the origin check."""
        if self.hosts is None:
            return True
        without_port = re.sub(r":\d+$", "", host)
        name = without_port.strip("[]").lower()
        return is_loopback(name) or name in self.hosts

    def _allows_origin(self, origin: str | None, host: str) -> bool:
        if origin is None:
            return True
        _, _, origin_host = origin.partition("://")
        return origin_host == host or origin in self.origins or "*" in self.origins

    @cached_property
    def _tenants(self) -> set[str]:
        return {_tenant_of(key) for key in self.keys}


def access_for(settings: Settings, loopback: bool) -> Access:
    """The rules that the flags set. `loopback` says whether only this machine can connect."""
    if not (loopback or settings.api_key or settings.allow_anonymous):
        raise StartupError(
            f"--host {settings.host} is open to other machines: add --api-key, or --allow-anonymous"
        )
    hosts = None
    if loopback or settings.allow_host:
        hosts = [name.lower() for name in (settings.host, *settings.allow_host)]
    return Access(keys=settings.api_key, origins=settings.allow_origin, hosts=hosts)


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """Wraps `app`, which then sees only admitted requests, each with `scope["tenant"]` set."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                scope["tenant"] = access.admit(scope["path"], Headers(scope=scope))
            except RefusedError as error:
                response = refusal(error, scope["path"])
                await response(scope, receive, send)
                return
        await app(scope, receive, send)

    if not access.origins:
        return guard
    return CORSMiddleware(
        guard,
        allow_origins=access.origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["retry-after"],
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return ""
    return token.strip()


def _tenant_of(key: str) -> str:
    return hashlib.sha256(f"twinkv tenant {key}".encode(errors="replace")).hexdigest()[:32]
