"""For a Serve config file: `import_path: twinkv_server.cluster.application:build`."""

import shlex
from collections.abc import Mapping
from typing import Any

from ray import serve
from starlette.types import ASGIApp, Receive, Scope, Send

from twinkv_common.errors import StartupError

from ..commands.cli import parse_settings
from ..settings import Settings
from ..web.guard import access_for, guarded, is_loopback
from .gateway import Gateway
from .replica import deployments


def build(arguments: Mapping[str, Any]) -> Any:
    """`serve` is what would follow `twinkv serve`. `gpus` is for each replica."""
    if unknown := sorted(arguments.keys() - {"serve", "gpus"}):
        raise StartupError(f"args.{unknown[0]} is not known: use serve and gpus")
    try:
        settings = parse_settings(shlex.split(arguments.get("serve", "")))
    except SystemExit:
        raise StartupError("args.serve has a bad flag: try it with `twinkv serve`") from None
    access_for(settings, is_loopback(settings.host))
    replicas = deployments(settings, int(arguments.get("gpus", settings.tensor_parallel)))

    @serve.deployment(name="gateway", ray_actor_options={"num_cpus": 0}, max_ongoing_requests=10**6)
    @serve.ingress(_Dispatch())
    class Ingress:
        def __init__(self, settings: Settings, *handles: Any) -> None:
            self.gateway: ASGIApp = guarded(
                Gateway(settings, handles), access_for(settings, is_loopback(settings.host))
            )

    return Ingress.bind(settings, *replicas)  # type: ignore[attr-defined]


class _Dispatch:
    """Serve wants its ASGI application before there is a gateway to be one."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            ingress: Any = serve.get_replica_context().servable_object
            await ingress.gateway(scope, receive, send)
