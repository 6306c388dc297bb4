"""A remote call returns and raises what a local call would."""

import numpy as np
import opt_einsum
import pytest

import einfold
from tests.oracle import DTYPES, LAYOUTS, assert_same, expected, random_array, random_equation

A, B, C = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4), np.ones((4, 5))
CHAIN = ("ij,jk,kl->il", A, B, C)
PLAN = einfold.plan(*CHAIN, optimize=[(1, 2), (0, 1)], backend="numpy")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_layout_gives_numpys_answer(client, dtype):
    rng = np.random.default_rng(0)
    for layout in LAYOUTS:
        equation, shapes = random_equation(rng)
        operands = [random_array(rng, shape, dtype, layout) for shape in shapes]
        result = client.einsum(equation, *operands, backend="numpy")
        assert_same(result, expected(equation, *operands), (equation, layout))
        assert_same(client.get(client.put("x", operands[0])), operands[0].astype(dtype))


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (("ij->", A), {}),
        ((b"i,i", [1, 2], (3, 4)), {}),
        ((",", 2, 1.5), {}),
        (("ij,jk", np.ones((2, 0)), np.ones((0, 3))), {}),
        (("i->ii", A[0]), {}),
        (("[row]×,×k", A, B), {}),
        ((A, [0, 70], B, [70, 2]), {}),
        ((A, [..., "x"], B, ["x", ("a", 1)], [("a", 1), ...]), {}),
        ((A, [None, "None"], ["None", None]), {}),
        ((A, [lambda: "A label need not pickle.", 0], [0]), {}),
        (CHAIN, {"optimize": False}),
        (CHAIN, {"optimize": "greedy", "minimize": "size"}),
        (CHAIN, {"optimize": ["einsum_path", (np.int64(1), 2), (0, 1)]}),
        (CHAIN, {"optimize": PLAN}),
        (CHAIN, {"optimize": PLAN.to_dict()}),
        (CHAIN, {"dtype": np.complex128, "out": None}),
        (CHAIN, {"dtype": "bfloat16", "casting": "unsafe"}),
        (CHAIN, {"semiring": "min-plus"}),
        (("i[x+k-1],k->i[2*x]", B, A[1]), {"sizes": {"x": np.int64(4), "2*x": 8}}),
        (("[x+k-1],k->x", B[1], A[1]), {"sizes": {"x": 4}, "boundary": {"k": "clamp"}}),
        (("[x+k-1],k->x", B[1], A[1]), {"sizes": {"x": 4}, "boundary": "normalize"}),
        ((A, [0, 1], [1, 7]), {"sizes": {7: 2}}),
        (("i(jk),l(jm)->(il)(km)", B, B), {"sizes": {"j": 2}, "order": "F"}),
        ((b"ij,kl->(ik)(jl)", A, B), {}),
        (CHAIN, {"order": "f"}),
        (CHAIN, {"order": "A"}),
        (("ij,jk->ki", B.T, A.T), {"order": "K"}),
        (CHAIN, {"order": None}),
        (("ij,jk->ki", B.T, A.T), {"order": "A"}),
    ],
)
def test_results_have_the_same_type_values_and_layout(client, arguments, options):
    remote, local = client.einsum(*arguments, **options), einfold.einsum(*arguments, **options)
    assert type(remote) is type(local)
    assert_same(remote, np.asarray(local))
    if "order" in options:
        assert remote.strides == local.strides
    assert remote.flags.writeable or not remote.ndim


def test_alpha_and_conjugate_cross_the_wire_with_their_types(client):
    counts, waves = A.astype("i2"), B * (1 + 2j)
    for alpha in (2, 2.0, 2 + 0j, np.float32(-0.5), np.inf):
        want = np.asarray(alpha).item() * (counts.sum(0, "i2"))
        assert_same(client.einsum("ij->j", counts, alpha=alpha), want, alpha)
    assert_same(client.einsum("ij->j", counts, beta=0.0), A.sum(0))
    call, options = ("ij,jk", client.put("a", counts), waves), {"alpha": 3j, "conjugate": [1]}
    assert_same(client.submit(*call, **options).result(), 3j * A @ waves.conj())
    assert_same(client.get(client.einsum_into("c", *call, **options)), 3j * A @ waves.conj())
    with pytest.raises(einfold.ArgumentError, match="needs out="):
        client.einsum(*call, beta=1)
    with pytest.raises(einfold.OptionError, match="int16 cannot hold"):
        client.submit("ij->j", call[1], alpha=2**15)


@pytest.mark.parametrize("resident", [False, True], ids=["arrays", "handles"])
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (("ij,jk->i k l", A, B), {}),
        (("ij,kj", A, B), {}),
        (("ij", A, B), {}),
        (("ii", A), {}),
        (("i[x+k]->x", A), {}),
        (("i[x+]->x", A), {}),
        (("ij->i", A), {"sizes": {"z": 2}}),
        (("ij->i", A), {"boundary": "wrap"}),
        ((A, [0, 10], B, [2, 10]), {}),
        ((A, [0, "j"], [9]), {}),
        (("ij,k", A, [[1], [2, 3]]), {}),
        (CHAIN, {"dtype": "f4"}),
        (CHAIN, {"dtype": "nonsense"}),
        (CHAIN, {"order": "Z"}),
        (CHAIN, {"conjugate": [3]}),
        (CHAIN, {"optimise": True}),
        (CHAIN, {"optimize": "best"}),
        (CHAIN, {"optimize": 3}),
        (CHAIN, {"optimize": [(0, 1)]}),
        (("ij,jk,kl->li", A, B, C), {"optimize": PLAN}),
    ],
)
def test_errors_have_the_same_class_and_message(client, arguments, options, resident):
    with pytest.raises(einfold.EinfoldError) as local:
        einfold.einsum(*arguments, **options)
    if resident:
        arguments = [client.put("a", A) if each is A else each for each in arguments]
    for call in (client.einsum, client.submit, client.plan):
        with pytest.raises(einfold.EinfoldError) as remote:
            call(*arguments, **options)
        assert (remote.type, str(remote.value)) == (local.type, str(local.value))


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (CHAIN, {"order": "F"}),
        (("ij,jk,->ik", (9, 8), B.T.copy()[:1].T[:1], ()), {"dtypes": ["f4", "int8"]}),
        (((2, 3), [0, 11], (3, 4), [11, ("x",)], [0, ("x",)]), {"dtypes": "bfloat16"}),
        (("ab,bc,cd,de,ef,fg,gh,ha", *[(9, 9)] * 8), {"optimize": "dp"}),
    ],
)
def test_a_remote_plan_is_the_local_plan(client, arguments, options):
    remote, local = client.plan(*arguments, **options), einfold.plan(*arguments, **options)
    assert remote == local
    assert str(remote) == str(local)


@pytest.mark.parametrize(
    ("operand", "options"),
    [
        (A.astype(object), {}),
        (A, {"dtype": object}),
        (A, {"out": np.empty((2, 3))}),
        (A, {"optimize": opt_einsum.RandomGreedy()}),
        (A, {"progress": print}),
    ],
)
def test_what_cannot_cross_the_wire_is_refused_by_name(client, operand, options):
    with pytest.raises(TypeError, match=r"over HTTP|cross the wire"):
        client.einsum("ij", operand, **options)
