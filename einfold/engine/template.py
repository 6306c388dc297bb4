"""An equation with its options, free of sizes, and the two caches of `einsum`."""

from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from einfold.cache import MIB, Cache, on_release
from einfold.engine.call import Call, call_of
from einfold.engine.direct import direct_path, first_calls_path
from einfold.engine.executable import Executable
from einfold.engine.factors import Factors, scaled_dtype
from einfold.engine.ordering import Ordered, order_network
from einfold.engine.split import SplitExecutable
from einfold.errors import EinfoldError, OutOfMemoryError
from einfold.executor.backend import Array, FastPath
from einfold.executor.devices import Device, is_cupy
from einfold.lazy import lazy
from einfold.log import log
from einfold.options import Options
from einfold.planner.bind import bind
from einfold.planner.dtypes import DType, dtype_with_out, result_dtype
from einfold.planner.parse import Equation

AnyExecutable = Executable | SplitExecutable

# One that declines costs a twentieth of a microsecond, and a look into the cache about three.
_FAST_PATHS_KEPT = 4
_VARIANTS_KEPT = 8  # All that three operands can have in one order.
TEMPLATE_BYTES = 1500  # Beside those of its equation.

templates: "Cache[Hashable, Template]" = Cache(16 * MIB)
"""By whatever stands for the equation and the options in the caller's arguments."""
_executables: "Cache[tuple[Template, Call], AnyExecutable]" = Cache(
    64 * MIB, on_evict=lambda key: key[0].forget_fast_paths()
)
on_release(templates.clear)
on_release(_executables.clear)


class Template:
    """It contracts operands of any shapes, strides and dtypes that fit its equation."""

    fast_paths: tuple[FastPath, ...] = ()
    """The one for direct calls, and those of the latest executables. A caller may try them on
    anything before `contract`."""
    scaled_paths: tuple[FastPath, ...] = ()
    """The same, for calls with alpha or beta."""
    _direct: tuple[FastPath, ...] | None = None
    _home: Device = None
    _executables = _executables

    def __init__(self, equation: Equation, dtype: DType | None, options: Options) -> None:
        self.equation, self.dtype, self.options = equation, dtype, options

    @property
    def variables(self) -> Sequence[int]:
        """The positions in the equation of the operands that a call passes."""
        return range(len(self.equation.terms))

    @property
    def nbytes(self) -> int:
        return TEMPLATE_BYTES + self.equation.nbytes

    def contract(
        self, arrays: Sequence[Array], out: Any = None, factors: Factors | None = None
    ) -> Any:
        """The result of plain NumPy or CuPy arrays, in `out` if that is given."""
        arrays = tuple(arrays)
        if self._direct is None and type(arrays[0] if arrays else None) is np.ndarray:
            self.add_direct_path()
        for path in self.scaled_paths if factors else self.fast_paths:
            result = path(arrays, out, factors) if factors else path(arrays, out)
            if result is not None:
                return result
        if arrays and is_cupy(arrays[0]) and not factors:
            first_calls = self._first_calls_on(arrays[0].data.device_id)
            if first_calls and (result := first_calls(arrays, out)) is not None:
                return result
        call = call_of(arrays, out, self._home, factors)
        try:
            executable = self.executable_for(call)
            result = executable.run(arrays, out, factors)
        except MemoryError as error:
            if isinstance(error, EinfoldError):
                raise
            raise OutOfMemoryError(f"out of memory: {error}") from None
        self._keep(call, executable)
        return result

    def executable_for(self, call: Call) -> AnyExecutable:
        """The one that is kept for the call, or else a new one."""
        return self._executables.get(self._key(call)) or self._build(call)

    def add_direct_path(self) -> None:
        """`contract` does this for the first NumPy operands, since it loads the CPU's runtime."""
        direct = direct_path(self.equation, self.dtype, self.options)
        self._direct = self.fast_paths = self.scaled_paths = (direct,) if direct else ()

    def order(self, call: Call) -> Ordered:
        """The network of a call, with its order and its backend."""
        shapes, dtypes = [form.shape for form in call.forms], [form.dtype for form in call.forms]
        dtype = self.dtype
        if call.out is not None:
            dtype = dtype_with_out(dtypes, dtype, call.out.form.dtype, self.options.casting)
        if call.factor_type is not None:
            promoted = result_dtype(dtypes, dtype, "unsafe") if dtypes else np.dtype(float)
            dtype = scaled_dtype(promoted, self.dtype is not None, call.factor_type, self.options)
        network = bind(self.equation, shapes, dtypes, dtype, self.options)
        if not call.commutes:
            network = network._replace(commutes=False)
        return order_network(network, self.options, call.home)

    def varied(self, **changes: Any) -> "Template":
        """The same template with another `order`, `conjugate` or `precision`. It keeps the latest
        few."""
        key, variants = tuple(changes.items()), self._variants
        if (variant := variants.get(key)) is None:
            if len(variants) >= _VARIANTS_KEPT:
                variants.clear()
            variant = self._with(self.options._replace(**changes))
            variants[key] = variant
        return variant

    def add_fast_path(self, path: FastPath) -> None:
        """For a call that an adapter runs without `contract`."""
        self.fast_paths = self._led_by(path, self.fast_paths)

    def forget_fast_paths(self) -> None:
        """They keep their executables alive."""
        self.fast_paths = self.scaled_paths = self._direct or ()

    @lazy
    def _variants(self) -> dict[Hashable, "Template"]:
        return {}

    def _first_calls_on(self, device: int) -> FastPath | None:
        paths = self._first_calls
        if device not in paths:
            paths[device] = first_calls_path(self.equation, self.dtype, self.options, device)
        return paths[device]

    @lazy
    def _first_calls(self) -> dict[int, FastPath | None]:
        return {}

    def _with(self, options: Options) -> "Template":
        return Template(self.equation, self.dtype, options)

    def _build(self, call: Call) -> AnyExecutable:
        began = perf_counter()
        build = SplitExecutable if self.equation.groups else Executable
        executable = build(self.order(call), call)
        log("planned", perf_counter() - began, self.equation)
        return executable

    def _keep(self, call: Call, executable: AnyExecutable) -> None:
        if self.options.is_watched and self._executables is _executables:
            return  # No global cache should keep a cluster or a callback alive.
        if call.factor_type is None:
            self.fast_paths = self._led_by(executable.fast_path, self.fast_paths)
        else:
            self.scaled_paths = self._led_by(executable.fast_path, self.scaled_paths)
        if not self._executables.get(key := self._key(call)):
            self._executables.put(key, executable, self.nbytes + executable.nbytes)

    def _key(self, call: Call) -> Any:
        """What stands for a call in `_executables`."""
        return self, call

    def _led_by(self, path: FastPath | None, paths: tuple[FastPath, ...]) -> tuple[FastPath, ...]:
        if path is None or path in paths:
            return paths
        direct = self._direct or ()
        return (*direct, path, *paths[len(direct) :][: _FAST_PATHS_KEPT - 1])
