"""One request and its reply, with retries. Nothing here does I/O: it yields what a driver must."""

import json
import random
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, TypeAlias, TypeVar

import httpx

from einfold.client.meter import Meter
from einfold.errors import (
    DeadlineError,
    EinfoldError,
    NetworkError,
    OverloadError,
    RequestError,
    ServiceError,
)
from einfold.planner.render import format_bytes
from einfold.schemas.binary import BINARY, Encoded, decode_sole
from einfold.schemas.forms import CHUNK_BYTES, Chunk, HostArray
from einfold.schemas.problems import PROBLEM, error_of
from einfold.schemas.text import JSON, write_json

_FIRST_PAUSE_SECONDS = 0.25  # It doubles with each retry.
_LONGEST_PAUSE_SECONDS = 30
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


class Request(NamedTuple):
    method: str
    path: str
    body: Encoded | dict[str, Any] | None = None
    accept: str = JSON
    is_repeatable: bool = True
    """Whether doing it twice is the same as doing it once."""


@dataclass
class Exchange:
    """One attempt. A driver sends the request, and hands the reply to `begin` and `take`."""

    request: Request
    meter: Meter
    status: int = 0
    headers: httpx.Headers = field(init=False)
    body: bytearray = field(default_factory=bytearray)

    def content(self) -> tuple[dict[str, str], bytes | Iterator[Chunk] | None]:
        """The request's headers and body."""
        body, headers = self.request.body, {"accept": self.request.accept}
        if body is None:
            return headers, None
        if isinstance(body, dict):
            return headers | {"content-type": JSON}, write_json(body).encode()
        nbytes = body.nbytes
        headers |= {"content-type": BINARY, "content-length": str(nbytes)}
        return headers, b"".join(body.chunks()) if nbytes <= CHUNK_BYTES else self._upload(body)

    def begin(self, response: httpx.Response) -> None:
        self.status, self.headers = response.status_code, response.headers

    def take(self, chunk: bytes) -> None:
        before = len(self.body)
        self.body += chunk
        done = len(self.body)
        if done > CHUNK_BYTES:
            total = int(self.headers.get("content-length", 0)) or None
            if done == total or before // CHUNK_BYTES < done // CHUNK_BYTES:
                self.meter.show("download", done, total, format_bytes(done))

    def json(self) -> Any:
        try:
            return json.loads(self.body)
        except ValueError:
            raise RequestError("the reply is not JSON: is this an einfold server?") from None

    def array(self) -> HostArray:
        return decode_sole(self.body)

    def error(self) -> EinfoldError:
        if self.headers.get("content-type", "").startswith(PROBLEM):
            return error_of(self.json())
        text = self.body[:200].decode(errors="replace")  # From a proxy, or some other server.
        return ServiceError(f"the server replied with status {self.status}: {text!r}")

    def _upload(self, body: Encoded) -> Iterator[Chunk]:
        done, total = 0, body.nbytes
        for chunk in body.chunks():
            yield chunk
            done += len(chunk)
            self.meter.show("upload", done, total, format_bytes(done))


class Pause(NamedTuple):
    seconds: float


_Value = TypeVar("_Value")
Steps: TypeAlias = Generator[Exchange | Pause, None, _Value]
"""An operation. A driver carries out each thing it yields, and throws in what that raised."""


def send(request: Request, url: httpx.URL, retries: int, progress: bool | None) -> Steps[Exchange]:
    """The successful exchange. A request is sent again only if that cannot do anything twice."""
    for attempt in count():
        pause = _FIRST_PAUSE_SECONDS * 2**attempt
        error: EinfoldError
        try:
            with Meter(progress) as meter:
                yield (exchange := Exchange(request, meter))
        except httpx.RequestError as cause:
            is_late = isinstance(cause, httpx.TimeoutException)
            error = (DeadlineError if is_late else NetworkError)(
                f"{request.method} {request.path} on {url.netloc.decode()}: "
                f"{str(cause) or type(cause).__name__}"
            )
            error.__cause__ = cause
            # After a timeout the server may still be working, and a repeat would add to its load.
            is_safe = isinstance(cause, _NEVER_SENT) or (request.is_repeatable and not is_late)
        else:
            if exchange.status < 300:
                return exchange
            error = exchange.error()
            is_safe = isinstance(error, OverloadError) or (
                request.is_repeatable and exchange.status in (429, 502, 503)
            )
            with suppress(ValueError):  # It may also be a date.
                pause = max(pause, int(exchange.headers.get("retry-after", 0)))
        if not is_safe or attempt >= retries:
            break
        # Clients that were refused together should not come back together.
        yield Pause(min(pause, _LONGEST_PAUSE_SECONDS) * random.uniform(1, 1.5))
    raise error
