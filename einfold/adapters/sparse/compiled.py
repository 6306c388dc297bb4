"""What `compile` and `plan` make of a call with a sparse operand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from einfold.adapters.arrays import as_array, require_constant
from einfold.adapters.sparse.calls import bare, read_operands
from einfold.engine.arguments import read_equation, template_of
from einfold.engine.compiled import require_forms
from einfold.engine.factors import Factors
from einfold.engine.operands import read_form
from einfold.engine.pickled import FORMAT_VERSION, require_version, write_equation, write_options
from einfold.engine.sparse.arrays import SparseArray, unshared
from einfold.engine.sparse.executable import CountedForm, counted_form, executable_of, home_of
from einfold.engine.template import Template
from einfold.executor.backend import ArrayForm
from einfold.executor.backends import get_backend
from einfold.executor.devices import Device, move
from einfold.executor.sparse.entries import Entries
from einfold.lazy import lazy
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.plan import Plan
from einfold.planner.semiring import SEMIRINGS

Contract = Callable[[Template, tuple[Any, ...], Any, Factors | None], Any]


class SparseCompiled(Template):
    """The operands' shapes and dtypes are fixed, but not their entries. Its one fast path takes
    every call, and passes it with the constants to `contract`."""

    def __init__(
        self,
        template: Template,
        forms: Sequence[CountedForm],
        constants: Mapping[int, Any],
        home: Device,
        contract: Contract,
    ) -> None:
        """`forms` includes those of the constants, which are by position."""
        super().__init__(template.equation, template.dtype, template.options)
        self._template, self._contract, self._home = template, contract, home
        self._forms, self._constants = tuple(forms), dict(sorted(constants.items()))
        self._executable = executable_of(template, self._forms, self.dtype, home, False)

    @classmethod
    def of(
        cls,
        template: Template,
        examples: Sequence[Any],
        constants: Mapping[int, Any],
        contract: Contract,
    ) -> "SparseCompiled":
        """An example may be just an `ArrayForm`."""
        semiring, every = SEMIRINGS[template.options.semiring], list(examples)
        for position, constant in sorted(constants.items()):
            require_constant(constant, f"operand {position}")
            every.insert(position, constant)
        read = read_operands(every, semiring, _as_example)
        arrays, copies = bare(read), {at: _copied(read[at]) for at in constants}
        home = home_of([x for x in arrays if type(x) is not ArrayForm])
        return cls(template, list(map(counted_form, arrays)), copies, home, contract)

    @property
    def fast_paths(self) -> tuple[Callable[..., Any], ...]:  # type: ignore[override]
        return (self._call,)

    scaled_paths = fast_paths

    @lazy
    def plan(self) -> Plan:
        return self._executable.describe()

    def prepare(self) -> None:
        """Nothing can be done ahead, since a call's kernels depend on how its entries are kept."""

    def state(self) -> dict[str, Any]:
        """As `engine.pickled` writes a dense one, with only Python's and NumPy's own types."""
        return {
            "version": FORMAT_VERSION,
            "equation": write_equation(self.equation),
            "dtype": self.dtype,
            "options": write_options(self.options, self.plan.path),
            "sparse_operands": list(map(tuple, self._forms)),
            "device": self._home,
            "constants": {at: _write_constant(x) for at, x in self._constants.items()},
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], contract: Contract) -> "SparseCompiled":
        require_version(state)
        if (home := state["device"]) is not None:
            get_backend("cuda", home)  # It loads CuPy, or says why it cannot.
        options = read_options_and_strategy(state["options"])
        template = template_of(read_equation(state["equation"]), state["dtype"], options)
        constants = {at: _read_constant(x, home) for at, x in state["constants"].items()}
        forms = [CountedForm(*form) for form in state["sparse_operands"]]
        return cls(template, forms, constants, home, contract)

    def _call(self, operands: tuple[Any, ...], out: Any, factors: Factors | None = None) -> Any:
        every = [x if hasattr(x, "dtype") else as_array(x, "an operand") for x in operands]
        expected = {at: x for at, x in enumerate(self._forms) if at not in self._constants}
        require_forms(list(map(read_form, every)), expected)
        for position, constant in self._constants.items():
            every.insert(position, constant)
        for fast_path in () if factors else self._template.fast_paths:
            if (result := fast_path(tuple(every), out)) is not None:
                return result
        return self._contract(self._template, tuple(every), out, factors)


def _as_example(value: Any, owner: str) -> Any:
    return value if type(value) is ArrayForm else as_array(value, owner)


def _copied(array: Any) -> Any:
    if isinstance(array, SparseArray):
        return replace(array, entries=unshared(array.entries, [array.entries]))
    return array.copy("K")


def _write_constant(array: Any) -> Any:
    if isinstance(array, SparseArray):
        return tuple(array.entries.moved(None)), array.library, array.format
    return move(array, None)


def _read_constant(data: Any, home: Device) -> Any:
    if isinstance(data, tuple):
        return SparseArray(Entries(*data[0]).moved(home), *data[1:])
    return move(data, home) if data.ndim else data
