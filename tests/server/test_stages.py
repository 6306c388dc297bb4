import numpy as np
import pytest

from einfold.options import Options
from einfold.schemas.forms import form_of
from einfold.server import stages
from einfold.server.spec import ContractionSpec, contraction_cost
from tests.oracle import BFLOAT16, assert_same, expected, random_array, random_equation


@pytest.mark.parametrize("count", [2, 50], ids=["subtrees", "ranges"])
def test_stages_give_numpys_answer_and_count_up_to_one(backend, count, monkeypatch):
    monkeypatch.setattr(stages, "_STAGES", count)
    monkeypatch.setattr(stages, "_LEAST_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(stages, "_LEAST_RANGE", 2)
    rng, staged = np.random.default_rng(count), 0
    for _ in range(10 if backend == "cuda" else 60):
        equation, shapes = random_equation(rng, operands=(2, 6))
        dtype = rng.choice([np.dtype("f8"), np.dtype("f2"), BFLOAT16])
        operands = [random_array(rng, shape, dtype) for shape in shapes]
        spec = ContractionSpec(
            equation, tuple(map(form_of, operands)), None, Options(backend=backend)
        )
        fractions = []
        result = stages.contract_in_stages(
            spec, contraction_cost(spec).order.path, operands, fractions.append
        )
        assert_same(result, expected(equation, *operands), equation)
        assert result.flags.c_contiguous
        assert fractions == sorted(fractions)
        assert fractions[-1:] in ([], [1])
        staged += len(fractions) > 1
    assert staged
