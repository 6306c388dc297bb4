"""A request's body, read a piece at a time, and never past what was admitted."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from itertools import chain
from typing import TypeVar
from zlib import crc32

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from einfold.errors import DeadlineError, RequestError
from einfold.planner.form import Form
from einfold.schemas.binary import BINARY, CHECK_HEADER, LARGE_BYTES, PREFIX_BYTES, header_length
from einfold.schemas.forms import (
    CHUNK_BYTES,
    Chunk,
    HostArray,
    HostTensor,
    TensorForm,
    bytes_of,
    chunks_of,
    clean_bools,
    dense_forms,
    tensor_of,
)
from einfold.schemas.text import JSON, Text
from einfold.server.budget import Reservation
from einfold.server.files import File
from einfold.server.settings import Settings

_Value = TypeVar("_Value")
# A slow body gives way in this part of `max_wait_seconds`, so that whoever waits is still there.
_GRACE_FRACTION = 1 / 6
_AHEAD_IN_LINE = 128 * 2**10  # Bytes that no budget counts, for each request that waits.


class CheckPassed(Exception):
    """A request that asked only for admission has come to where its data would be read."""


class RequestBody:
    """A body is read as text, which is all of JSON or the header of safetensors, and then data."""

    def __init__(self, request: Request, settings: Settings, takes_binary: bool = True) -> None:
        headers = request.headers
        # A page from elsewhere can send other types, or none, without the browser asking first.
        types = (JSON, BINARY) if takes_binary else (JSON,)
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type not in types:
            raise HTTPException(415, f"the Content-Type must be {' or '.join(types)}")
        if headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "the body must not be compressed")
        self.is_binary = media_type == BINARY
        has_length = "content-length" in headers and "transfer-encoding" not in headers
        self._declared = int(headers["content-length"]) if has_length else None
        self.owner: str = request.scope["context"].owner
        self.reservations: list[Reservation] = []
        """The reservations that the request holds while its body comes."""
        self.checksum: int | None = None
        """The CRC-32 of what has come so far, if it was set to 0 before anything was read."""
        self._is_check = CHECK_HEADER in headers
        self._settings = settings
        self._receive = request.receive
        self._pending = memoryview(b"")
        self._has_more = True
        self._received = 0
        self._waited = 0.0
        self._header_bytes = 0
        settings.require("max_body_bytes", self._declared or 0, "the body has {}")

    async def read_text(self, on_received: Callable[[int], Awaitable[None]]) -> Text:
        """Read the text, and tell `on_received` how much has come before keeping it. A length that
        is only announced is not reported, since announcing costs the sender nothing."""
        text = bytearray()
        if self.is_binary:
            length = header_length(b"".join([each async for each in self.pieces(PREFIX_BYTES)]))
            subject = "the first 8 bytes of a safetensors body give its header's length, here {}"
            self._settings.require("max_header_bytes", length, subject)
            async for piece in self.pieces(length):
                await on_received(len(text) + len(piece))
                text += piece
            self._header_bytes = PREFIX_BYTES + length
            return text
        self._require_json(self._declared or 0)
        while await self._fill():
            self._require_json(self._received)
            await on_received(self._received)
            text += self._take(len(self._pending))
        return text

    def expect(self, forms: list[TensorForm]) -> None:
        """Refuse a header whose tensors are too large, or are not what the body has."""
        if self.is_binary:
            total = self._header_bytes + sum(form.nbytes for form in forms)
            self._settings.require("max_body_bytes", total, "the safetensors header describes {}")
            if self._declared not in (None, total) and not self._is_check:
                raise RequestError(
                    f"the safetensors header describes {total} bytes, "
                    f"but the Content-Length is {self._declared}"
                )

    async def read_tensor(self, form: TensorForm) -> HostTensor:
        return tensor_of(form, [await self._read_array(each) for each in dense_forms(form)])

    async def _read_array(self, form: Form) -> HostArray:
        array = np.empty(form.shape, form.dtype)
        target, filled = bytes_of(array), 0
        while filled < len(target):
            piece = await self._next(len(target) - filled)
            target[filled : filled + len(piece)] = piece
            if form.dtype == bool:
                clean_bools(array.reshape(-1)[filled : filled + len(piece)])
            filled += len(piece)
        return array

    async def pieces(self, count: int) -> AsyncIterator[memoryview]:
        while count:
            piece = await self._next(count)
            count -= len(piece)
            yield piece

    async def write_to(
        self, file: File, header: bytes, streamed: list[TensorForm], arrays: list[HostTensor]
    ) -> None:
        """Write the header, the rest of the body, and then the arrays."""

        async def pieces() -> AsyncIterator[Chunk]:
            yield header
            async for piece in self.pieces(sum(form.nbytes for form in streamed)):
                yield piece
            await self.finish()

        await file.write(pieces(), chain.from_iterable(map(chunks_of, arrays)))

    async def skip(self) -> None:
        """Read the whole body, and keep only its checksum."""
        while not self._is_check and await self._fill():
            self._take(len(self._pending))
            self._settings.require("max_body_bytes", self._received, "the body has {}")
        await self.finish()

    async def finish(self) -> None:
        """Require the end of the body. Call this before anything is run or stored."""
        if self._is_check:
            raise CheckPassed
        if await self._fill():
            raise RequestError("the body goes on past the tensors that its header describes")

    async def unless_client_leaves(
        self, work: Awaitable[_Value], ahead_bytes: int = LARGE_BYTES
    ) -> _Value:
        """Await the work, or cancel it once nobody is left to take its answer. That shows only
        behind the client's data, of which `ahead_bytes` are read meanwhile."""
        working = asyncio.ensure_future(work)
        watching = asyncio.create_task(self._read_ahead(ahead_bytes))
        try:
            await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
            if not working.done() and watching.result():
                raise ClientDisconnect
            return await working
        finally:
            working.cancel()
            watching.cancel()
            await asyncio.gather(working, watching, return_exceptions=True)

    async def reserve(self, reservation: Reservation, amount: int) -> None:
        """Resize a reservation, and give up the place in line if the client leaves."""
        if reservation.has_room(amount):
            await reservation.resize(amount)
        else:
            await self.unless_client_leaves(reservation.resize(amount), _AHEAD_IN_LINE)

    def _require_json(self, length: int) -> None:
        self._settings.require("max_body_bytes", length, "the body has {}")
        advice = "; send large tensors as safetensors"
        self._settings.require("max_json_bytes", length, "the JSON body has {}", advice)

    async def _read_ahead(self, most: int) -> bool:
        """Whether the client left."""
        ahead = bytearray(self._pending)
        try:
            while len(ahead) <= most or not self._has_more:
                message = await self._receive()
                if message["type"] != "http.request":
                    return True
                piece, self._has_more = message.get("body", b""), message.get("more_body", False)
                ahead += piece
                self._add_to_checksum(piece)
                self._received += len(piece)
            return False
        finally:
            self._pending = memoryview(ahead)

    async def _next(self, most: int) -> memoryview:
        if self._is_check and self._header_bytes:
            raise CheckPassed
        if not await self._fill():
            raise RequestError(
                f"the body ends after {self._received} bytes, before its safetensors file does"
            )
        return self._take(most)

    def _add_to_checksum(self, piece: Chunk) -> None:
        if self.checksum is not None:
            self.checksum = crc32(piece, self.checksum)

    def _take(self, most: int) -> memoryview:
        piece, self._pending = self._pending[:most], self._pending[most:]
        return piece

    async def _fill(self) -> bool:
        """Receive more of the body if none is pending. Returns whether there is more."""
        while not self._pending and self._has_more:
            message = await self._receive_in_time()
            if message["type"] != "http.request":
                raise ClientDisconnect
            self._pending = memoryview(message.get("body", b""))
            self._has_more = message.get("more_body", False)
            self._add_to_checksum(self._pending)
            if self._received % CHUNK_BYTES + len(self._pending) >= CHUNK_BYTES:
                self._waited = 0.0
            self._received += len(self._pending)
        return bool(self._pending)

    async def _receive_in_time(self) -> Message:
        """The next message. The timeout is per MiB, so a trickle cannot hold memory."""
        timeout, clock = self._settings.max_stall_seconds, asyncio.get_running_loop().time
        grace = self._settings.max_wait_seconds * _GRACE_FRACTION
        while self._waited < timeout:
            if self._waited >= grace and any(
                reservation.blocks_another_owner() for reservation in self.reservations
            ):
                raise DeadlineError(
                    f"less than 1 MiB of the body came in {grace:.3g} seconds, "
                    "while another owner waited for the memory that was reserved for it"
                )
            start = clock()
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(timeout - self._waited, grace)):
                        return await self._receive()
            finally:
                self._waited += clock() - start
        raise DeadlineError(f"less than 1 MiB of the body came in max_stall_seconds={timeout:g}")
