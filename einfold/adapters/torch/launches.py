"""A contraction on a GPU from the tensors' bare addresses, with no CuPy array or context."""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import torch

from einfold.adapters.torch.memory import allocator, gpu
from einfold.adapters.torch.prepared import Evaluator
from einfold.engine.call import Call
from einfold.engine.compiled import Compiled
from einfold.engine.direct import first_calls_pattern
from einfold.engine.template import Template
from einfold.errors import DeviceError
from einfold.executor.backend import ArrayForm
from einfold.executor.backends import open_first_calls
from einfold.executor.cuda.borrowed import ByAddress
from einfold.executor.devices import current
from einfold.planner.cuda.loops import VECTOR_BYTES

# A call that recurs gets kernels of its own, which save about a third of its time. Choosing one
# takes some 10 ms of the interpreter from the training loop, so this much time has to be at stake.
_RECURRING_MICROSECONDS = 30_000


class _Lent(NamedTuple):
    ptr: int
    storage: Any


class _Stream:
    """PyTorch's current stream, as a `LendingStream`."""

    __slots__ = ("_device", "ptr")

    def __init__(self, device: Any, handle: int) -> None:
        self._device, self.ptr = device, handle

    def is_capturing(self) -> bool:
        return torch._C._cuda_isCurrentStreamCapturing()  # type: ignore[no-any-return]

    def lend(self, nbytes: int) -> _Lent:
        storage = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        return _Lent(storage.data_ptr(), storage)


class Launcher:
    """It takes tensors of the forms that it was made for, and leaves to `general` the calls that
    need more than a list of launches. Any number of threads may share it."""

    def __init__(
        self, template: Template, forms: tuple[ArrayForm, ...], device: Any, general: Evaluator
    ) -> None:
        gpu()  # It explains a missing CuPy.
        self._template, self._forms, self._general = template, forms, general
        self._device, self._number = device, device.index
        self._adopt(self._first_plan() or self._executable())

    def __call__(self, tensors: Sequence[Any]) -> Any:
        number, addresses = self._number, [x.data_ptr() for x in tensors]
        if self._plan is None or torch._C._cuda_getDevice() != number:
            return self._general(tensors)
        for address in addresses:
            if address % VECTOR_BYTES or not address:
                return self._general(tensors)
        new, start = self._plan
        result = new()
        addresses.append(result.data_ptr())
        try:
            start(_Stream(self._device, torch._C._cuda_getCurrentRawStream(number)), addresses)
        except DeviceError:  # The engine gives a new thread its context, or else raises it again.
            return self._general(tensors)
        self._calls_left -= 1
        if self._calls_left < 0:
            self._adopt(self._executable())
        return result

    def _adopt(self, plan: ByAddress | None) -> None:
        microseconds = plan and plan.microseconds
        self._calls_left = _RECURRING_MICROSECONDS / microseconds if microseconds else inf
        self._plan = plan and (allocator(plan.result, self._device), plan.start)

    def _first_plan(self) -> ByAddress | None:
        """The plan on general kernels, which takes microseconds to make."""
        template, forms = self._template, self._forms
        dtypes = {template.dtype or forms[0].dtype, *(form.dtype for form in forms)}
        if isinstance(template, Compiled) or len(dtypes) > 1:
            return None
        if not (pattern := first_calls_pattern(template.equation, template.options, self._number)):
            return None
        return open_first_calls(self._number).by_address(pattern, template.options.precision, forms)

    def _executable(self) -> ByAddress | None:
        call = Call(self._forms, (True,) * len(self._forms), self._number)
        with current(self._number):
            path = self._template.executable_for(call).fast_path
        return getattr(path, "by_address", None)
