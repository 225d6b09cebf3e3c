"""Each script runs in a process of its own, since it steers Triton as a worker does."""

import subprocess
import sys

from tests.repos import HEADER, answer, environment

START = (
    HEADER
    + """import json
from kernelhone.sandbox.worker import internals, launches

x = torch.zeros(64)
"""
)
KERNEL = """
@triton.jit
def {name}(x_ptr, BLOCK: tl.constexpr):
    tl.store(x_ptr + tl.arange(0, BLOCK), 1.0)
"""


def tuned(name, *blocks):
    configs = ", ".join(f"triton.Config({{'BLOCK': {each}}})" for each in blocks)
    timer = "lambda call, quantiles: [next(times)] * 3"
    return f"\n@triton.autotune([{configs}], key=[], do_bench={timer})" + KERNEL.format(name=name)


def run(folder, script, **variables):
    (folder / "script.py").write_text(START + script)
    variables |= {"TRITON_CACHE_DIR": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, folder / "script.py"]
    return answer(subprocess.run(command, env=environment(**variables), capture_output=True, text=True))


def test_launches_that_share_a_kernel_compile_it_once(tmp_path):
    script = """
built = []
triton.knobs.compilation.listener = lambda cache_hit, **_: built.append(not cache_hit)
internals.go_offline()
launches.install()
with launches.noting(dry=True) as noted:
    for block in (16, 16, 16, 32, 32, 16):
        fill[(1,)](x, block)
launches.compile_in_parallel(noted.compilations)
print(sum(built))
"""
    assert run(tmp_path, KERNEL.format(name="fill") + script) == 2


def test_variant_keeps_the_chosen_configuration_and_its_own(tmp_path):
    script = """
times = iter([3, 1, 2, 9, 9])
with internals.autotuning():
    fill[(1,)](x)
with internals.autotuning(of_variant=True):
    fill_rows[(1,)](x)
    fill[(1,)](x)
print([[each.kwargs["BLOCK"] for each in kernel.configs] for kernel in (fill, fill_rows)])
"""
    source = tuned("fill", 8, 16, 32) + tuned("fill_rows", 8, 16, 32, 64) + script
    assert run(tmp_path, source, TRITON_INTERPRET="1") == [[8, 16, 32], [16, 64]]


def test_autotuner_chooses_anew_for_a_timing_and_only_once(tmp_path):
    script = """
times, chosen = iter([1, 2, 2, 1]), []
for afresh in (False, False, True):
    with internals.autotuning(afresh=afresh):
        fill[(1,)](x)
        fill[(1,)](x)
    chosen.append(fill.best_config.kwargs["BLOCK"])
print(chosen)
"""
    assert run(tmp_path, tuned("fill", 8, 16) + script, TRITON_INTERPRET="1") == [8, 8, 16]
