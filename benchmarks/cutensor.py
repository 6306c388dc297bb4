"""cuTENSOR as a peer, through its C library, so that no wrapper's time is held against it.

Each step of a path gets the quicker of the library's default plan and its patient one.
"""

from ctypes import CDLL, byref, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache, partial

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from benchmarks.gpu import seconds

# From cutensor/types.h and library_types.h.
_DATA_TYPES = {"float32": 0, "float64": 1, "complex64": 4, "complex128": 5}
_AS_IT_IS, _ALGORITHMS, _NO_JIT, _LARGEST_WORKSPACE, _REQUIRED_WORKSPACE = 1, (-1, -6), 0, 3, 0
_ALIGNMENT = 256


class Library:
    def __init__(self):
        self.c, self.handle = CDLL(load_nvidia_dynamic_lib("cutensor").abs_path), c_void_p()
        _check(self.c.cutensorCreate(byref(self.handle)))

    def create(self, what, *arguments):
        made = c_void_p()
        _check(getattr(self.c, f"cutensorCreate{what}")(self.handle, byref(made), *arguments))
        return made

    def tensor(self, term, array):
        """The arguments that stand for a tensor in an operation."""
        vector = c_int64 * len(term)
        axes = vector(*array.shape), vector(*(n // array.itemsize for n in array.strides))
        form = self.create(
            "TensorDescriptor", len(term), *axes, _DATA_TYPES[array.dtype.name], _ALIGNMENT
        )
        return form, (c_int32 * len(term))(*map(ord, term))


_library = cache(Library)


class Step:
    """A planned product of two tensors, whose result is in C order."""

    def __init__(self, terms, arrays, algorithm):
        library, result = _library(), arrays[-1]
        left, right, made = map(library.tensor, terms, arrays)
        bits = np.finfo(result.dtype).bits
        compute = c_void_p.in_dll(library.c, f"CUTENSOR_COMPUTE_DESC_{bits}F")
        tensors = (*left, _AS_IT_IS, *right, _AS_IT_IS, *made, _AS_IT_IS, *made)
        operation = library.create("Contraction", *tensors, compute)
        preference, nbytes = library.create("PlanPreference", algorithm, _NO_JIT), c_uint64()
        asked = library.handle, operation, preference, _LARGEST_WORKSPACE, byref(nbytes)
        _check(library.c.cutensorEstimateWorkspaceSize(*asked))
        plan = library.create("Plan", operation, preference, nbytes)
        asked = library.handle, plan, _REQUIRED_WORKSPACE, byref(nbytes), c_size_t(8)
        _check(library.c.cutensorPlanGetAttribute(*asked))
        one, self._zero = (np.array(n, result.dtype).tobytes() for n in (1, 0))
        self._contract = partial(library.c.cutensorContract, library.handle, plan, one)
        self._nbytes, self._form = nbytes, (result.shape, result.dtype)

    def __call__(self, left, right):
        result = cupy.empty(*self._form)
        scratch = cupy.cuda.alloc(self._nbytes.value) if self._nbytes.value else None
        a, b, c = c_void_p(left.data.ptr), c_void_p(right.data.ptr), c_void_p(result.data.ptr)
        workspace = c_void_p(scratch.ptr) if scratch else None
        _check(self._contract(a, b, self._zero, c, c, workspace, self._nbytes, None))
        return result


def expression(equation, arrays, path):
    """A call that follows a path of pairs."""
    inputs, output = equation.split("->")
    terms, tensors, steps = inputs.split(","), list(arrays), []
    sizes = {label: n for term, x in zip(terms, arrays) for label, n in zip(term, x.shape)}
    for first, second in map(sorted, path):
        pair = terms.pop(second), terms.pop(first)
        operands = tensors.pop(second), tensors.pop(first)
        later = "".join(terms) + output
        kept = [label for label in dict.fromkeys(pair[1] + pair[0]) if label in later]
        terms.append("".join(kept) if terms else output)
        result = cupy.empty([sizes[label] for label in terms[-1]], arrays[0].dtype)
        plans = [Step((*pair, terms[-1]), (*operands, result), each) for each in _ALGORITHMS]
        del result
        step = min(plans, key=lambda plan: seconds(partial(plan, *operands), cupy, 3))
        tensors.append(step(*operands))
        steps.append((step, second, first))

    def call():
        tensors = list(arrays)
        for step, second, first in steps:
            tensors.append(step(tensors.pop(second), tensors.pop(first)))
        return tensors[0]

    return call


def _check(status):
    if status:
        raise RuntimeError(f"cuTENSOR failed with status {status}")
