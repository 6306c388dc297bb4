"""A GPU's context, for the driver calls that make and destroy things rather than queue work."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_void_p

from einfold.errors import DeviceError
from einfold.executor.cuda.libraries import call_driver

CAPTURE_RELAXED = 2
"""The mode in which a thread may allocate, load and free while a graph is being captured."""


class Context:
    """The primary context, which CuPy and PyTorch use too."""

    def __init__(self, number: int) -> None:
        device, self.handle = c_int(), c_void_p()
        call_driver("cuDeviceGet", byref(device), number)
        call_driver("cuDevicePrimaryCtxRetain", byref(self.handle), device)

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Make it current in any thread, for calls that must not break a caller's capture."""
        mode = c_int(CAPTURE_RELAXED)
        call_driver("cuCtxPushCurrent_v2", self.handle)
        try:
            call_driver("cuThreadExchangeStreamCaptureMode", byref(mode))
            yield
        finally:
            call_driver("cuThreadExchangeStreamCaptureMode", byref(mode))
            call_driver("cuCtxPopCurrent_v2", byref(c_void_p()))

    def destroy_with(self, owner: object, destructor: str, handle: c_void_p) -> None:
        """Call one of the driver's destructors once nothing refers to `owner`."""
        weakref.finalize(owner, self._destroy, destructor, handle).atexit = False

    def _destroy(self, destructor: str, handle: c_void_p) -> None:
        # It fails only where the context is gone already: after a fault, or in a forked child.
        with suppress(DeviceError), self.outside_capture():
            call_driver(destructor, handle)


class UnpooledMemory:
    """Memory that any stream may read. A pool would hand it out again while another stream still
    reads it, but the driver waits for its readers before it frees it."""

    def __init__(self, context: Context, nbytes: int) -> None:
        address = c_void_p()
        with context.outside_capture():
            call_driver("cuMemAlloc_v2", byref(address), c_size_t(max(nbytes, 1)))
        context.destroy_with(self, "cuMemFree_v2", address)
        self.ptr = address.value or 0
