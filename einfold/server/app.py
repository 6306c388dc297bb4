"""The FastAPI application: the API's routes, the probes and the pages."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPMethod
from typing import Any, NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Match

from einfold import __version__
from einfold.errors import RequestError, StorageError
from einfold.schemas.problems import problem_of
from einfold.server import openapi
from einfold.server.inspector import routes as inspector
from einfold.server.metrics import Metrics
from einfold.server.middleware import RequestMiddleware
from einfold.server.replies import json_reply, problem_reply
from einfold.server.routes import router
from einfold.server.service import Service


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.jobs.resume()
        yield
        await service.close()

    app = FastAPI(
        title="einfold",
        summary="Plans and runs tensor contractions.",
        version=__version__,
        lifespan=lifespan,
        redoc_url=None,
        docs_url=None,
        redirect_slashes=False,
        exception_handlers={
            HTTPException: _pass_to_middleware,
            RequestValidationError: _refuse_query,
        },
    )
    app.state.service = service
    metrics = Metrics(service)
    app.add_middleware(RequestMiddleware, settings=service.settings, metrics=metrics)
    app.include_router(router)
    app.include_router(inspector.router)

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", tags=["operations"])
    async def healthz() -> Response:
        """The process is answering."""
        return json_reply({"status": "ok"})

    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz", tags=["operations"])
    async def readyz() -> Response:
        """The server can take work: 503 if its disk is full or its data cannot be written."""
        try:
            service.files.require_space(0)
            await service.database.require_writable()
        except StorageError as error:
            return problem_reply(problem_of(error, 503))
        return json_reply({"status": "ready"})

    @app.get("/metrics", tags=["operations"], response_class=Response)
    async def prometheus_metrics() -> Response:
        """The metrics, in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    openapi.add_page(app)
    openapi.complete(app, bool(service.settings.tokens))
    return app


async def _pass_to_middleware(request: Request, error: Exception) -> NoReturn:
    """Raise the error again, since FastAPI's own handler does not reply with problem documents."""
    if isinstance(error, HTTPException) and error.status_code == 405:
        allowed = ", ".join(method for method in HTTPMethod if _is_routed(request, method))
        raise HTTPException(405, f"this path takes only {allowed}", {"allow": allowed})
    raise error


async def _refuse_query(_: Request, error: Any) -> NoReturn:
    first = error.errors()[0]
    raise RequestError(f"in the {first['loc'][0]}, {first['loc'][-1]}: {first['msg']}")


def _is_routed(request: Request, method: str) -> bool:
    """Whether any route takes this method. The router's `Allow` lists only the first route's."""
    scope = {**request.scope, "method": method}
    return any(route.matches(scope)[0] is Match.FULL for route in request.app.routes)
