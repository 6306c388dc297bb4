"""The copies of resident tensors that are kept ready for use."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from einfold.executor.backend import Array
from einfold.executor.devices import Device
from einfold.server import disk
from einfold.server.files import File
from einfold.server.spec import on_device
from einfold.server.tensors import ResidentTensor


@dataclass
class LoadedTensor:
    """A resident tensor in memory or on the device, loaded by the first request that needs it."""

    tensor: ResidentTensor
    device: Device
    is_cached: bool
    users: int = 0
    _array: Array = None
    _loading: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def array(self) -> Array:
        async with self._loading:
            if self._array is None:
                self._array = await asyncio.to_thread(self._load)
        return self._array

    def _load(self) -> Array:
        return on_device(disk.load(self.tensor.file.record)[0], self.device)


class TensorCache:
    """The most recently used tensors that fit a budget. One that is in use is never dropped."""

    def __init__(self, capacity: int, device: Device) -> None:
        self.used = 0
        self._capacity = capacity
        self._device = device
        self._loaded: dict[File, LoadedTensor] = {}  # Last is latest.

    @contextmanager
    def use(self, tensors: Iterable[ResidentTensor]) -> Iterator[dict[File, LoadedTensor]]:
        """Hold the tensors, by file. One that does not fit is left for its user to reserve."""
        with ExitStack() as held:
            yield {
                each.file: held.enter_context(self._use(each)) for each in _largest_first(tensors)
            }

    def overflow(self, tensors: Iterable[ResidentTensor]) -> int:
        """The bytes that `use` would leave uncached if nobody else were using the cache."""
        room, overflow = self._capacity, 0
        for tensor in _largest_first(tensors):
            if tensor.form.nbytes <= room:
                room -= tensor.form.nbytes
            else:
                overflow += tensor.form.nbytes
        return overflow

    @contextmanager
    def _use(self, tensor: ResidentTensor) -> Iterator[LoadedTensor]:
        with tensor.file.hold() as file:
            loaded = self._loaded.pop(file, None) or self._admit(tensor)
            if loaded.is_cached:
                self._loaded[file] = loaded
            loaded.users += 1
            try:
                yield loaded
            finally:
                loaded.users -= 1

    def _admit(self, tensor: ResidentTensor) -> LoadedTensor:
        excess, victims = self.used + tensor.form.nbytes - self._capacity, []
        for file, loaded in self._loaded.items():
            if excess <= 0:
                break
            if not loaded.users:
                victims.append(file)
                excess -= loaded.tensor.form.nbytes
        if excess <= 0:
            for file in victims:
                file.when_gone.remove(self._drop)
                self._drop(file)
            self.used += tensor.form.nbytes
            tensor.file.when_gone.append(self._drop)
        return LoadedTensor(tensor, self._device, excess <= 0)

    def _drop(self, file: File) -> None:
        self.used -= self._loaded.pop(file).tensor.form.nbytes


def _largest_first(tensors: Iterable[ResidentTensor]) -> list[ResidentTensor]:
    """The order of caching, so that a small tensor cannot keep out one that fits only there."""
    return sorted(dict.fromkeys(tensors), key=lambda tensor: tensor.form.nbytes, reverse=True)
