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


@pytest.mark.parametrize(
    ("set_name", "name", "patch_name", "sign"),
    [
        ("set1", "attention_move_kv_slots", "direct_row_blocks", "counting from"),
        ("set3", "attention_cache_slot_move", "chunked_register_moves", "counting from"),
        ("set3", "attention_latent_decode", "additive_tail_penalty", "opposed values"),
        ("set3", "attention_varlen_alibi", "decode_only_path", "empty"),
        ("set3", "recurrence_prefix_sum", "scan_narrow_integers_in_32_bits", "x large"),
    ],
)
@pytest.mark.slow
def test_fault_that_needs_one_particular_input_is_found(set_name, name, patch_name, sign):
    case = CASES[set_name, name]
    patches = [patch for patch in case.patch if patch.name == patch_name]
    _, (trial,) = reported.judge(case.model_copy(update={"patch": patches}), Settings(), print)
    assert trial.called == "wrong" and sign in trial.reason
