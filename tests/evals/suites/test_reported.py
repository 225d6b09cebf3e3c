import ast
from collections import Counter

import pytest

from kernelhone.evals.suites import reported
from kernelhone.settings import Settings

CASES = {(case.set_name, case.name): case for case in reported.cases()}


def test_each_set_has_sixty_faulty_and_forty_valid_patches_that_change_the_program():
    counts = Counter(
        (case.set_name, patch.valid)
        for case in CASES.values()
        for patch in case.patch
        if ast.dump(ast.parse(case.patched(patch))) != ast.dump(ast.parse(case.source))
    )
    assert counts == {(f"set{number}", valid): 40 if valid else 60 for number in (1, 2, 3) for valid in (True, False)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moe_masked_combine", "quant_minmax_groups"])
def test_judge_tells_a_cases_faulty_patches_from_its_valid_one(name):
    _, judged = reported.judge(CASES["set1", name], Settings(), print)
    assert sorted((trial.faulty, trial.called) for trial in judged) == [(False, "correct"), *[(True, "wrong")] * 2]
