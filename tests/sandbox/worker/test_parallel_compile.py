import pytest

from tests.repos import HEADER
from tests.sandbox.worker.scripts import run_script

START = """import json, os
from kernelhone.sandbox.worker.replay import launches, parallel_compile
from kernelhone.sandbox.worker.triton_compat import compiler

@triton.jit
def fill(x_ptr, BLOCK: tl.constexpr):
    tl.store(x_ptr + tl.arange(0, BLOCK), 1.0)

x = torch.zeros(64)
given_up = []
def note(cache_hit, **_):
    with open(__file__ + ".log", "a") as log:
        print(json.dumps([os.getpid(), cache_hit]), file=log)
def compile_all(*blocks, max_cores=64, limit_s=None):
    with launches.noting(dry=True) as noted:
        for block in blocks:
            fill[(1,)](x, block)
    given_up.extend(parallel_compile.in_parallel(noted.compilations, max_cores, limit_s))
    return noted.compilations
def builders():
    return ["worker" if pid == os.getpid() else "fork" for pid, hit in map(json.loads, open(__file__ + ".log")) if not hit]
triton.knobs.compilation.listener = note
os.sched_getaffinity = lambda _: {0, 1}
compiler.go_offline()
launches.install()
"""


def run(folder, script):
    (folder / "script.py").write_text(HEADER + START + script)
    variables = {"TRITON_CACHE_DIR": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    return run_script(folder / "script.py", folder, "compiler", **variables)


def test_launches_that_share_a_kernel_compile_it_once_and_in_a_fork(tmp_path):
    script = """
for compiler in compile_all(16, 16, 16, 32, 32, 16):
    assert compiler().asm["ptx"]
print(json.dumps(builders()))
"""
    assert run(tmp_path, script) == ["fork", "fork"]


def test_machine_with_many_cores_forks_no_more_often_than_it_may(tmp_path):
    script = """
os.sched_getaffinity = lambda _: set(range(512))
forks, fork = [], os.fork
os.fork = lambda: forks.append(1) or fork()
compile_all(8, 16, 32, 64, max_cores=2)
print(json.dumps([len(forks), builders()]))
"""
    assert run(tmp_path, script) == [2, ["fork"] * 4]


def test_long_build_keeps_no_other_waiting(tmp_path):
    script = """
import time
open(__file__ + ".log", "w").close()
def hook(key, **_):
    while "64" in str(key) and len(builders()) < 3:
        time.sleep(0.01)
triton.knobs.runtime.jit_cache_hook = hook
compile_all(64, 16, 32, 8)
print(json.dumps(builders()))
"""
    assert run(tmp_path, script) == ["fork"] * 4


def test_kernel_that_does_not_compile_costs_only_itself_and_keeps_its_error(tmp_path):
    script = """
try:
    compile_all(24, 16, 32)[0]()
except triton.CompilationError as error:
    print(json.dumps([builders(), "power of 2" in str(error)]))
"""
    assert run(tmp_path, script) == [["fork", "fork"], True]


def test_worker_compiles_what_a_fork_that_died_did_not(tmp_path):
    script = """
compiler.fix_target = lambda _: os.abort()
compile_all(16, 32)
print(json.dumps(builders()))
"""
    assert run(tmp_path, script) == ["worker", "worker"]


def test_assembler_that_the_cpu_limit_killed_is_not_retried_however_little_time_it_seems_to_have_used(tmp_path):
    script = """
import subprocess
def hook(key, **_):
    if "64" in str(key):
        try:
            subprocess.run(["sh", "-c", "kill -XCPU $$"], check=True)
        except subprocess.CalledProcessError:
            raise RuntimeError("ptxas failed")
triton.knobs.runtime.jit_cache_hook = hook
compile_all(64, limit_s=60)
print(json.dumps(["64" in key for _, key in given_up]))
"""
    assert run(tmp_path, script) == [True]


@pytest.mark.parametrize(
    "endless",
    ["any(False for _ in itertools.count())", "subprocess.run(['sh', '-c', 'while :; do :; done'], check=True)"],
    ids=["compiler", "assembler"],
)
def test_kernel_that_never_compiles_is_given_up_and_those_behind_it_are_built(tmp_path, endless):
    script = f"""
import itertools, subprocess
def hook(key, **_):
    if "64" in str(key):
        {endless}
triton.knobs.runtime.jit_cache_hook = hook
compiler.warm_up_compiler()
compile_all(64, 16, 32, 8, limit_s=1)
print(json.dumps([builders(), ["64" in key for _, key in given_up]]))
"""
    assert run(tmp_path, script) == [["fork"] * 3, [True]]


def test_what_a_dry_launch_returns_can_be_kept_and_launched(tmp_path):
    script = """
with launches.noting(dry=True) as noted:
    fill[(1, 1, 1)](x, 16)[(3, 1, 1)](x, 16)
print(json.dumps([launch["grid"] for launch in noted.launches]))
"""
    assert run(tmp_path, script) == [[1, 1, 1], [3, 1, 1]]


def test_kernel_whose_turn_never_came_is_told_from_one_that_took_too_long(tmp_path):
    script = """
import time
from triton.compiler.compiler import ASTSource
ASTSource.make_ir, parallel_compile._USUAL_CORES = lambda *_, **__: time.sleep(600), 1
with launches.noting(dry=True) as noted:
    for block in (16, 32):
        fill[(1,)](x, block)
print(json.dumps(list(parallel_compile.in_parallel(noted.compilations, 1, 0.5, is_hurried=True).values())))
"""
    assert run(tmp_path, script) == [True, False]
