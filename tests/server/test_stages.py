import numpy as np
import pytest

import einfold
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
    rng, staged, in_ranges = np.random.default_rng(count), 0, 0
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
        in_ranges += len(fractions) >= len(operands)  # There are more reports than steps.
    assert staged and (in_ranges or count == 2)


def test_a_negative_operand_of_max_times_is_named_as_in_one_call(monkeypatch):
    monkeypatch.setattr(stages, "_LEAST_MULTIPLY_ADDS", 1)
    ones, options = np.ones((4, 4)), Options(backend="numpy", semiring="max-times")
    spec, fractions = ContractionSpec("ij,jk,kl->il", (form_of(ones),) * 3, None, options), []
    stages.contract_in_stages(spec, ((0, 1), (0, 1)), [ones] * 3, fractions.append)
    assert len(fractions) == 2
    with pytest.raises(einfold.OptionError, match="operand 2 has one"):
        stages.contract_in_stages(spec, ((0, 1), (0, 1)), [ones, ones, -ones], fractions.append)
