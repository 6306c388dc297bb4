"""Split axes. The oracle reshapes the operands, calls NumPy, and reshapes the result."""

import json
import re
from functools import partial
from math import prod

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einfold
from tests.memory import allocations
from tests.oracle import LAYOUTS, assert_same, expected, random_array, random_equation


def random_split(rng, **how):
    """An equation with random groups, its operands' shapes, the least `sizes` that they need, and a
    function that gives the answer."""
    plain, split = random_equation(rng, **how)
    *terms, output = re.split(",|->", plain)
    every = {}
    for term, shape in zip(terms, split):
        every |= {label: n for label, n in zip(term, shape) if n != 1 or label not in every}

    def grouped(term, broadcast=()):
        groups = []
        for label in term:
            if groups and rng.random() < 0.6 and {label, groups[-1][-1]}.isdisjoint(broadcast):
                groups[-1] += label
            else:
                groups.append(label)
        return groups

    lengths = [dict(zip(term, shape)) for term, shape in zip(terms, split)]
    axes = [grouped(t, [n for n in t if own[n] != every[n]]) for t, own in zip(terms, lengths)]
    shapes = [tuple(prod(map(own.get, group)) for group in t) for t, own in zip(axes, lengths)]
    groups = [g for t, own in zip(axes, lengths) for g in t if own[g[0]] == every[g[0]]]
    sizes, known = {}, set()
    while unknown := sorted(filter(None, (sorted(set(g) - known) for g in groups)), key=len):
        label, *others = unknown[0]
        if others or every[label] < 2 or 0 in every.values():
            sizes[label] = every[label]
        known.add(label)
    merged = grouped(output)

    def answer(*operands):
        result = expected(plain, *map(np.reshape, operands, split))
        return result.reshape([prod(map(every.get, group)) for group in merged])

    *inputs, output = ("".join(g if len(g) == 1 else f"({g})" for g in t) for t in (*axes, merged))
    return f"{','.join(inputs)}->{output}", shapes, sizes, answer


def peak_bytes(call):
    call()
    with allocations() as traced:
        call()
    return traced.peak


def draw(*shapes, dtype="f8"):
    return [random_array(np.random.default_rng(at), x, dtype) for at, x in enumerate(shapes)]


@pytest.mark.parametrize("seed", range(3))
def test_random_equations_agree_with_reshapes(backend, seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        equation, shapes, sizes, answer = random_split(rng, lengths=(0, *[1, 2, 3, 4, 5] * 4))
        layouts = rng.choice(LAYOUTS if rng.random() < 0.5 else LAYOUTS[:6], len(shapes))
        operands = [random_array(rng, x, "f8", each) for x, each in zip(shapes, layouts)]
        want, order = answer(*operands), str(rng.choice([*"KCFA", "any"]))
        options = {"sizes": sizes, "backend": backend, "order": order}
        note = equation, shapes, layouts, options
        constants = {at: x for at, x in enumerate(operands) if rng.random() < 0.3}
        others = [x for at, x in enumerate(operands) if at not in constants]
        compiled = einfold.compile(equation, *others, constants=constants, **options)
        assert compiled.plan.to_dict()["output"]["shape"] == list(want.shape)
        for _ in range(2):  # The second call takes a fast path.
            for got in (einfold.einsum(equation, *operands, **options), compiled(*others)):
                assert_same(got, want, note)
                assert order not in "CF" or got.flags[order], note
            out = random_array(rng, want.shape, "f8", rng.choice([*LAYOUTS[:5], *LAYOUTS[6:8]]))
            assert einfold.einsum(equation, *operands, out=out, **options) is out
            assert_same(out, want, note)
            out[...] = 9
            assert_same(compiled(*others, out=out), want, note)


def test_they_scale_accumulate_and_conjugate(backend):
    rng = np.random.default_rng(3)
    for _ in range(25):
        equation, shapes, sizes, answer = random_split(rng)
        first, *others = (random_array(rng, x, "c16", rng.choice(LAYOUTS[:6])) for x in shapes)
        want = np.asarray(2j * answer(first.conj(), *others))
        options = {
            "sizes": sizes,
            "backend": backend,
            "conjugate": [0],
            "order": rng.choice([*"KF"]),
        }
        compiled = einfold.compile(equation, *others, constants={0: first}, **options)
        for call in (partial(einfold.einsum, equation, first, **options), compiled) * 2:
            out = random_array(rng, want.shape, "c16", rng.choice(LAYOUTS[:5]))
            total = np.asarray(want + 3 * out)
            assert_same(call(*others, alpha=2j), want, equation)
            assert_same(call(*others, out=out, alpha=2j, beta=3), total, equation)


@pytest.mark.parametrize(
    ("equation", "shapes", "options", "plain", "split", "merged"),
    [
        ("ij,kl->(ik)(jl)", [(2, 3), (4, 5)], {}, "ij,kl->ikjl", None, (8, 15)),
        ("...( h d ), d", [(2, 3, 12), (4,)], {}, "...hd,d", [(2, 3, 3, 4), (4,)], (2, 3, 3)),
        ("(ab)...(cd),bd->(a...)c", [(6, 2, 3, 4), (3, 2)], {}, "ab...cd,bd->a...c",
         [(2, 3, 2, 3, 2, 2), (3, 2)], (12, 2)),
        ("a...->a(...)", [(2,)], {}, "a->a", None, (2, 1)),
        ("([head][_])->[_]", [(6,)], {"sizes": {"[head]": 2}}, "hd->d", [(2, 3)], (3,)),
        ("(cd),(bc),(ab),a->d", [(20,), (12,), (6,), (2,)], {}, "cd,bc,ab,a->d",
         [(4, 5), (3, 4), (2, 3), (2,)], (5,)),
        ("(ii)->i", [(9,)], {}, "ii->i", [(3, 3)], (3,)),
        ("(ab)(ac)->bc", [(6, 8)], {"sizes": {"a": 2}}, "abac->bc", [(2, 3, 2, 4)], (3, 4)),
        ("b(hd),b(hd)->bh", [(2, 1), (2, 6)], {"sizes": {"d": 3}}, "bhd,bhd->bh",
         [(2, 1, 1), (2, 2, 3)], (2, 2)),
        ("h,(hd),d->h", [(1,), (12,), (4,)], {}, "h,hd,d->h", [(1,), (3, 4), (4,)], (3,)),
        ("h,(hd)->d", [(1,), (12,)], {}, "h,hd->d", [(1,), (1, 12)], (12,)),
        ("(hd),h->(dh)", [(0,), (3,)], {}, "hd,h->dh", [(3, 0), (3,)], (0,)),
        ("(i)()->()", [(3, 1)], {}, "i->", [(3,)], (1,)),
        ("i->(ii)", [(3,)], {}, "i->ii", None, (9,)),
        ("i->(ir)", [(3,)], {"sizes": {"r": 2}}, "i->ir", None, (6,)),
        ("([x+k]c),kc->x", [(14,), (3, 2)], {}, "[x+k]c,kc->x", [(7, 2), (3, 2)], (5,)),
        ("(xc),[x+k],k->(c[2*x])", [(10,), (7,), (3,)], {}, "xc,[x+k],k->c[2*x]",
         [(5, 2), (7,), (3,)], (18,)),
        ("[x+k-1],(kc)->(xc)", [(5,), (6,)], {"sizes": {"x": 5, "k": 3}, "boundary": "normalize"},
         "[x+k-1],kc->xc", [(5,), (3, 2)], (10,)),
        ("i(jk),j->(ki)", [(2, 12), (3,)], {"semiring": "max-plus"}, "ijk,j->ki",
         [(2, 3, 4), (3,)], (8,)),
    ],
)  # fmt: skip
def test_groups_mix_with_the_rest_of_the_notation(equation, shapes, options, plain, split, merged):
    operands = draw(*shapes)
    sizes = {k: v for k, v in options.get("sizes", {}).items() if k in plain}
    views = map(np.reshape, operands, split or shapes)
    want = einfold.einsum(plain, *views, backend="numpy", **options | {"sizes": sizes})
    want = want.reshape(merged)
    for order in "CF":
        got = einfold.einsum(equation, *operands, order=order, **options)
        assert_allclose(got, want, strict=True)
        assert got.flags[order]
    compiled = einfold.compile(
        equation, *operands[:-1], constants={len(shapes) - 1: operands[-1]}, **options
    )
    assert_allclose(compiled(*operands[:-1]), want, strict=True)
    traced = einfold.vmap(lambda *x: einfold.einsum(equation, *x, **options))
    assert_allclose(traced(*(x[None] for x in operands)), want[None], strict=True)


@pytest.mark.parametrize(
    ("equation", "column", "cause"),
    [
        ("a(bc", 2, "a '(' that is never closed"),
        ("a(b,c)->a", 2, "a '(' that is never closed"),
        ("(ab->a)", 1, "a '(' that is never closed"),
        ("ab->a)b", 6, "a ')' that was never opened"),
        ("(a(bc))", 3, "parentheses cannot be nested"),
        ("(a...)->a", 3, "only the output may have '...' in parentheses"),
    ],
)
def test_a_misplaced_parenthesis_is_pointed_at(equation, column, cause):
    with pytest.raises(einfold.EquationError, match=re.escape(f"{cause}, at column {column}:")):
        einfold.plan(equation, (2, 2))


@pytest.mark.parametrize(
    ("equation", "shapes", "sizes", "message"),
    [
        ("b(hd)", [(2, 12)], {}, "labels 'h' and 'd' share axis (hd) of operand 0, of length 12,"),
        ("h,(hd)", [(5,), (12,)], {},
         "(hd) of operand 1 has length 12, which does not divide by 5: label 'h' has size 5"),
        ("hd,(hd)", [(5, 2), (12,)], {},
         "length 12, not 10: label 'h' has size 5 and label 'd' has size 2"),
        ("(hd)", [(12,)], {"h": 0}, "does not divide by 0"),
        ("(hd)", [(0,)], {"h": 0}, "is empty whatever size label 'd' has"),
        ("(ii)", [(8,)], {}, "has length 8, which no size of i gives"),
        ("()", [(2,)], {}, "axis () of operand 0 has length 2, not 1"),
        ("b(hd)", [(2, 3, 4)], {"h": 3}, "has shape (2, 3, 4), but its term 'b(hd)' needs 2 axes"),
        ("(hd)", [(12,)], {"g": 3}, "sizes names 'g'"),
        ("b(hd),h", [(2, 12), (4,)], {"h": 3}, "label 'h' has size 3 in operand 0 but size 4"),
        ("b(hd)", [(2, 12)], {"h": 3, "b": 5}, "sizes gives label 'b' size 5, but it has 2"),
        ("(ab),a->(bz)", [(6,), (2,)], {}, "nor in sizes:\n  (ab),a->(bz)\n            ^"),
        ("(ab),a", [(6,)], {}, "the equation has 2 operand(s), but 1 were given"),
        ("(ab)...", [(6, *[1] * 63)], {"a": 2}, "operand 0 splits into 65 axes"),
    ],
)  # fmt: skip
def test_sizes_that_do_not_fit_are_named(equation, shapes, sizes, message):
    with pytest.raises(einfold.EinfoldError, match=re.escape(message)):
        einfold.einsum(equation, *map(np.ones, shapes), sizes=sizes)


def test_sizes_are_read_afresh_when_their_dict_changes():
    x, sizes = np.ones(12), {}
    for sizes["h"] in (2, 3):
        assert einfold.einsum("(hd)->h", x, sizes=sizes).shape == (sizes["h"],)
    with pytest.raises(einfold.OptionError, match="not a length"):
        einfold.einsum("(hd)->h", x, sizes={"h": 3.0})


def test_out_and_a_contraction_are_checked_in_the_callers_shapes():
    a, b = draw((2, 3), (4, 5))
    with pytest.raises(einfold.ShapeError, match=r"\(15, 8\), but the result has shape \(8, 15\)"):
        einfold.einsum("ij,kl->(ik)(jl)", a, b, out=np.empty((15, 8)))
    with pytest.raises(einfold.ShapeError, match=r"\(2, 3\), but .* compiled for \(6,\)"):
        einfold.compile("(ij)->i", (6,), sizes={"i": 2})(a)
    out = np.empty((4, 2))
    einfold.einsum("ijk->(ij)k", np.array([[[1.0, 2.0]]]), out=out)
    assert out.tolist() == [[1, 2]] * 4
    square = np.arange(16.0).reshape(4, 4)
    want = square.reshape(2, 2, 2, 2).transpose(0, 3, 2, 1).reshape(4, 4) * 2
    einfold.einsum("(ab)(cd),->(ad)(cb)", square, 2.0, sizes={"a": 2, "c": 2}, out=square)
    assert_same(square, want)


@pytest.mark.parametrize("layouts", ["CC", "CF", "FF"])
@pytest.mark.parametrize("output", ["s(th)", "sth"])
def test_the_default_layout_follows_the_operands_as_they_were_given(backend, layouts, output):
    q, k = map(np.copy, draw((2, 12), (5, 12)), layouts)
    equation, options = f"s(hd),t(hd)->{output}", {"sizes": {"h": 3}, "backend": backend}
    compiled = einfold.compile(equation, q, constants={1: k}, **options)
    for got in (einfold.einsum(equation, q, k, **options), compiled(q)):
        assert got.flags["F" if layouts == "FF" else "C"]


def test_python_objects_merge_too():
    words = np.array([[1], [2]], object), np.empty(2, object)
    words[1][:] = [["a"], ["b"]]
    assert einfold.einsum("i(),i->()", *words).tolist() == [["a", "b", "b"]]


@pytest.mark.parametrize("layout", ["C", "F", "stepped", "reversed"])
def test_a_rearrangement_is_a_view_where_strides_allow(backend, layout):
    x = random_array(np.random.default_rng(0), (4, 6), "f8", layout)
    options = {"sizes": {"h": 2}, "backend": backend}
    heads = einfold.einsum("b(hd)->hbd", x, **options)
    assert_same(heads, x.reshape(4, 2, 3).transpose(1, 0, 2))
    back, copy = (einfold.einsum(f"hbd->{to}", heads, **options) for to in ("b(hd)", "b(dh)"))
    assert_same(back, x)
    assert_same(copy, heads.transpose(1, 2, 0).reshape(4, 6))
    assert [np.shares_memory(x, each) for each in (heads, back, copy)] == [True, True, False]


@pytest.mark.parametrize("order", "CF")
def test_neither_an_operand_nor_the_result_is_copied(order):
    x, w = np.ones((64, 2048), order=order)[::2, ::2], np.ones((8, 8))
    out = np.zeros((64, 1024), order=order)[::2]

    compiled = einfold.compile("b(hd),hg->b(dg)", x, w, order=order, progress=lambda *_: None)
    for call in (lambda *x, **k: einfold.einsum("b(hd),hg->b(dg)", *x, order=order, **k), compiled):
        assert peak_bytes(lambda call=call: call(x, w, out=out)) < x.nbytes / 4
        assert peak_bytes(lambda call=call: call(x, w)) < x.nbytes * 1.25
    assert (out == 8).all()


@pytest.mark.parametrize("order", "CF")
def test_new_shapes_are_direct_calls(monkeypatch, order):
    monkeypatch.delattr("einfold.engine.template.Template.order")
    for length in (3, 5):
        p, v = (np.asarray(x, order=order) for x in draw((2, 3, length, 7), (2, 7, 12)))
        want = np.einsum("bhst,bthd->bshd", p, v.reshape(2, 7, 3, 4)).reshape(2, length, 12)
        for out in (None, np.empty_like(want)):
            assert_same(einfold.einsum("bhst,bt(hd)->bs(hd)", p, v, out=out, order=order), want)


@pytest.mark.parametrize("order", "CF")
def test_a_plan_has_the_users_labels_and_can_be_given_back(backend, order):
    equation, shapes = "a(hd),(de)b,bc->(ha)(ce)", [(9, 24), (24, 40), (40, 30)]
    operands = draw(*shapes)
    split = map(np.reshape, operands, [(9, 4, 6), (6, 4, 40), (40, 30)])
    want = np.einsum("ahd,deb,bc->hace", *split, optimize=True).reshape(36, 120)
    options = {"sizes": {"h": 4}, "backend": backend}
    plan = einfold.plan(equation, *shapes, max_size=100, order=order, **options)
    assert str(plan).startswith(equation)
    assert plan.sliced_labels and set(plan.sliced_labels) <= set(equation)
    saved = json.loads(json.dumps(plan.to_dict()))
    for again in "CF":
        compiled = einfold.compile(equation, *shapes, optimize=saved, order=again, **options)
        assert (compiled.plan.path, compiled.plan.slice_count) == (plan.path, plan.slice_count)
        assert_same(compiled(*operands), want)
        assert compiled(*operands).flags[again]
    out = np.zeros((72, 120), "f4", order)[::-2]
    einfold.einsum(equation, *operands, out=out, casting="same_kind", memory_limit=9000, **options)
    assert_same(out, want.astype("f4"))


def test_a_program_merges_an_intermediate_in_place():
    a, b = np.ones((16, 8)), np.ones((32, 16))
    program = einfold.Program.trace(lambda *x: einfold.einsum("ij,kl->(ik)(jl)", *x).max(), a, b)
    assert peak_bytes(lambda: program(a, b)) < 1.25 * a.size * b.nbytes


def test_a_long_chain_of_groups_resolves_in_one_pass():
    names = [f"[n{at}]" for at in range(60)]
    terms = [f"({''.join(names)})", *map("({}{})".format, names[-2::-1], names[::-1]), names[0]]
    plan = einfold.plan(",".join(terms), (2**60,), *[(4,)] * 59, (2,), optimize=False)
    assert plan.to_dict()["sizes"] == [2] * 60


def test_programs_differentiate_batch_and_store_them():
    def loss(equation, heads):
        return lambda q, k: (
            einfold.einsum(equation, heads(q), heads(k), sizes={"h": 3}) ** 2
        ).sum()

    split = loss("s(hd),t(hd)->(hs)t", lambda x: x)
    plain = loss("shd,thd->hst", lambda x: x.reshape(-1, 3, 4))
    q, k = draw((2, 5, 12), (2, 4, 12))
    got, want = (einfold.vmap(einfold.grad(each)) for each in (split, plain))
    assert_same(got(q, k), want(q, k))
    stored = einfold.Program.from_json(einfold.Program.trace(got, q, k).to_json())
    assert_same(stored(q, k), want(q, k))


@pytest.mark.gpu
def test_a_gpus_arrays_are_split_where_they_are():
    import cupy

    rng = np.random.default_rng(0)
    for _ in range(20):
        equation, shapes, sizes, answer = random_split(rng)
        operands = [random_array(rng, shape, "f4", rng.choice([*"CF"])) for shape in shapes]
        want, given = answer(*operands), list(map(cupy.asarray, operands))
        for order in "CCFF":
            got = einfold.einsum(equation, *given, sizes=sizes, order=order)
            assert_same(got.get(), want, equation)
            assert got.flags.c_contiguous if order == "C" else got.flags.f_contiguous
            out = cupy.empty((*want.shape, 2), "f4", order)[..., 0]
            assert einfold.einsum(equation, *given, sizes=sizes, out=out) is out
            assert_same(out.get(), want, equation)
