"""A `Contraction` in another process, or from an earlier release."""

import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import opt_einsum
import pytest

import einfold
from tests.oracle import BFLOAT16, assert_same, lay_out

RING = "abg,bc,cdg,de,ea,f->gf", [(20, 21, 6), (21, 22), (22, 23, 6), (23, 24), (24, 20), (3,)]
CASES = [
    (*RING, {}),
    (*RING, {"max_size": 200}),
    (*RING, {"memory_limit": "20kB", "order": "F", "progress": True}),
    (*RING, {"optimize": einfold.plan(RING[0], *RING[1], max_size=100)}),
    (*RING, {"optimize": False, "dtype": BFLOAT16, "casting": "unsafe"}),
    (*RING, {"optimize": lambda *x, **k: opt_einsum.paths.greedy(*x), "semiring": "log"}),
    ("[x+k-1]c,k,cd->xd", [(9, 4), (3,), (4, 5)], {"sizes": {"x": 9}, "boundary": {"k": "clamp"}}),
    ("...([_]d),dt,[_]->(t...)", [(2, 3, 60), (20, 5), (3,)], {}),
]


def draw(shapes, layout="C"):
    rng = np.random.default_rng(0)
    return [lay_out(rng, rng.normal(size=shape).astype("f4"), layout) for shape in shapes]


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("einfold.")
        return super().find_class(module, name)


@pytest.mark.parametrize(("equation", "shapes", "options"), CASES)
def test_the_copy_has_the_same_plan_and_bits_without_a_search(
    backend, monkeypatch, equation, shapes, options
):
    operands, others = draw(shapes, "permuted"), draw(shapes, "F")
    constants = {1: operands.pop(1), 2: operands.pop(1)}
    del others[1:3]
    original = einfold.compile(equation, *operands, constants=constants, backend=backend, **options)
    einfold.release_memory()
    monkeypatch.delattr("einfold.engine.ordering.find_order")
    copy = PublicOnly(io.BytesIO(pickle.dumps(original, 4))).load()
    assert copy.plan.to_dict() == original.plan.to_dict()
    for given in (operands, others):
        assert_same(copy(*given), original(*given))
        assert copy(*given).strides == original(*given).strides


def test_a_conjugated_constant_is_conjugated_once():
    x, w = (each * (1 + 2j) for each in draw([(3, 4), (4, 5)]))
    original = einfold.compile("ij,jk", x, constants={1: w}, conjugate=[1])
    copy = pickle.loads(pickle.dumps(original))
    assert np.allclose(copy(x, alpha=2), 2 * x @ w.conj(), atol=1e-4)


def test_a_constant_with_gaps_still_decides_the_layout():
    x, w = draw([(3, 4), (8, 5)], "F")
    copy = pickle.loads(pickle.dumps(einfold.compile("ij,jk", x, constants={1: w[::2]})))
    assert copy(x).flags.c_contiguous


def test_any_labels_byte_orders_and_factors_that_do_not_commute():
    a, b = draw([(3, 4), (4, 5)], "byte-swapped")
    labelled = einfold.compile(a, [..., ("j", 1)], b, [("j", 1), 7], [7, ..., "7"], sizes={"7": 2})
    assert_same(pickle.loads(pickle.dumps(labelled))(a, b), labelled(a, b))
    constant = einfold.compile("ij->ji", constants={0: a})
    assert_same(pickle.loads(pickle.dumps(constant, 2))(), constant())
    words, counts = np.array(["x", "y"], object), np.array([2, 1], object)
    repeat = einfold.compile("i,i,i", words, constants={0: counts, 2: counts})
    assert pickle.loads(pickle.dumps(repeat))(words) == "xxxxy"


def test_a_callback_is_refused():
    with pytest.raises(einfold.ArgumentError, match="a function as progress cannot be pickled"):
        pickle.dumps(einfold.compile("i,i", (2,), (2,), progress=print))


def test_version_1_opens_and_a_later_one_is_refused():
    data = (Path(__file__).parent / "contraction-version-1.pickle").read_bytes()
    contraction = pickle.loads(data)
    x, w, v = np.arange(48.0).reshape(4, 12), np.arange(20.0).reshape(5, 4).T, np.ones((5, 2))
    want = np.einsum("bhd,de,ef->hbf", x.reshape(4, 3, 4), w, v).reshape(12, 2)
    assert_same(contraction(x), want)
    assert contraction.plan.path == [(0, 1), (0, 1)] and contraction.plan.slice_count > 1
    with pytest.raises(einfold.PathError, match="format version 2"):
        pickle.loads(data.replace(b"version\x94K\x01", b"version\x94K\x02"))


@pytest.mark.gpu
def test_constants_go_back_to_their_gpu():
    import cupy

    first, *others = map(cupy.asarray, draw(RING[1], "F"))
    original = einfold.compile(RING[0], first, constants=dict(enumerate(others, 1)))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        remote = pool.submit(original, first).result()
    for got in (remote, pickle.loads(pickle.dumps(original))(first)):
        assert_same(got.get(), original(first).get())
