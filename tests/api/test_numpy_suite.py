"""The installed NumPy's own einsum tests, pointed at einfold."""

import ast
import importlib
import inspect
import itertools
import textwrap
from functools import partial

import numpy as np
import pytest

import einfold

suite = importlib.import_module("numpy._core.tests.test_einsum")

# Lines of NumPy's tests that expect what docs/differences.md says einfold does otherwise. Only
# these statements are passed over; the rest of their tests still run.
DIFFERENCES = [
    '"ij->jij"',  # A repeated output label writes a diagonal.
    "[0, 52]",  # Labels have no cap.
    "[-1, 5]",  # Any hashable value is a label.
    "_contiguous is False",  # order="K" gives only C's order or Fortran's.
    "out=out, optimize='optimal'",  # `casting` holds whatever `optimize` is.
    "assert_equal(out, 7)",
]


def without_differences(function):
    """A test function, compiled again without the statements that name a difference."""
    source = textwrap.dedent(inspect.getsource(function))

    class Skip(ast.NodeTransformer):
        def visit_Expr(self, node):
            text = ast.get_source_segment(source, node)
            return ast.Pass() if any(mark in text for mark in DIFFERENCES) else node

    tree = Skip().visit(ast.parse(source))
    tree.body[0].decorator_list = []
    scope = {}
    exec(compile(ast.fix_missing_locations(tree), suite.__file__, "exec"), vars(suite), scope)
    return scope[function.__name__]


def every_test():
    for owner in (suite.TestEinsum, suite):
        for name, function in vars(owner).items():
            if name.startswith("test_"):
                marks = [
                    m.args for m in getattr(function, "pytestmark", []) if m.name == "parametrize"
                ]
                for number, values in enumerate(
                    itertools.product(*(values for _, values in marks))
                ):
                    arguments = dict(zip((names for names, _ in marks), values))
                    if arguments.get("einsum_fn") is not np.einsum_path:
                        yield pytest.param(owner, function, arguments, id=f"{name}-{number}")


@pytest.mark.parametrize(("owner", "function", "arguments"), list(every_test()))
def test_numpys_own_test_passes(monkeypatch, backend, owner, function, arguments):
    monkeypatch.setattr(np, "einsum", partial(einfold.einsum, backend=backend))
    if "einsum_fn" in arguments:
        arguments = {**arguments, "einsum_fn": np.einsum}
    without_differences(function)(*([] if owner is suite else [owner()]), **arguments)
