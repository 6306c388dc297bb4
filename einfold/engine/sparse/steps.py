"""Running one step of a sparse plan. Dense steps and copies are calls of the ordinary engine."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from einfold.engine.arguments import template_of
from einfold.engine.template import Template
from einfold.errors import IndexingError
from einfold.executor.allocation import allocate
from einfold.executor.backend import Array, ArrayForm, Backend, dense_form
from einfold.executor.backends import open_gpu
from einfold.executor.sparse.addresses import AddressedGather
from einfold.executor.sparse.entries import Entries, coalesced, on_labels, spread
from einfold.executor.sparse.joins import Arithmetic, join, sample
from einfold.executor.sparse.reference import ReferenceGather
from einfold.executor.sparse.terms import announce
from einfold.executor.views import viewer
from einfold.lazy import loading
from einfold.options import DEFAULTS, Options
from einfold.planner.arithmetic import size_of
from einfold.planner.bind import Labels, Network
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import dense_strides
from einfold.planner.parse import Equation
from einfold.planner.sparse.costs import DENSE, JOIN, SAMPLE
from einfold.planner.sparse.loops import Gather, choose_layouts, lower_gather
from einfold.planner.sparse.steps import SparseStep

PAIR_BYTES = 64
"""What a term of a join counts for against `memory_limit`, since it may have to be sorted."""
_FORMS_KEPT = 8  # Of one gather's inputs. Only their strides and counts can differ between calls.

_Lowered = tuple[list[Labels | None], Any]


def dense_template(terms: Sequence[Labels], labels: Labels, options: Options) -> Template:
    """The template of a dense step, whose result is in C order."""
    own = DEFAULTS._replace(
        order="C", backend=options.backend, precision=options.precision, semiring=options.semiring
    )
    return template_of(Equation(tuple(terms), labels), None, own)


def runner_of(
    step: SparseStep, network: Network, options: Options, backend: Backend
) -> Callable[[Sequence[Any]], Any]:
    """A function from the step's inputs to its result: `Entries`, or an array in any layout."""
    if step.kind in (JOIN, SAMPLE):
        most_pairs = options.memory_limit and options.memory_limit // PAIR_BYTES
        how = Arithmetic(network.semiring, most_pairs, backend.name == "cpu")
        multiply = join if step.kind == JOIN else sample
        return lambda inputs: multiply(inputs, step.terms, step.labels, how)
    if step.kind == DENSE:
        template = dense_template(step.terms, step.labels, options)
        return lambda inputs: backend.arrays.asarray(template.contract(inputs), inputs[0].dtype)
    return GatherStep(step, network, options, backend)


class GatherStep:
    def __init__(
        self, step: SparseStep, network: Network, options: Options, backend: Backend
    ) -> None:
        self._step, self._options, self._backend = step, options, backend
        self._sizes, self._semiring = network.sizes, network.semiring
        self._dtype = working_dtype(network.dtype)
        self._is_sampled = step.entries is not None and set(step.labels) <= set(step.terms[0])
        self._columns = size_of(set().union(*step.terms) - set(step.terms[0]), network.sizes)
        self._lowered: dict[Hashable, _Lowered] = {}

    def __call__(self, inputs: Sequence[Any]) -> Any:
        (entries, *factors), (pattern, *_), labels = inputs, self._step.terms, self._step.labels
        if not self._is_sampled:
            dense = self._run(entries, factors)
            return dense if self._step.entries is None else self._with_terms(entries, dense)
        if factors:
            entries = entries._replace(values=self._run(entries, factors))
        entries = on_labels(entries, pattern, labels)
        return entries if len(labels) == len(pattern) else coalesced(entries, self._semiring)

    def lower(
        self, count: int, factors: Sequence[Array | ArrayForm]
    ) -> tuple[list[Labels | None], Gather]:
        """The layouts of the copies, and the loops, for factors like these."""
        pattern, *terms = self._step.terms
        tensors = [
            {label: stride // x.dtype.itemsize for label, stride in zip(term, x.strides)}
            for term, x in zip(terms, factors)
        ]
        tensors.append({} if self._is_sampled else dense_strides(self._step.labels, self._sizes))
        layouts = choose_layouts(pattern, count, self._sizes, tensors)
        return layouts, lower_gather(pattern, self._sizes, tensors, layouts, self._is_sampled)

    def by_address(self, entries: Entries, factors: Sequence[Array]) -> AddressedGather | None:
        """The step for other inputs like these, if it can take them as they are."""
        layouts, kernel = self._kernel_for(entries, factors)
        return None if any(layouts) else kernel.by_address(entries)

    def _run(self, entries: Entries, factors: list[Array]) -> Array:
        step, count = self._step, len(entries.values)
        announce(count * self._columns - step.term_count)  # A join may have given more entries.
        (*layouts, own), kernel = self._kernel_for(entries, factors)
        for at, (term, layout) in enumerate(zip(step.terms[1:], layouts)):
            if layout:
                factors[at] = dense_template([term], layout, self._options).contract([factors[at]])
        shape = (count,) if self._is_sampled else tuple(self._sizes[n] for n in own or step.labels)
        result = allocate(self._backend, dense_form(shape, self._dtype))
        if not kernel.run(entries, factors, result):
            raise IndexingError("a sparse operand's indices changed while the call ran")
        return viewer(own, step.labels)(result) if own else result

    def _kernel_for(self, entries: Entries, factors: Sequence[Array]) -> _Lowered:
        count, forms = len(entries.values), tuple([(x.strides, x.dtype) for x in factors])
        key = count, entries.compressed, entries.index_bytes, forms
        if (lowered := self._lowered.get(key)) is None:
            if len(self._lowered) >= _FORMS_KEPT:
                self._lowered.clear()
            layouts, gather = self.lower(count, factors)
            lowered = self._lowered[key] = layouts, self._kernel(gather, entries, factors)
        return lowered

    def _kernel(self, gather: Gather, entries: Entries, factors: Sequence[Array]) -> Any:
        if self._backend.name == "numpy":
            return ReferenceGather(gather, self._semiring)
        with loading():
            if self._backend.name == "cpu":
                from einfold.executor.sparse.cpu import CpuGather

                dtypes = [*(x.dtype for x in factors), self._dtype]
                return CpuGather(gather, entries, dtypes, self._semiring)
            from einfold.executor.sparse.cuda import CudaGather

        return CudaGather(
            gather, entries, self._dtype, self._semiring, open_gpu(self._backend.device or 0)
        )

    def _with_terms(self, entries: Entries, dense: Array) -> Entries:
        """The elements of a dense result that have a term."""
        pattern, labels = self._step.terms[0], self._step.labels
        rows = coalesced(on_labels(entries, pattern, tuple(n for n in labels if n in pattern)))
        held, anywhere = (
            iter(rows.expanded().indices),
            rows.arrays.zeros(len(rows.values), np.int64),
        )
        indices = tuple(next(held) if label in pattern else anywhere for label in labels)
        shape = tuple(self._sizes[label] if label in pattern else 1 for label in labels)
        every = spread(Entries(shape, rows.values, indices), dense.shape)
        return every._replace(values=dense[every.indices])
