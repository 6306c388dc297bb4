"""Responses. A large one is sent a piece at a time, straight from its array or its file."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from itertools import chain
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from einfold.errors import StorageError
from einfold.program.nests import Nest
from einfold.schemas.binary import BINARY, Encoded, sole_header
from einfold.schemas.forms import CHUNK_BYTES, Chunk, HostArray, form_of
from einfold.schemas.problems import PROBLEM
from einfold.schemas.programs import outputs_as_json, outputs_header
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


def json_array_reply(array: HostArray, key: str | None) -> Response:
    """The array as a member named `key`, or else as the whole document."""
    chunks: Iterable[str] = json_chunks(array)
    if key:
        chunks = chain([f'{{"{key}":'], chunks, ["}"])
    return _json_stream(chunks, array.size)


def outputs_reply(arrays: list[HostArray], results: Nest | None) -> Response:
    """A program's outputs: in safetensors, which says how they nest, or else in JSON."""
    if results is None:
        return _json_stream(outputs_as_json(arrays), sum(array.size + 1 for array in arrays))
    return _encoded_reply(Encoded(outputs_header(list(map(form_of, arrays)), results), arrays))


def _json_stream(chunks: Iterable[str], numbers: int) -> Response:
    if numbers <= _NUMBERS_ON_LOOP:
        return Response("".join(chunks), media_type=JSON)
    return StreamingResponse(chunks, media_type=JSON)  # It makes each chunk on a thread.


def binary_array_reply(array: HostArray) -> Response:
    return _encoded_reply(Encoded(sole_header("result", form_of(array)), [array]))


def _encoded_reply(encoded: Encoded) -> Response:
    if encoded.nbytes <= CHUNK_BYTES:
        return Response(b"".join(encoded.chunks()), media_type=BINARY)

    async def chunks() -> AsyncIterator[Chunk]:
        for chunk in encoded.chunks():
            yield bytes(chunk)  # A view would let a stalled socket keep the whole array alive.
            await asyncio.sleep(0)  # A fast reader would otherwise keep the loop to itself.

    return _binary_stream(chunks(), encoded.nbytes)


async def file_reply(file: File) -> Response:
    """A stored file, whose damage is refused before the reply begins. A large file is not read
    twice for that: its reply is cut off before the end, and the client's next try is told why."""
    if file.nbytes <= _CHECKED_FIRST_BYTES or file.has_failed:
        await asyncio.to_thread(disk.verify, file.record)
    reading = disk.chunks(file.record)
    first = await asyncio.to_thread(next, reading, b"")

    async def chunks() -> AsyncIterator[Chunk]:
        yield first
        try:
            while chunk := await asyncio.to_thread(next, reading, b""):
                yield chunk
        except StorageError:
            file.has_failed = True
            raise

    return _binary_stream(chunks(), file.nbytes)


def _binary_stream(chunks: AsyncIterator[Chunk], nbytes: int) -> Response:
    return StreamingResponse(chunks, headers={"content-length": str(nbytes)}, media_type=BINARY)
