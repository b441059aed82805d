"""Who may ask: keys, which are tenants, and the checks that keep web pages out."""

import hashlib
import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from twinkv_common.errors import RefusedError, StartupError

from ..api.refusal import refusal
from ..settings import Settings

_OPEN_PATHS = ("/", "/health")  # the dashboard's page holds no data


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    hosts: Sequence[str] | None = ()  # besides loopback's names; None takes any

    @cached_property
    def _tenants(self) -> set[str]:
        return set(map(_tenant_of, self.keys))

    def admit(self, path: str, headers: Headers) -> str:
        """The request's tenant."""
        host, origin = headers.get("host", ""), headers.get("origin")
        name = re.sub(r":\d+$", "", host).strip("[]").lower()
        # A page whose own name resolves to loopback would count as the same origin.
        if self.hosts is not None and not is_loopback(name) and name not in self.hosts:
            raise RefusedError("this Host is not served: name it with --allow-host", 403)
        is_own = origin is None or origin.partition("://")[2] == host
        if not is_own and not {origin, "*"} & set(self.origins):
            raise RefusedError("this Origin is not allowed: name it with --allow-origin", 403)
        if not self.keys or path in _OPEN_PATHS:
            return ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Digests are compared, so the time taken says nothing of a key.
        for key in (token.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "")):
            if (tenant := _tenant_of(key)) in self._tenants:
                return tenant
        raise RefusedError("the API key is missing or wrong: send it as a bearer token", 401)


def access_for(settings: Settings, loopback: bool) -> Access:
    if not (loopback or settings.api_key or settings.allow_anonymous):
        raise StartupError(
            f"--host {settings.host} is open to other machines: add --api-key, or --allow-anonymous"
        )
    hosts = [name.lower() for name in (settings.host, *settings.allow_host)]
    return Access(
        settings.api_key, settings.allow_origin, hosts if loopback or settings.allow_host else None
    )


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                tenant = access.admit(scope["path"], Headers(scope=scope))
            except RefusedError as error:
                return await refusal(error, scope["path"])(scope, receive, send)
            scope["tenant"] = tenant
        await app(scope, receive, send)

    if not access.origins:
        return guard
    return CORSMiddleware(guard, access.origins, ["*"], ["*"], expose_headers=["retry-after"])


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _tenant_of(key: str) -> str:
    return hashlib.sha256(f"twinkv tenant {key}".encode(errors="replace")).hexdigest()[:32]
