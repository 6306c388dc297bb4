"""Responses. A large one is sent a piece at a time, straight from its array or its file."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from math import prod
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from einfold.errors import StorageError
from einfold.program.pytree import PyTree
from einfold.schemas.binary import BINARY, Encoded
from einfold.schemas.forms import CHUNK_BYTES, HostTensor, dense_forms, form_of
from einfold.schemas.problems import PROBLEM
from einfold.schemas.results import (
    Stored,
    einsum_as_json,
    einsum_header,
    encode_outputs,
    outputs_as_json,
)
from einfold.schemas.text import JSON, json_chunks, write_json
from einfold.server import disk
from einfold.server.files import File

_NUMBERS_ON_LOOP = 256  # Writing a float as text takes about half a microsecond.
_RETRY_AFTER_SECONDS = 1
_CHECKED_FIRST_BYTES = 32 * 2**20  # Reading and summing this takes about 15 ms.


def wants_binary(request: Request, otherwise: bool) -> bool:
    """Whether to reply in safetensors. The Accept header decides, if it names just one format."""
    accepted = request.headers.get("accept", "").lower()
    return otherwise if (BINARY in accepted) == (JSON in accepted) else BINARY in accepted


def json_reply(data: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(write_json(data), status, headers, JSON)


def problem_reply(problem: Mapping[str, Any], headers: Mapping[str, str] | None = None) -> Response:
    response = Response(write_json(problem), problem["status"], headers, PROBLEM)
    if problem["status"] in (429, 503):
        response.headers["retry-after"] = str(_RETRY_AFTER_SECONDS)
    if problem["status"] == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


def json_array_reply(array: HostTensor) -> Response:
    return _json_reply_of(json_chunks(array), _numbers_in(array))


def einsum_reply(arrays: list[HostTensor], is_binary: bool) -> Response:
    if is_binary:
        return _encoded_reply(Encoded(einsum_header(list(map(form_of, arrays))), arrays))
    return _json_reply_of(einsum_as_json(arrays), _numbers_in(arrays[0]))


def outputs_reply(outputs: Sequence[HostTensor | Stored], results: PyTree | None) -> Response:
    """A program's outputs: in safetensors, which says how they nest, or else in JSON."""
    if results is None:
        numbers = sum(1 if isinstance(each, dict) else _numbers_in(each) + 1 for each in outputs)
        return _json_reply_of(outputs_as_json(outputs), numbers)
    return _encoded_reply(encode_outputs(outputs, results))


async def file_reply(file: File) -> Response:
    """A stored file, whose damage is refused before the reply begins. A large file is not read
    twice for that: its reply is cut off before the end, and the client's next try is told why."""
    if file.nbytes <= _CHECKED_FIRST_BYTES or file.has_failed:
        await asyncio.to_thread(disk.verify, file.record)
    chunks = _chunks_noting_damage(file)
    first = await asyncio.to_thread(next, chunks, b"")  # This checks the header.
    return _StreamedReply(chain([first], chunks), BINARY, file.nbytes, on_thread=True)


def _chunks_noting_damage(file: File) -> Iterator[bytes]:
    try:
        yield from disk.chunks(file.record)
    except StorageError:
        file.has_failed = True
        raise


def _numbers_in(array: HostTensor) -> int:
    return sum(prod(form.shape) for form in dense_forms(form_of(array)))


def _json_reply_of(chunks: Iterable[str], numbers: int) -> Response:
    if numbers <= _NUMBERS_ON_LOOP:
        return Response("".join(chunks), media_type=JSON)
    return _StreamedReply(map(str.encode, chunks), JSON, None, on_thread=True)


def _encoded_reply(encoded: Encoded) -> Response:
    if encoded.nbytes <= CHUNK_BYTES:
        return Response(b"".join(encoded.chunks()), media_type=BINARY)
    # Each chunk is copied, since a view would let a stalled socket keep the whole array alive.
    return _StreamedReply(map(bytes, encoded.chunks()), BINARY, encoded.nbytes, on_thread=False)


class _StreamedReply(Response):
    """A reply that is sent a chunk at a time, until it ends or its client leaves.

    Starlette's own class stops by cancelling, whose traceback is in a reference cycle. That would
    keep the array or the open file of an abandoned reply, outside any budget, until a collection.
    """

    def __init__(
        self, chunks: Iterator[bytes], media_type: str, nbytes: int | None, on_thread: bool
    ) -> None:
        """If a chunk takes long to make, it is made `on_thread`."""
        self._chunks, self._on_thread = chunks, on_thread
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers(None if nbytes is None else {"content-length": str(nbytes)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            while not disconnect.done() and (chunk := await self._next_chunk()) is not None:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        finally:
            disconnect.cancel()
        await send({"type": "http.response.body"})

    async def _next_chunk(self) -> bytes | None:
        if self._on_thread:
            return await asyncio.to_thread(next, self._chunks, None)
        await asyncio.sleep(0)  # A fast reader would otherwise keep the loop to itself.
        return next(self._chunks, None)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
