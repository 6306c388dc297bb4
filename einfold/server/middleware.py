"""What surrounds every request: an id, access, the cap on requests, errors, the log and metrics."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from secrets import token_hex
from time import perf_counter
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from einfold import errors
from einfold.schemas.problems import problem_of
from einfold.server.access import AccessControl
from einfold.server.admission import RequestContext
from einfold.server.body import CheckPassed
from einfold.server.metrics import Metrics
from einfold.server.replies import problem_reply
from einfold.server.settings import Settings

_log = logging.getLogger("einfold.requests")
_PROBES = ("/healthz", "/readyz")
_PUBLIC = re.compile(r"/(healthz|readyz|docs(/static/[\w.-]+)?|openapi\.json|inspect(/[\w.]*)?)?")
_GIVEN_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_CLIENT_LEFT = 499  # As nginx logs it.
_LAST_REPLY_SECONDS = 1  # A cancelled request has at most a write of 4 MiB to see out.
_OWN_PER_FREE = 3  # An owner can take three quarters of the places that others have left.
_HTTP_ERRORS = {401: errors.AccessError, 403: errors.AccessError, 404: errors.NotFoundError}


class RequestMiddleware:
    """This is plain ASGI, because Starlette's middleware class would double a small call's time."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app = app
        self._settings = settings
        self._metrics = metrics
        self._access = AccessControl(settings)
        self._open_requests = 0
        self._open_by_owner: Counter[str] = Counter()
        self._is_shared = len(dict(settings.tokens)) > 1
        self._tasks: set[asyncio.Task[Any]] = set()
        metrics.open_requests.set_function(lambda: self._open_requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, partial(self._receive_after_requests, receive), send)
        start, headers = perf_counter(), Headers(scope=scope)
        given_id = headers.get("x-request-id", "")
        request_id = given_id if _GIVEN_ID.fullmatch(given_id) else token_hex(8)
        # No query and no header is logged: that is where secrets are.
        record = {"request": request_id, "method": scope["method"], "path": scope["path"][:300]}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record["status"] = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            await self._serve(scope, receive, send_with_id, headers, record)
        except ClientDisconnect:
            record["status"] = _CLIENT_LEFT
        except asyncio.CancelledError:  # By uvicorn, when the time to shut down is up.
            task.uncancel()
            if "status" not in record:
                await self._interruption(scope.get("context"), record)(scope, receive, send_with_id)
        except Exception as error:
            reply = self._refusal(error, record)
            if "status" not in record:
                await reply(scope, receive, send_with_id)
        finally:
            self._tasks.remove(task)
            self._account(scope, record, perf_counter() - start)

    async def _receive_after_requests(self, receive: Receive) -> Message:
        """The lifespan's next event. Uvicorn does not wait for the requests that it cancels."""
        event = await receive()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_LAST_REPLY_SECONDS)
        return event

    async def _serve(
        self, scope: Scope, receive: Receive, send: Send, headers: Headers, record: dict[str, Any]
    ) -> None:
        path = scope["path"]
        self._access.require_own_site(headers, (scope.get("server") or ("",))[0])
        if _PUBLIC.fullmatch(path):
            return await self._app(scope, receive, send)
        record["owner"] = owner = self._access.owner(headers)
        if not path.isprintable():  # The router would drop a final newline, and so change a name.
            raise errors.RequestError("the path has a character that is not printable")
        if path != "/metrics":
            self._require_open_place(owner)
        self._open_requests += 1
        self._open_by_owner[owner] += 1
        try:
            with ExitStack() as held:
                scope["context"] = RequestContext(owner, held)
                await self._app(scope, receive, send)
        except CheckPassed:
            await Response(status_code=204)(scope, receive, send)
        finally:
            self._open_requests -= 1
            self._open_by_owner[owner] -= 1

    def _require_open_place(self, owner: str) -> None:
        """Refuse a request past `max_requests`. Among several owners, none may take the last places
        from one who has no request open."""
        most, own = self._settings.max_requests, self._open_by_owner[owner]
        free = most - self._open_requests
        if free <= 0:
            raise errors.OverloadError(
                f"the server is already handling max_requests={most} requests", "max_requests"
            )
        if self._is_shared and own and own >= _OWN_PER_FREE * (free - 1):
            raise errors.OverloadError(
                f"you have {own} requests open, and the rest of max_requests={most} "
                "is kept for other owners",
                "max_requests",
            )

    def _interruption(self, context: RequestContext | None, record: dict[str, Any]) -> Response:
        seconds = self._settings.shutdown_seconds
        cause = f"the server is stopping, and the request outlasted shutdown_seconds={seconds:g}"
        if not (context and context.may_have_committed):
            return self._refusal(errors.OverloadError(cause, "shutdown_seconds"), record)
        error = errors.EinfoldError(f"{cause}; it may have had its effect")
        reply = self._report(problem_of(error, 503), record)
        del reply.headers["retry-after"]
        return reply

    def _refusal(self, error: Exception, record: dict[str, Any]) -> Response:
        headers = None
        if isinstance(error, HTTPException):
            kind = _HTTP_ERRORS.get(error.status_code, errors.RequestError)
            problem, headers = problem_of(kind(error.detail), error.status_code), error.headers
        elif isinstance(error, errors.EinfoldError):
            is_own_queue = getattr(error, "limit", None) == "max_queued_jobs"
            problem = problem_of(error, 429 if is_own_queue else None)
        elif isinstance(error, MemoryError):
            problem = problem_of(errors.OutOfMemoryError(f"out of memory: {error}"))
        else:
            _log.error("request failed", exc_info=error, extra={"fields": record})
            detail = f"the server failed; its log has the cause, under request {record['request']}"
            problem = problem_of(errors.EinfoldError(detail))
        return self._report(problem, record, headers)

    def _report(
        self,
        problem: dict[str, Any],
        record: dict[str, Any],
        headers: Mapping[str, str] | None = None,
    ) -> Response:
        record["problem"] = problem["type"].rpartition(":")[2]
        if "limit" in problem:
            record["limit"] = problem["limit"]
            self._metrics.refusals.labels(problem["limit"]).inc()
        return problem_reply(problem, headers)

    def _account(self, scope: Scope, record: dict[str, Any], seconds: float) -> None:
        status = record.setdefault("status", _CLIENT_LEFT)
        route = getattr(scope.get("route"), "path_format", "none")
        self._metrics.observe(scope["method"], route, status, seconds)
        record["ms"] = round(seconds * 1000, 2)
        level = logging.DEBUG if route in _PROBES and status == 200 else logging.INFO
        _log.log(level, "request", extra={"fields": record})
