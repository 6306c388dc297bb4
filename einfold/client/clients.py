"""`Client` and `AsyncClient`: the same operations, each bound to a driver."""

import os
from collections.abc import Callable, Coroutine
from functools import wraps
from math import inf
from typing import Any, ClassVar, Concatenate, ParamSpec, Self, TypeVar

import httpx

from einfold.client import operations
from einfold.client.drivers import run_async, run_blocking
from einfold.client.exchange import Operation, Session
from einfold.client.operations import JobAddress
from einfold.client.pools import AsyncPools, BlockingPools
from einfold.errors import OptionError
from einfold.options import read_seconds

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")
_CONNECT_SECONDS = 10


def _blocking(
    operation: Callable[Concatenate[Any, _Arguments], Operation[_Value]],
) -> Callable[Concatenate[Any, _Arguments], _Value]:
    @wraps(operation, assigned=("__name__", "__doc__"))
    def method(self: Any, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
        return run_blocking(self._target.pools, operation(self._target, *args, **kwargs))

    return method


def _awaitable(
    operation: Callable[Concatenate[Any, _Arguments], Operation[_Value]],
) -> Callable[Concatenate[Any, _Arguments], Coroutine[Any, Any, _Value]]:
    @wraps(operation, assigned=("__name__", "__doc__"))
    async def method(self: Any, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
        return await run_async(self._target.pools, operation(self._target, *args, **kwargs))

    return method


def _as_job(
    kind: Callable[[JobAddress], _Value],
    operation: Callable[Concatenate[Session, _Arguments], Operation[JobAddress]],
) -> Callable[Concatenate[Session, _Arguments], Operation[_Value]]:
    @wraps(operation)
    def steps(
        session: Session, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> Operation[_Value]:
        return kind((yield from operation(session, *args, **kwargs)))

    return steps


def _as_jobs(
    kind: Callable[[JobAddress], _Value],
) -> Callable[Concatenate[Session, ...], Operation[list[_Value]]]:
    @wraps(operations.jobs)
    def steps(session: Session, /, state: str | None = None) -> Operation[list[_Value]]:
        return list(map(kind, (yield from operations.jobs(session, state))))

    return steps


class _BaseJob:
    def __init__(self, address: JobAddress) -> None:
        self._target = address
        self.id = address.id
        """The id that `client.job` takes to find the job again."""
        self.name: str | None = address.info.get("name")
        """The name that it was submitted with, if any."""

    def __repr__(self) -> str:
        return f"<einfold job {self.id}" + (f" {self.name!r}>" if self.name else ">")


class Job(_BaseJob):
    """A contraction or a program that the server runs by itself."""

    progress = _blocking(operations.job_progress)
    cancel = _blocking(operations.job_cancel)
    result = _blocking(operations.job_result)


class AsyncJob(_BaseJob):
    """A `Job` whose methods are awaited."""

    progress = _awaitable(operations.job_progress)
    cancel = _awaitable(operations.job_cancel)
    result = _awaitable(operations.job_result)


class _BaseClient:
    _open: ClassVar[Any]

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        timeout: float | None = 600,
        retries: int = 4,
        progress: bool | None = None,
    ) -> None:
        """`token` is EINFOLD_TOKEN by default. `timeout` is the most seconds of silence from the
        server, as while it contracts. `progress` shows bars always or never; by default, for slow
        work on a terminal."""
        try:
            address = httpx.URL(url)
        except (httpx.InvalidURL, TypeError):
            address = httpx.URL()
        is_escaped = "%" in address.host and ":" not in address.host  # Only IPv6 has a use for it.
        if address.scheme not in ("http", "https") or not address.host or is_escaped:
            raise OptionError("url must be like http://localhost:8000")
        if token is None and not (address.username or address.password):
            token = os.environ.get("EINFOLD_TOKEN")
        token = token and token.strip()
        if token and not (token.isascii() and token.isprintable()):
            raise OptionError("token must be printable ASCII")
        if token and (address.username or address.password):
            raise OptionError(
                "the URL has a user name or a password, which would take the token's place in the "
                "Authorization header; give only one of them"
            )
        timeout = read_seconds("timeout", None if timeout == inf else timeout)
        connect = min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)
        self._target = Session(
            self._open(address.host),
            str(address.copy_with(query=None, fragment=None)).rstrip("/"),
            {"authorization": f"Bearer {token}"} if token else {},
            httpx.Timeout(timeout, connect=connect).as_dict(),
            retries,
            progress,
        )

    def __repr__(self) -> str:
        return f"<einfold.{type(self).__name__} of {self._target.address}>"


class Client(_BaseClient):
    """A connection to `einfold serve`, which threads and forked processes may share."""

    _open = BlockingPools

    einsum = _blocking(operations.einsum)
    scaled_einsum = _blocking(operations.scaled_einsum)
    einsum_into = _blocking(operations.einsum_into)
    run = _blocking(operations.run)
    plan = _blocking(operations.plan)
    put = _blocking(operations.put)
    get = _blocking(operations.get)
    delete = _blocking(operations.delete)
    tensor = _blocking(operations.tensor)
    tensors = _blocking(operations.tensors)
    capabilities = _blocking(operations.capabilities)
    submit = _blocking(_as_job(Job, operations.submit))
    job = _blocking(_as_job(Job, operations.job))
    jobs = _blocking(_as_jobs(Job))

    def close(self) -> None:
        """Close the connections. The end of a `with` block does too."""
        self._target.pools.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient):
    """A `Client` whose methods are awaited, on asyncio."""

    _open = AsyncPools

    einsum = _awaitable(operations.einsum)
    scaled_einsum = _awaitable(operations.scaled_einsum)
    einsum_into = _awaitable(operations.einsum_into)
    run = _awaitable(operations.run)
    plan = _awaitable(operations.plan)
    put = _awaitable(operations.put)
    get = _awaitable(operations.get)
    delete = _awaitable(operations.delete)
    tensor = _awaitable(operations.tensor)
    tensors = _awaitable(operations.tensors)
    capabilities = _awaitable(operations.capabilities)
    submit = _awaitable(_as_job(AsyncJob, operations.submit))
    job = _awaitable(_as_job(AsyncJob, operations.job))
    jobs = _awaitable(_as_jobs(AsyncJob))

    async def close(self) -> None:
        """Close the connections. The end of an `async with` block does too."""
        await self._target.pools.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
