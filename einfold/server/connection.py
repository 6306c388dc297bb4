"""What a connection may cost before and after the application sees its request.

Uvicorn's fast parser bounds neither the size of a request's head, which is its first line and its
headers, nor the time that it takes, nor how long a reply may lie unread. None of these needs a
token, so they are bounded here.
"""

import asyncio
import resource
from collections import deque
from math import inf
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from einfold.errors import RequestError
from einfold.schemas.forms import CHUNK_BYTES
from einfold.schemas.problems import PROBLEM, problem_of
from einfold.schemas.text import write_json
from einfold.server.settings import Settings

_MOST_HEAD_BYTES = 64 * 2**10  # Proxies allow from 8 to 64 KiB.
_MOST_PIPELINED = 128  # Requests that are sent ahead of their turn, each of which is kept whole.
_MOST_IDLE = 4096  # Connections. Their heads take at most 256 MiB.
_CHECKS_PER_STALL = 4


def connection_class(settings: Settings) -> type[asyncio.Protocol]:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)

    class Connection(_Connection):
        timeout = settings.max_stall_seconds
        # Half of the descriptors stay free for files and for the connections that are at work.
        most_idle = min(descriptors // 2, _MOST_IDLE) if descriptors > 0 else _MOST_IDLE
        idle: ClassVar[dict[_Connection, float]] = {}

    return Connection


class _Connection(HttpToolsProtocol):
    """Uvicorn's HTTP protocol, with bounds on a head's size and time and on unread replies."""

    timeout: ClassVar[float]
    most_idle: ClassVar[int]
    idle: ClassVar[dict["_Connection", float]]
    """The connections with no open request, oldest first, and when their next head is due."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._is_in_body = False
        self._head_bytes = 0
        self._unsent, self._sent_at = 0, self.loop.time()
        self._timer = self.loop.call_later(self.timeout / _CHECKS_PER_STALL, self._check)
        self._await_head(self.loop.time() + self.timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.idle.pop(self, None)
        for cycle in self._unanswered:  # Uvicorn tells only the last of pipelined requests.
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Parse the data. It counts as a head until the parser yields, which bounds trailers."""
        while data and not self.transport.is_closing():
            room = len(data) if self._is_in_body else _MOST_HEAD_BYTES - self._head_bytes
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes >= _MOST_HEAD_BYTES:
                self._refuse_head()
        if not self._unanswered:  # What is left of a refused request's body must come by then too.
            self._await_head(self.loop.time() + self.timeout)

    def on_headers_complete(self) -> None:
        self._head_bytes, self._is_in_body = 0, True
        self.idle.pop(self, None)
        if len(self._unanswered) > _MOST_PIPELINED:
            self.transport.abort()
        else:
            super().on_headers_complete()
            self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes, self._is_in_body = 0, False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        self._sent_at = self.loop.time()
        if not self._unanswered:
            self._await_head(inf)  # If nothing at all comes, uvicorn's keep-alive time closes it.
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._sent_at = self.loop.time()
        super().resume_writing()

    def _await_head(self, deadline: float) -> None:
        if self not in self.connections:  # It is lost already.
            return
        self.idle[self] = min(self.idle.get(self, inf), deadline)
        if len(self.idle) > self.most_idle:
            del self.idle[oldest := next(iter(self.idle))]
            oldest.transport.abort()

    def _refuse_head(self) -> None:
        if self._unanswered or self._is_in_body:  # A reply now would be taken for another's.
            self.transport.abort()
        if self.transport.is_closing():
            return
        error = RequestError(f"the request's line and headers are past {_MOST_HEAD_BYTES:,} bytes")
        body = write_json(problem_of(error, 431))
        self.transport.write(
            f"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: {PROBLEM}\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode()
        )
        self.transport.close()

    def _check(self) -> None:
        """Drop a connection whose head is late, or that takes less than 1 MiB of its reply.
        Closing it would wait for the rest of the reply to be taken."""
        now, unsent = self.loop.time(), self.transport.get_write_buffer_size()
        if not (unsent and self._unsent) or unsent <= self._unsent - CHUNK_BYTES:
            self._unsent, self._sent_at = unsent, now
        self._unsent = max(self._unsent, unsent)
        if now >= min(self._sent_at + self.timeout, self.idle.get(self, inf)):
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self.timeout / _CHECKS_PER_STALL, self._check)
