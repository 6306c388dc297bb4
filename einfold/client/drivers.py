"""The two ways to carry out an operation's steps: blocking, and on asyncio."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from typing import Any, TypeVar

import httpx

from einfold.client.exchange import Exchange, Operation, Pause
from einfold.client.pools import AsyncPools, BlockingPools
from einfold.schemas.forms import Chunk

_Value = TypeVar("_Value")


def run_blocking(pools: BlockingPools, steps: Operation[_Value]) -> _Value:
    with closing(steps):
        step = _advance(steps, None)
        while not isinstance(step, StopIteration):
            failure = None
            if isinstance(step, Pause):
                time.sleep(step.seconds)
            else:
                try:
                    response = pools.current().send(step.build(iter), stream=True)
                    with closing(response):
                        step.begin(response)
                        for chunk in response.iter_bytes():
                            step.take(chunk)
                except httpx.RequestError as error:
                    failure = error
            step = _advance(steps, failure)
    value: _Value = step.value
    return value


async def run_async(pools: AsyncPools, steps: Operation[_Value]) -> _Value:
    with closing(steps):
        step = _advance(steps, None)
        while not isinstance(step, StopIteration):
            failure = None
            if isinstance(step, Pause):
                await asyncio.sleep(step.seconds)
            else:
                try:
                    http = await pools.current()
                    response = await http.send(step.build(_as_async), stream=True)
                    async with aclosing(response):
                        step.begin(response)
                        async for chunk in response.aiter_bytes():
                            step.take(chunk)
                except httpx.RequestError as error:
                    failure = error
            step = _advance(steps, failure)
    value: _Value = step.value
    return value


def _advance(steps: Operation[Any], failure: Exception | None) -> Exchange | Pause | StopIteration:
    try:
        return steps.throw(failure) if failure else next(steps)
    except StopIteration as end:
        return end.with_traceback(None)


async def _as_async(chunks: Iterator[Chunk]) -> AsyncIterator[Chunk]:
    """The chunks as an asynchronous stream, which lets other tasks run between them."""
    for chunk in chunks:
        yield chunk
        await asyncio.sleep(0)
