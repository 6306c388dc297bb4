"""One request and its reply, with retries. Nothing here does I/O: it yields what a driver must."""

import json
import random
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple, TypeAlias, TypeVar

import httpx
import numpy as np

from einfold.client.bars import ProgressBar
from einfold.errors import (
    ArgumentError,
    DeadlineError,
    EinfoldError,
    NetworkError,
    OverloadError,
    RequestError,
    ServiceError,
)
from einfold.planner.render import format_bytes
from einfold.schemas.binary import BINARY, CHECK_HEADER, LARGE_BYTES, Encoded, decode_sole
from einfold.schemas.forms import CHUNK_BYTES, Chunk, HostTensor
from einfold.schemas.names import KEY_HEADER
from einfold.schemas.problems import PROBLEM, error_of
from einfold.schemas.text import JSON, write_json

_FIRST_PAUSE_SECONDS = 0.25  # It doubles with each retry.
_LONGEST_PAUSE_SECONDS = 30
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


@dataclass(frozen=True, repr=False)
class Session:
    """A client's connections and settings."""

    pools: Any
    """`BlockingPools` or `AsyncPools`, for the driver."""
    url: str
    headers: dict[str, str]
    timeouts: dict[str, float | None]
    retries: int
    progress: bool | None

    @property
    def address(self) -> str:
        """The host and port, without any password that the URL has."""
        return httpx.URL(self.url).netloc.decode()

    def progress_bar(self, progress: Any) -> ProgressBar:
        if not (progress is None or isinstance(progress, bool)):
            raise ArgumentError("a callback cannot cross the wire: progress must be True or False")
        return ProgressBar(self.progress if progress is None else progress)


class Request(NamedTuple):
    """What an operation asks of the server."""

    method: str
    path: str
    body: Encoded | dict[str, Any] | None = None
    accept: str = JSON
    is_repeatable: bool = True
    """Whether doing it twice is the same as doing it once."""
    is_check: bool = False
    key: str | None = None
    """Its Idempotency-Key, by which the server knows a repeat."""

    def preceded_by_check(self) -> list["Request"]:
        """The requests to send for this one. httpx reads no reply until it has sent the whole body,
        so a large body's header goes first, alone, and a refusal costs no upload."""
        body = self.body
        if not isinstance(body, Encoded) or body.nbytes - len(body.header) <= LARGE_BYTES:
            return [self]
        return [
            self._replace(body=Encoded(body.header, []), is_repeatable=True, is_check=True),
            self,
        ]


@dataclass
class Exchange:
    """One attempt. A driver sends the request, and hands the reply to `begin` and `take`."""

    session: Session
    request: Request
    bar: ProgressBar
    status: int = 0
    headers: httpx.Headers = field(init=False)
    _buffer: memoryview = field(init=False)
    _filled: int = 0

    def build(self, stream: Callable[[Iterator[Chunk]], Any]) -> httpx.Request:
        """The request for httpx. `stream` adapts the chunks of a large body to the driver."""
        method, path, body, accept, _, is_check, key = self.request
        headers, content = {**self.session.headers, "accept": accept}, None
        if is_check:
            headers[CHECK_HEADER] = "1"
        if key:
            headers[KEY_HEADER] = key
        if isinstance(body, dict):
            headers["content-type"], content = JSON, write_json(body).encode()
        elif body is not None:
            nbytes = body.nbytes
            headers |= {"content-type": BINARY, "content-length": str(nbytes)}
            is_small = nbytes <= CHUNK_BYTES
            content = b"".join(body.chunks()) if is_small else stream(self._upload(body))
        # Not `build_request`, whose merging of URLs and cookies is a fifth of a small call.
        url, extensions = _url(self.session.url, path), {"timeout": self.session.timeouts}
        return httpx.Request(method, url, headers=headers, content=content, extensions=extensions)

    def begin(self, response: httpx.Response) -> None:
        self.status, self.headers = response.status_code, response.headers
        self._buffer = np.empty(int(self.headers.get("content-length", 0)), np.uint8).data

    def take(self, chunk: bytes) -> None:
        start, end = self._filled, self._filled + len(chunk)
        if end > len(self._buffer):  # A proxy compressed the reply, or sent it in chunks.
            self._buffer = np.resize(self._buffer, 2 * end).data
        self._buffer[start:end] = chunk
        self._filled = end
        if start // CHUNK_BYTES < end // CHUNK_BYTES or end == len(self._buffer) > CHUNK_BYTES:
            self.bar.show("download", end, len(self._buffer), format_bytes(end))

    @property
    def body(self) -> memoryview:
        return self._buffer[: self._filled]

    def json(self) -> Any:
        try:
            return json.loads(bytes(self.body))
        except ValueError:
            raise RequestError("the reply is not JSON: is this an einfold server?") from None

    def array(self) -> HostTensor:
        return decode_sole(self.body)

    def error(self) -> EinfoldError:
        if self.headers.get("content-type", "").startswith(PROBLEM):
            return error_of(self.json())
        text = bytes(self.body[:200]).decode(
            errors="replace"
        )  # From a proxy, or some other server.
        return ServiceError(f"the server replied with status {self.status}: {text!r}")

    def _upload(self, body: Encoded) -> Iterator[Chunk]:
        done, total = 0, body.nbytes
        for chunk in body.chunks():
            yield chunk
            done += len(chunk)
            self.bar.show("upload", done, total, format_bytes(done))


class Pause(NamedTuple):
    """A wait before the next exchange."""

    seconds: float


_Value = TypeVar("_Value")
Operation: TypeAlias = Generator[Exchange | Pause, None, _Value]
"""A call in progress. A driver carries out each thing it yields, and throws in what that raised."""


def send(session: Session, request: Request, progress: bool | None = None) -> Operation[Exchange]:
    """The successful exchange. A request is sent again only if that cannot do anything twice."""
    for attempt in count():
        pause = _FIRST_PAUSE_SECONDS * 2**attempt
        error: EinfoldError
        try:
            with session.progress_bar(progress) as bar:
                for sent in request.preceded_by_check():
                    yield (exchange := Exchange(session, sent, bar))
                    if exchange.status >= 300:
                        break
        except httpx.RequestError as cause:
            is_late = isinstance(cause, httpx.TimeoutException)
            error = (DeadlineError if is_late else NetworkError)(
                f"{request.method} {request.path} on {session.address}: "
                f"{str(cause) or type(cause).__name__}"
            )
            error.__cause__ = cause
            # After a timeout the server may still be working, and a repeat would add to its load.
            is_safe = isinstance(cause, _NEVER_SENT) or (sent.is_repeatable and not is_late)
        else:
            if exchange.status < 300:
                return exchange
            error = exchange.error()
            is_safe = isinstance(error, OverloadError) or (
                sent.is_repeatable and exchange.status in (429, 502, 503)
            )
            with suppress(ValueError):  # It may also be a date.
                pause = max(pause, int(exchange.headers.get("retry-after", 0)))
        if not is_safe or attempt >= session.retries:
            break
        # Clients that were refused together should not come back together.
        yield Pause(min(pause, _LONGEST_PAUSE_SECONDS) * random.uniform(1, 1.5))
    raise error


@lru_cache(maxsize=256)
def _url(base: str, path: str) -> httpx.URL:
    return httpx.URL(base + path)
