"""A candidate must not compile a kernel again for every value of a size that the workload varies."""

import pytest

from tests.harness import harness_for
from tests.repos import ADD, replaced

MAIN = """\
import torch
import fixed, varying

for length in (100, 150, 200):
    varying.add(*torch.randn(2, length, device=varying.DEVICE))
fixed.add(*torch.randn(2, 100, device=fixed.DEVICE))
"""
CONSTEXPR_LENGTH = ("out_ptr, n, BLOCK", "out_ptr, n: tl.constexpr, BLOCK")


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    files = {"fixed.py": ADD, "varying.py": ADD, "main.py": MAIN}
    with harness_for(tmp_path_factory.mktemp("recompiles"), files) as opened:
        yield opened


def test_length_made_constexpr_is_rejected_where_the_workload_varies_it(harness):
    result = harness.judge(harness.edited("varying.py", *CONSTEXPR_LENGTH)).ruling
    assert (result.verdict, result.gate) == ("rejected", "correctness")
    assert "the workload varies that size" in result.reason


def test_length_made_constexpr_is_only_a_warning_where_it_never_varies(harness):
    candidate = harness.judge(harness.edited("fixed.py", *CONSTEXPR_LENGTH))
    assert candidate.correct is True
    assert "compiles or tunes anew" in candidate.warnings[0]


def test_patch_that_frees_a_varying_length_is_noted_to_remove_recompiles(tmp_path):
    files = {"fixed.py": ADD, "varying.py": replaced(ADD, *CONSTEXPR_LENGTH), "main.py": MAIN}
    with harness_for(tmp_path, files) as harness:
        assert {site.root.file: site.recompiles for site in harness.profile.sites} == {"fixed.py": 0, "varying.py": 1}
        assert harness.judge({"varying.py": ADD.encode()}).removes_recompiles
        assert not harness.judge(harness.edited("varying.py", "x + y", "y + x")).removes_recompiles
