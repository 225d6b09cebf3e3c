import ast

import pytest

from kernelhone.evals.suites.corpus import FILES
from kernelhone.evals.suites.judge_score import JudgedCase, JudgeScore
from kernelhone.evals.suites.mutation_testing import catalogue
from kernelhone.evals.suites.mutations import mutants
from kernelhone.evals.suites.scoreboard import render
from tests.repos import answer, kernelhone

OPS = (FILES / "ops.py").read_text()


@pytest.mark.slow
def test_quick_suite_meets_the_targets_where_the_usual_check_does_not(tmp_path):
    document = answer(kernelhone(tmp_path, "eval", "judge", "--quick", "--jobs", "1", "--json"))
    faults = [trial for trial in document["trials"] if trial["faulty"]]
    assert document["meets_targets"], document["trials"]
    assert 5 <= len(faults) < len(document["trials"])
    assert any(fault["usual"] for fault in faults)


def test_unknown_subject_is_bad_input(tmp_path):
    result = kernelhone(tmp_path, "eval", "judge", "--only", "nothing")
    assert (result.returncode, "catalogue" in result.stderr) == (2, True)


def test_each_entry_of_the_catalogue_is_a_distinct_program():
    programs = {ast.dump(ast.parse(entry["source"])) for entry in catalogue()}
    assert len(programs - {ast.dump(ast.parse(OPS))}) == len(catalogue())


@pytest.mark.parametrize("valid", [False, True])
def test_mutant_parses_and_changes_only_its_function(valid):
    found = mutants(OPS, {"matmul_kernel", "matmul"}, valid)
    assert len({mutant.kind for mutant in found}) >= 3
    for mutant in found:
        pairs = zip(ast.parse(OPS).body, ast.parse(mutant.source).body, strict=True)
        assert {old.name for old, new in pairs if ast.dump(old) != ast.dump(new)} <= {"matmul_kernel", "matmul"}


def test_one_fault_called_correct_misses_the_target_and_is_named():
    def trial(called, description=""):
        return JudgedCase(
            subject="s", kind="k", description=description, faulty=True, usual=True, called=called, reason=""
        )

    score = JudgeScore(seed=0, trials=[trial("wrong")] * 99 + [trial("correct", "the one")])
    assert not score.meets_targets
    assert "Faulty, and called correct: s, the one" in render(score)
