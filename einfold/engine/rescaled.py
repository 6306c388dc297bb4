"""Templates and executables for `scaled_einsum`, whose results are a mantissa and an exponent."""

import sys
from collections.abc import Callable, Sequence
from math import inf
from operator import attrgetter
from typing import Any
from weakref import ref

import numpy as np

from einfold.engine.call import Call
from einfold.engine.conversion import convert, require_domain
from einfold.engine.executable import Executable
from einfold.engine.ordering import Ordered
from einfold.engine.sliced import Sliced
from einfold.engine.split import split_form
from einfold.engine.template import Template, templates
from einfold.errors import DTypeError, OptionError
from einfold.executor.backend import Array, Backend, FastPath
from einfold.executor.devices import current, move
from einfold.executor.rescaling import as_integer
from einfold.lazy import lazy, loading
from einfold.options import Options
from einfold.planner.dtypes import DType, read_dtype, result_dtype, working_dtype


def rescaled(template: Template) -> Template:
    """The template whose `contract` gives `(mantissa, exponent)`."""
    if kept := templates.get(key := (_RescaledTemplate, template)):
        return kept
    made = _RescaledTemplate(template.equation, template.dtype, template.options)
    return made if template.options.is_watched else templates.put(key, made, made.nbytes)


def mantissa_dtype(dtypes: Sequence[DType], requested: DType | None, options: Options) -> DType:
    """It raises for a call whose result does not scale with each of its operands."""
    if options.semiring not in ("sum-product", "max-times"):
        raise OptionError(
            f"scaled_einsum takes the semirings 'sum-product' and 'max-times', and "
            f"{options.semiring!r} adds its operands, so einsum can take it as it is"
        )
    if options.boundary == "normalize":
        raise OptionError("scaled_einsum does not take boundary='normalize', which is a quotient")
    dtype = result_dtype(dtypes or [read_dtype(float)], requested, options.casting)
    if dtype.kind == "O" or (dtype.kind in "biu" and requested is not None):
        raise DTypeError(f"a mantissa needs a floating-point dtype, not {dtype}; give dtype=float")
    return read_dtype(float) if dtype.kind in "biu" else dtype


class _RescaledTemplate(Template):
    _direct = ()

    def _build(self, call: Call) -> Executable:
        dtype = mantissa_dtype([form.dtype for form in call.forms], self.dtype, self.options)
        options = self.options._replace(casting="unsafe")
        if self.equation.groups and self.equation.groups[-1]:  # The result's axes must merge.
            options = options._replace(order="C")
        ordered = Template(self.equation, working_dtype(dtype), options).order(call)
        return _RescaledExecutable(ordered._replace(is_rescaled=True), call, dtype)

    def _first_calls_on(self, device: int) -> None:
        """It has no such path."""


class _RescaledExecutable(Executable):
    def __init__(self, ordered: Ordered, call: Call, dtype: DType) -> None:
        """A mantissa of half precision is rounded to its `dtype` only once it is in range."""
        self._given = call
        if ordered.network.equation.groups:
            forms = (split_form(ordered.network, *each) for each in enumerate(call.forms))
            call = call._replace(forms=tuple(forms))
        super().__init__(ordered, call)
        self._dtype = dtype
        has_scalars = not all(form.shape for form in call.forms)  # Those may be on the host.
        self._may_move = self._body.device is not None and (call.home is None or has_scalars)

    @lazy
    def fast_path(self) -> FastPath | None:
        """For hundreds of tiny operands, making a `Call` takes longer than contracting them."""
        call, body, owner = self._given, self._body, ref(self)
        if not isinstance(body, Sliced) or not all(call.aligned):
            return None
        network = self._ordered.network
        is_direct = self._dtype == network.dtype and body.device == call.home
        is_direct &= not (network.equation.groups or network.semiring.takes_no_negatives)
        if is_direct and (path := body.rescaled_fast_path(call.forms)):
            return path
        is_same = _checker(call, self._ordered.backend)

        def run_if_same(arrays: Sequence[Array], out: None) -> Any:
            return own.run(arrays) if is_same(arrays) and (own := owner()) else None

        return run_if_same

    def run(self, arrays: Sequence[Array], out: Any = None, factors: Any = None) -> Any:
        ordered, body, home = self._ordered, self._body, self._call.home
        network = ordered.network
        if network.equation.groups:
            arrays = [array.reshape(form.shape) for array, form in zip(arrays, self._call.forms)]
        with current(ordered.backend.device):
            if network.semiring.takes_no_negatives:
                require_domain(ordered, dict(enumerate(arrays)))
            if self._may_move:
                arrays = [move(array, body.device) for array in arrays]
            if isinstance(body, Sliced):
                result, exponent = body.run_rescaled(arrays)
            else:  # The sum is empty.
                result, exponent = body.run(arrays, None, None), -inf
            result = move(convert(result, self._dtype, copy=False), home)
        if network.equation.groups:
            result = result.reshape(network.merged_shape)
        mantissa = result[()] if home is None and not result.ndim else result
        return mantissa, as_integer(exponent)


def _checker(call: Call, backend: Backend) -> Callable[[Sequence[Array]], bool]:
    """A quick test of whether operands are aligned, and have the forms and device of a call."""
    if call.home is None and backend.name == "cpu":
        with loading():
            from einfold.executor.cpu.runner import signature_test

        return signature_test(call.forms)
    if call.home is None:
        kind, place, value = np.ndarray, "flags.aligned", 1
    else:
        kind, place, value = sys.modules["cupy"].ndarray, "data.device_id", call.home
    read = attrgetter("shape", "strides", "dtype", place)
    expected = [(*form, value) for form in call.forms]
    return lambda arrays: set(map(type, arrays)) == {kind} and list(map(read, arrays)) == expected
