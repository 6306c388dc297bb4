import numpy as np
import pytest
from numpy.testing import assert_allclose

import einfold
from einfold import Program, custom_rules, grad, vmap

X = np.array([-1.0, 0.5, 1000.0])


def _softplus_jvp(primals, tangents):
    (x,), (dx,) = primals, tangents
    return softplus(x), dx / (1 + np.exp(-x))


softplus = custom_rules(lambda x: np.log(1 + np.exp(x)), jvp=_softplus_jvp)
SIGMOID = 1 / (1 + np.exp(-X))


def test_a_derivative_rule_holds_under_every_transformation(on_device):
    def total(x):
        return softplus(x).sum()

    for slope in (grad(total), vmap(grad(total)), grad(lambda x: vmap(softplus)(x).sum())):
        assert_allclose(on_device(slope, X), SIGMOID)
    assert_allclose(on_device(vmap(grad(grad(total))), X), SIGMOID * (1 - SIGMOID))
    assert_allclose(einfold.jvp(softplus, (X,), (X,))[1], X * SIGMOID)
    assert_allclose(Program.from_json(Program.trace(grad(total), X).to_json())(X), SIGMOID)
    assert_allclose(Program.from_json(Program.trace(total, X[:2]).to_json())(X[:2]), total(X[:2]))


def test_a_rule_stands_in_for_one_that_is_refused_and_takes_nested_values():
    def rule(primals, tangents):
        assert tangents[1] is None
        return None, {"rounded": tangents[0][0], "fixed": None}

    def rounded(pair, step, scale=1):
        return {"rounded": pair[0] // step * scale, "fixed": pair[1]}

    through = custom_rules(rounded, lambda p, t, scale: rule(p, t))
    value, slopes = einfold.value_and_grad(
        lambda pair: sum(through(pair, 2, scale=3).values()).sum()
    )((X, X))
    assert value == (X // 2 * 3 + X).sum()
    assert_allclose(slopes, [[1] * 3, [0] * 3])


def test_pytorch_follows_the_rule():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    softplus(x).sum().backward()
    assert_allclose(x.grad, SIGMOID)


def test_a_batching_rule_is_used_at_each_depth():
    def rule(primals, axes):
        assert axes == (0, None)
        return (primals[0] * primals[1] + 100).T, 1

    scaled, rows = custom_rules(np.multiply, vmap=rule), np.arange(6.0).reshape(2, 3)
    mapped = vmap(scaled, (0, None))
    assert_allclose(scaled(rows, X), rows * X)
    assert_allclose(mapped(rows, X), rows * X + 100)
    assert_allclose(vmap(mapped, (None, 0))(rows, rows), rows * rows[:, None] + 100)
    assert_allclose(grad(lambda r: mapped(r, X).sum())(rows), [X, X])


def test_mistakes_in_rules_are_named():
    def slope(jvp):
        return grad(lambda x: custom_rules(np.sin, jvp)(x).sum())(X)

    with pytest.raises(einfold.ArgumentError, match=r"the pair \(value, tangent\)"):
        slope(lambda p, t: t[0])
    with pytest.raises(einfold.ShapeError, match=r"gives float64\[2\] where float64\[3\]"):
        slope(lambda p, t: (p[0], t[0][1:]))
    with pytest.raises(einfold.TraceError, match="sin has no transposition rule"):
        slope(lambda p, t: (p[0], np.sin(t[0])))
    with pytest.raises(einfold.TraceError, match="from outside that has a derivative"):
        grad(lambda w: custom_rules(lambda x: x * w, lambda p, t: (p[0], t[0]))(w))(1.0)
