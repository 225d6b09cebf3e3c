import ast
import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kernelhone.skills.loader import read_skills
from tests.repos import ROOT, environment

EXAMPLES = sorted((ROOT / "kernelhone/skills").glob("*/references/*.py"))
CASES = [*(file.stem for file in EXAMPLES), "int4_matmul_many_rows"]
# Ten times fp16's rounding. Gradients of attention pass through three such roundings, and then cancel.
MAX_ERROR = 5e-3
# The kernel for attention's dK and dV uses every register, and spills mostly on the diagonal.
SPILL_BYTES = {"_key_value_gradient_kernel": 512, "_chunk_kernel": 64}


def run(*arguments, interpreted):
    variables = environment(TRITON_INTERPRET=str(int(interpreted)))
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@functools.cache
def findings(mode):
    return json.loads(run(str(Path(__file__).with_name("run_examples.py")), mode, interpreted=mode == "cpu"))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_example_agrees_with_plain_pytorch(device, name):
    if (errors := findings(device)[name]) is None:
        pytest.skip("the examples are configured for an H100's shared memory and TMA")
    assert isinstance(errors, list), errors
    assert errors and all(error < MAX_ERROR for error in errors), errors


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_example_fits_an_h100_at_the_benchmarks_size(name):
    kernels = findings("sm_90")[name]
    assert isinstance(kernels, dict) and kernels, kernels
    for kernel, build in kernels.items():
        assert build["shared_bytes"] <= 227 * 1024, kernel
        assert build["spill_bytes"] <= SPILL_BYTES.get(kernel, 0), kernel
        assert not build["serializes_wgmma"], kernel


@pytest.mark.slow
def test_benchmark_prints_a_row_for_each_case():
    rows = run("-m", "benchmarks.examples", "--dry-run", interpreted=True)
    assert sorted(re.findall(r"^\| `(\w+)` \|", rows, flags=re.MULTILINE)) == sorted(CASES)


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_example_needs_only_torch_and_triton(file):
    nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == {"torch", "triton"}


@pytest.mark.parametrize("skill", read_skills(None), ids=lambda skill: skill.name)
def test_skill_is_short_and_names_exactly_its_references(skill):
    present = {file.name for file in skill.file.parent.glob("references/*") if file.is_file()}
    assert set(re.findall(r"`references/([^`]+)`", skill.body)) == present
    assert len(skill.file.read_text(encoding="utf-8").splitlines()) <= 40
