import sys
from types import ModuleType

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import einfold

THEIRS = torch.einsum


@pytest.fixture
def model(monkeypatch):
    """A module that imported the function before the hook came."""
    module = ModuleType("published_model")
    module.einsum = torch.einsum
    monkeypatch.setitem(sys.modules, module.__name__, module)
    einfold.integrations.torch.install()
    einfold.integrations.torch.install()
    yield module
    einfold.integrations.torch.uninstall()
    assert torch.einsum is module.einsum is THEIRS


def is_einfolds(einsum, *arguments):
    with FlopCounterMode(display=False) as counter:
        result = einsum(*arguments)
    assert_close(result, THEIRS(*arguments))
    return torch.ops.einfold.einsum in counter.get_flop_counts().get("Global", {})


def test_it_takes_products_of_inexact_tensors_and_leaves_the_rest(model):
    x = torch.randn(4, 5, 3)
    for einsum in (torch.einsum, model.einsum):
        assert is_einfolds(einsum, "ikc,jkc->ijc", x, x)
        assert is_einfolds(einsum, "ikc,jkc->ijc", [x, x])
        assert not is_einfolds(einsum, "ikc,jkc->ijc", x.long(), x.long())
        assert not is_einfolds(einsum, x, [0, 1, 2], [2])


def test_mistakes_raise_pytorchs_errors(model):
    x = torch.randn(4, 5)
    mistakes = [(equation, x, x) for equation in ("ij,jk", "i$,kj", "[i]j,kj", "ij,kj->ii")]
    for arguments in (*mistakes, ("ij,kj", x, x.double()), ("ij",)):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            torch.einsum(*arguments)
        assert not isinstance(caught.value, einfold.EinfoldError)


def gram(x):
    return torch.einsum("ikc,jkc->ijc", x, x)


class Gram(torch.nn.Module):
    def forward(self, x):
        return gram(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_compiler_gets_einfold_and_what_is_saved_does_not_need_it(model):
    x, graphs = torch.randn(4, 5, 3), []
    want = THEIRS("ikc,jkc->ijc", x, x)
    compiled = torch.compile(gram, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert_close(compiled(x), want)
    assert "einfold" in graphs[0].code
    for saved in (
        torch.jit.script(gram),
        torch.jit.trace(gram, x),
        torch.fx.symbolic_trace(gram),
        torch.export.export(Gram(), (x,)).module(),
    ):
        assert_close(saved(x), want)
        assert "einfold" not in saved.code
