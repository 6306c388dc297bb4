import json
from itertools import combinations, pairwise, product
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import einfold
from einfold.engine import ordering
from einfold.planner.cuda import general, loops
from einfold.planner.cuda.cost import H100
from einfold.planner.cuda.gemm import SCRATCH_BYTES, Gemm
from einfold.planner.cuda.loops import Loop
from einfold.planner.cuda.lower import lower
from einfold.planner.cuda.nest import nest_of
from einfold.planner.cuda.specialise import priced
from einfold.planner.cuda.types import Types, number_of


@pytest.fixture
def plan(monkeypatch):
    """A function from `einfold.plan`'s arguments to the plan for an H100, and its launches."""
    schedules = []

    def record(problem):
        schedules.append(lower(problem, H100))
        return schedules[-1]

    backend = SimpleNamespace(
        name="cuda",
        device=None,
        capacity=2**62,
        storage_dtype=np.dtype,
        lower=record,
        scales_and_conjugates=True,
    )
    monkeypatch.setattr(ordering, "choose_backend", lambda *arguments: backend)
    return lambda *given, **options: (einfold.plan(*given, **options), schedules[-1].code)


def chain(sizes):
    terms = [chr(0x100 + at) + chr(0x101 + at) for at in range(len(sizes) - 1)]
    return f"{','.join(terms)}->{terms[0][0]}{terms[-1][1]}", *pairwise(sizes)


def balanced(count):
    """The path that multiplies neighbours level by level."""
    return [(0, 1)] * (count - 1)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,ij->ij", [(4000, 4000)] * 2),
        ("ij,j->i", [(8000, 4000), (4000,)]),
        ("aebd,ce->dcba", [(80, 80, 80, 80), (24, 80)]),
        ("ki,kj->ij", [(8192, 8192)] * 2),
    ],
)
def test_a_step_in_any_layout_needs_no_copy(plan, equation, shapes):
    described, _ = plan(equation, *shapes, dtypes="f4")
    assert described.peak_bytes <= SCRATCH_BYTES


def test_cublas_writes_a_transposed_batch_of_products_in_place(plan):
    described, _ = plan("acd,db->cba", (376, 376, 376), (376, 376), dtypes="f4")
    assert described.peak_bytes <= 2 * SCRATCH_BYTES


def test_a_long_sum_into_few_outputs_is_split_over_the_gpu(plan):
    _, launch_list = plan("ik,jk->ij", (2, 10**7), (3, 10**7))
    assert launch_list.launches[0].kernel.choice.splits * 6 >= H100.multiprocessors


def test_tf32_and_half_precision_reach_the_tensor_cores_and_float32_does_not(plan):
    def uses_them(**options):
        _, launch_list = plan("bij,bjk->bik", (8, 1024, 1024), (8, 1024, 1024), **options)
        return any(isinstance(n.kernel, Gemm) and n.kernel.types.tf32 for n in launch_list.launches)

    assert uses_them(dtypes="f2")
    assert uses_them(dtypes="f4", precision="tf32")
    assert not uses_them(dtypes="f4")


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_window_is_never_unfolded_for_cublas(plan, dtype):
    windows = sliding_window_view(np.empty((16, 256, 34, 34), dtype), (3, 3), (2, 3))
    described, _ = plan("bcyxij,ocij->boyx", windows, np.empty((2048, 256, 3, 3), dtype))
    assert described.peak_bytes < windows.nbytes / 2


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_other_semirings_stay_off_cublas_and_the_tensor_cores(plan, dtype):
    _, launch_list = plan("ij,jk->ik", *[(4096, 4096)] * 2, dtypes=dtype, semiring="max-plus")
    assert not any(
        isinstance(n.kernel, Gemm) or n.kernel.choice.tile.tensor_cores
        for n in launch_list.launches
    )


def test_an_intermediate_is_laid_out_so_that_cublas_reads_it_in_place(plan):
    shapes = (64, 64, 64, 16), (16, 64), (64, 64, 4096)
    described, launch_list = plan(
        "abcx,xd,bde->ace", *shapes, dtypes="f4", optimize=[(0, 1), (0, 1)]
    )
    assert isinstance(launch_list.launches[-1].kernel, Gemm)
    assert launch_list.launches[-1].reads.count(described.steps[0]["result"]) == 1


def test_independent_subtrees_do_not_wait_for_each_other(plan):
    _, launch_list = plan(*chain([100] * 17), optimize=balanced(16))
    assert launch_list.graphed == len(launch_list.launches)
    assert sum(not launch.after for launch in launch_list.launches) == 8


@pytest.mark.parametrize("seed", range(4))
def test_buffers_that_overlap_are_never_alive_at_once_in_any_order_of_a_graph(plan, seed):
    sizes = np.random.default_rng(seed).choice([2, 3, 40, 900, 3000], 33).tolist()
    described, launch_list = plan(*chain(sizes), optimize=balanced(32))
    launches, before = launch_list.launches, []
    for launch in launches:
        before.append({n for earlier in launch.after for n in (earlier, *before[earlier])})
    writer = {n: at for at, launch in enumerate(launches) for n in launch.writes}
    reader = {n: at for at, launch in enumerate(launches) for n in launch.reads}
    spans = [
        (writer[step["result"]], reader[step["result"]], step["offset"], step["result_bytes"])
        for step in described.steps
        if step["offset"] is not None
    ]
    assert all(made in before[used] for made, used, _, _ in spans)
    assert max(offset + nbytes for _, _, offset, nbytes in spans) <= described.peak_bytes
    for (_, used, start, nbytes), (made, _, other, length) in combinations(sorted(spans), 2):
        assert start + nbytes <= other or other + length <= start or used in before[made]


def test_cublas_never_sees_an_address_that_changes_under_a_graph(plan):
    _, launch_list = plan(*chain([2048] * 9), optimize=balanced(8))
    products = [
        n for n in launch_list.launches[: launch_list.graphed] if isinstance(n.kernel, Gemm)
    ]
    assert products
    slots = {launch_list.places[n].slot for each in products for n in each.reads + each.writes}
    assert slots == {launch_list.slots - 1}


def test_thousands_of_tiny_steps_become_a_few_launches(plan):
    described, launch_list = plan(*chain([2] * 3001), optimize=False)
    assert len(described.steps) == 2999
    assert len(launch_list.launches) < 10


def test_a_network_far_past_any_memory_is_described(plan):
    labels = [chr(0x100 + at) for at in range(400)]
    equation = ",".join(labels * 2) + "->"
    described, _ = plan(equation, *[(10,)] * 800, optimize=False)
    assert described.peak_bytes > 10**400
    assert json.dumps(described.to_dict())


def offsets(nest):
    """Every triple of offsets that some loops reach."""
    positions = [
        [
            [n * loop[side] - (n == loop.size - 1) * loop.setback(side) for side in (1, 2, 3)]
            for n in range(loop.size)
        ]
        for loop in nest
    ]
    return [tuple(map(sum, zip([0] * 3, *picked))) for picked in product(*positions)]


@pytest.mark.parametrize("seed", range(12))
def test_every_candidate_kernel_visits_each_term_of_its_step(monkeypatch, seed):
    monkeypatch.setattr(general, "_LEAST_TILED_TERMS", 0)
    rng = np.random.default_rng(seed)
    sizes = [*rng.choice([9, 11, 16], 2), *rng.choice([2, 3, 7], 2)]
    nest = [[int(size), 0, 0, 0] for size in sizes]
    roles = [(1, 3), (1, 2), (2, 3), [(1, 3), (1, 2), (1, 2, 3)][seed % 3]]
    for side in (1, 2, 3):
        stride = 1
        for at in rng.permutation([at for at in range(4) if side in roles[at]]):
            nest[at][side], stride = stride, stride * nest[at][0]
    step = nest_of(tuple(Loop(*n) for n in nest), Types(*[number_of(np.dtype("f4"))] * 4))
    wanted = set(offsets(step.loops))
    for nest in {kernel.loops for _, kernel in priced(step, 1, H100, np.inf)}:
        assert set(offsets(nest)) == wanted
        # Outputs may be computed twice, but no term may be added twice.
        summed = [loop for loop in nest if not loop.result]
        assert len(set(offsets(summed))) == loops.count(summed)
