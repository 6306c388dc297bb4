"""Connections that are kept between calls, apart for each process and each event loop.

A forked child that used its parent's socket would read replies that are meant for others. What it
inherits is left alone, because closing a pool takes a lock that a thread of the parent may hold.
"""

import asyncio
import os
import socket
import weakref
from collections.abc import AsyncGenerator
from ipaddress import ip_address
from typing import Any

import httpx

from einfold.errors import RequestError
from einfold.lazy import loading


class _Pools:
    def __init__(self, host: str) -> None:
        with loading():  # httpx and the resolver import modules at their first use.
            self._options: dict[str, Any] = {
                "verify": httpx.create_ssl_context(),  # It is slow to make, so the pools share it.
                # A proxy would see the token, and would pass the request to its own machine.
                "trust_env": not _is_this_machine(host),
            }
        self._is_closed = False

    def _require_open(self) -> None:
        if self._is_closed:
            raise RequestError(
                "the client is closed; make a new one, and find any job again with its job(id)"
            )


class BlockingPools(_Pools):
    """One pool of connections for each process."""

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._by_process: dict[int, httpx.Client] = {}
        weakref.finalize(self, _close_own, self._by_process)  # Once the client's jobs are gone too.

    def current(self) -> httpx.Client:
        self._require_open()
        pools, process = self._by_process, os.getpid()
        if process not in pools:
            with loading():
                pools.setdefault(process, httpx.Client(**self._options))
        return pools[process]

    def close(self) -> None:
        self._is_closed = True
        _close_own(self._by_process)


class AsyncPools(_Pools):
    """One pool of connections for each event loop of each process."""

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._by_loop: dict[
            tuple[int, asyncio.AbstractEventLoop], tuple[httpx.AsyncClient, AsyncGenerator[None]]
        ] = {}

    async def current(self) -> httpx.AsyncClient:
        self._require_open()
        key = os.getpid(), asyncio.get_running_loop()
        if key not in self._by_loop:
            for process, loop in list(self._by_loop):
                if loop.is_closed():
                    self._by_loop.pop((process, loop), None)
            with loading():
                pool = httpx.AsyncClient(**self._options)
            self._by_loop[key] = pool, (lifetime := _lifetime(pool))
            await anext(lifetime)
        return self._by_loop[key][0]

    async def close(self) -> None:
        self._is_closed = True
        if own := self._by_loop.pop((os.getpid(), asyncio.get_running_loop()), None):
            await own[1].aclose()


def _is_this_machine(host: str) -> bool:
    """Whether the host's spelling alone means this machine, as 127.1 and 0.0.0.0 do too."""
    if host.removesuffix(".").rpartition(".")[2] == "localhost":
        return True
    try:
        (*_, (text, *_)), *_ = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)
    except (OSError, UnicodeError):
        return False
    address = ip_address(text)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _close_own(pools: dict[int, httpx.Client]) -> None:
    if pool := pools.get(os.getpid()):
        pool.close()


async def _lifetime(pool: httpx.AsyncClient) -> AsyncGenerator[None]:
    """Close the pool with its event loop. A loop closes its generators as it ends, which is the
    last chance to close its sockets."""
    try:
        yield
    finally:
        await pool.aclose()
