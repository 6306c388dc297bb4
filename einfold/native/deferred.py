"""Machine code that a caller can do without for a while, and that takes seconds to build."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from threading import Lock, Thread
from time import perf_counter

from einfold.lazy import loading
from einfold.native.store import ObjectFile

_SECONDS_PER_LOOK = 0.1
_linking = Lock()
_is_exiting = False


@atexit.register
def _stop_linking() -> None:
    """LLVM's destructors must not run while a thread is inside it."""
    global _is_exiting
    with _linking:
        _is_exiting = True


class Deferred:
    """An object file that is handed to `link` once: from the disk, or when its build is over."""

    def __init__(self, file: ObjectFile, link: Callable[[bytes], None]) -> None:
        self._file, self._link = file, link
        self._is_requested = self.is_linked = False
        self._linker: Thread | None = None
        self.successor: ObjectFile | None = None
        """It is built next, if this one had to be built in the background."""

    def request(self) -> bool:
        """Link it if it is on the disk, or else have it built. Returns whether it is linked."""
        if not self.is_linked and not self._link_once(self._file.stored()):
            if not self._is_requested and self._file.build_in_background():
                # A process at its limit, or on its way out, gets no thread. Later requests link it.
                with suppress(RuntimeError):
                    linker = Thread(target=self._link_when_built, name="einfold-link", daemon=True)
                    linker.start()
                    self._linker = linker
            self._is_requested = True
        return self.is_linked

    def wait(self) -> None:
        if not self.is_linked:
            self._link_once(self._file.wait())

    def wait_at_most(self, seconds: float) -> bool:
        """`wait`, but for another process if possible, since a build in this one heeds neither the
        clock nor Ctrl-C. Returns whether it is linked."""
        deadline = perf_counter() + seconds
        while not self.request() and self._linker and self._linker.is_alive():
            if (left := deadline - perf_counter()) <= 0:
                return False
            self._linker.join(min(left, _SECONDS_PER_LOOK))
        self.wait()
        return True

    def _link_when_built(self) -> None:
        self._file.wait_for_builder()
        self._link_once(self._file.stored(), is_optional=True)
        if self.successor and not self.successor.stored():
            self.successor.build_in_background()

    def _link_once(self, code: bytes | None, is_optional: bool = False) -> bool:
        with loading(), _linking:
            if code and not self.is_linked and not (is_optional and _is_exiting):
                self._link(code)
                self.is_linked = True
        return self.is_linked
