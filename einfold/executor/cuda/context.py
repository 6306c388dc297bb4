"""A GPU's context, for the driver calls that make and destroy things rather than queue work."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from einfold.errors import DeviceError
from einfold.executor.cuda.libraries import call_driver, relaxed_capture


class Context:
    """The primary context, which CuPy and PyTorch use too."""

    def __init__(self, number: int) -> None:
        self.handle = call_driver("cuDevicePrimaryCtxRetain", call_driver("cuDeviceGet", number))

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Make it current in any thread, for calls that must not break a caller's capture."""
        call_driver("cuCtxPushCurrent", self.handle)
        mode = call_driver("cuThreadExchangeStreamCaptureMode", relaxed_capture())
        try:
            yield
        finally:
            call_driver("cuThreadExchangeStreamCaptureMode", mode)
            call_driver("cuCtxPopCurrent")

    def destroy_with(self, owner: object, destructor: str, handle: Any) -> None:
        """Call one of the driver's destructors once nothing refers to `owner`."""
        weakref.finalize(owner, self._destroy, destructor, handle).atexit = False

    def _destroy(self, destructor: str, handle: Any) -> None:
        # It fails only where the context is gone already: after a fault, or in a forked child.
        with suppress(DeviceError), self.outside_capture():
            call_driver(destructor, handle)


class UnpooledMemory:
    """Memory that any stream may read. A pool would hand it out again while another stream still
    reads it, but the driver waits for its readers before it frees it."""

    def __init__(self, context: Context, nbytes: int) -> None:
        with context.outside_capture():
            address = call_driver("cuMemAlloc", max(nbytes, 1))
        context.destroy_with(self, "cuMemFree", address)
        self.ptr = int(address)
