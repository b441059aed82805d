"""The routes. They expect `guarded` in front, which names the tenant."""

import asyncio
import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from twinkv_common.errors import ContextOverflowError, RequestError

from ..api.refusal import refusal
from ..api.routes import COUNTING, GENERATING
from ..limits import read_body
from ..runtime.service import Service
from .dashboard import dashboard_page
from .endpoint import Endpoint


def create_app(service: Service) -> Starlette:
    endpoint = Endpoint(service)
    card = {
        "id": service.model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "twinkv",
        "max_model_len": service.limits.ctx,
    }

    async def models(request: Request) -> Response:
        now = card | {"twinkv": service.facts()}
        return JSONResponse(now if request.path_params else {"object": "list", "data": [now]})

    async def health(request: Request) -> Response:
        healthy = service.worker.healthy
        body = {"status": "ok" if healthy else "failed", "backend": service.backend.name}
        return JSONResponse(body, 200 if healthy else 503)

    def count(tenant: str, body: bytes) -> int:
        try:
            return len(
                service.prepare(endpoint.read(COUNTING, tenant, body).ask).plan.prompt.tokens
            )
        except ContextOverflowError as error:
            return error.tokens

    async def count_tokens(request: Request) -> Response:
        try:
            with endpoint.place_in_queue():
                body = await read_body(request)
                tokens = await asyncio.to_thread(count, request.scope["tenant"], body)
            return JSONResponse({"input_tokens": tokens})
        except (RequestError, ClientDisconnect) as error:
            return refusal(error, COUNTING)

    def metrics(request: Request) -> Response:
        return Response(generate_latest(service.monitor.registry), media_type=CONTENT_TYPE_LATEST)

    def state(request: Request) -> Response:
        about = {"model": service.model.name, "facts": service.facts()}
        own = service.monitor.state(request.scope["tenant"])
        return JSONResponse(about | own, headers={"cache-control": "no-store"})

    routes = [
        *(Route(path, endpoint, methods=["POST"]) for path in GENERATING),
        Route(COUNTING, count_tokens, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/", dashboard_page),
        Route("/dashboard.json", state),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.url.path
    response = refusal(RequestError(f"{error.detail}: {request.method} {path}"), path)
    response.status_code = error.status_code
    response.headers.update(error.headers or {})
    return response
