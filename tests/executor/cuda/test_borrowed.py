"""PyTorch's calls on bare addresses. To the emulated GPU, a CPU tensor is in device memory."""

from itertools import pairwise

import pytest

from einfold.engine import direct
from einfold.engine.arguments import template_of
from einfold.executor.cuda.first_calls import FirstCalls
from einfold.options import DEFAULTS
from einfold.planner.parse import parse
from tests.executor.cuda.test_first_calls import build_families, machine_code  # noqa: F401

torch = pytest.importorskip("torch")


@pytest.fixture
def launcher(emulated, general, monkeypatch):
    """A function that makes one for an equation and its operands."""
    from einfold.adapters.torch import launches, memory

    first_calls = FirstCalls(emulated._device)
    monkeypatch.setattr(direct, "get_backend", lambda *arguments: emulated)
    monkeypatch.setattr(launches, "open_first_calls", lambda number: first_calls)
    monkeypatch.setattr(launches, "gpu", lambda: None)
    monkeypatch.setattr(launches, "_RECURRING_MICROSECONDS", 1)
    for name, function in {
        "_cuda_getDevice": lambda: None,
        "_cuda_getCurrentRawStream": lambda _: emulated.stream,
        "_cuda_isCurrentStreamCapturing": lambda: emulated.stream in emulated.driver.captures,
    }.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    build_families(emulated, "f8")

    def make(equation, operands):
        template, forms = (
            template_of(parse(equation), None, DEFAULTS),
            map(memory.form_of, operands),
        )
        return launches.Launcher(template, tuple(forms), operands[0].device, lambda _: "declined")

    return make


@pytest.mark.parametrize("count", [3, 12])
def test_a_call_is_right_before_and_after_it_recurs(emulated, launcher, count):
    labels = "abcdefghijklm"[: count + 1]
    equation = ",".join(map("".join, pairwise(labels))) + f"->{labels[-1]}a"
    matrices = torch.randn(6, count, 40, 40, dtype=torch.float64)
    launch = launcher(equation, list(matrices[0]))
    for operands in map(list, matrices):
        torch.testing.assert_close(launch(operands), torch.einsum(equation, *operands))
    assert emulated.launch_lists[-1].slots == count + 2
    unaligned = matrices.flatten()[1:1601].view(40, 40)
    assert launch([unaligned, *operands[1:]]) == "declined"
