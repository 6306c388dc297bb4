from contextlib import contextmanager

import numpy as np
import pytest
import tensorly
import torch
from tensorly import tenalg
from tensorly.decomposition import parafac, tucker

import einfold


@contextmanager
def installed():
    einfold.integrations.tensorly.install()
    try:
        yield
    finally:
        einfold.integrations.tensorly.uninstall()


def draw(*shape):
    return np.random.default_rng(shape).random((*shape, 2)) @ [1, 1j]


T, FACTORS = draw(3, 4, 5), [draw(3, 2), draw(4, 2), draw(5, 2)]
SERVED = [
    lambda: tenalg.mode_dot(T, draw(2, 4), 1),
    lambda: tenalg.mode_dot(T, draw(4, 2), mode=1, transpose=True),
    lambda: tenalg.mode_dot(T, draw(5), 2, transpose=True),
    lambda: tenalg.mode_dot(draw(*[2] * 14), draw(3, 2), 13),
    lambda: tenalg.multi_mode_dot(T, [draw(3), draw(4, 2)], transpose=True),
    lambda: tenalg.multi_mode_dot(T, [draw(2, 5), draw(3), None], [2, 0, 1], skip=1),
    lambda: tenalg.unfolding_dot_khatri_rao(T, (draw(2), FACTORS), 1),
    lambda: tenalg.unfolding_dot_khatri_rao(T.real, (None, FACTORS), 0),
    lambda: tensorly.einsum("ijk,kr->ijr", T, FACTORS[2]),
    lambda: parafac(T.real, 2, n_iter_max=8, random_state=0).to_tensor(),
    lambda: tucker(T.real, [2, 3, 2], n_iter_max=8, random_state=0).to_tensor(),
]
UNUSUAL = [
    lambda: tenalg.mode_dot(T, draw(2, 5), -1),
    lambda: tenalg.mode_dot(T, draw(2, 1), 0),
    lambda: tenalg.mode_dot(np.ones((2, 3), np.int8), np.full(3, 100, np.int8), 1),
    lambda: tenalg.multi_mode_dot(T, [draw(2, 3), draw(6, 2)], [0, 0]),
    lambda: tenalg.multi_mode_dot(T, [draw(3), draw(4), draw(5)]),
    lambda: tenalg.unfolding_dot_khatri_rao(T[..., 0], (draw(2), FACTORS[:2]), 1),
    lambda: tenalg.unfolding_dot_khatri_rao(T[:1], (None, FACTORS), 1),
    lambda: tenalg.higher_order_moment(T, 2),
]


def outcome(call):
    try:
        return call()
    except (TypeError, ValueError) as error:
        return repr(error)


@pytest.mark.parametrize("call", SERVED + UNUSUAL)
def test_the_hook_gives_what_tensorly_gives(einfold_calls, call):
    want = outcome(call)
    with installed():
        got = outcome(call)
    assert type(got) is type(want)
    if isinstance(want, str):
        assert got == want
    else:
        np.testing.assert_allclose(got, want, strict=True)
    assert einfold_calls() or call in UNUSUAL


def test_other_backends_and_later_calls_are_left_alone(einfold_calls):
    with installed(), tensorly.backend_context("pytorch"), torch.autocast("cpu"):
        assert tenalg.mode_dot(torch.ones(2, 3), torch.ones(4, 3), 1).dtype == torch.bfloat16
    for call in SERVED:
        call()
    assert not einfold_calls()
