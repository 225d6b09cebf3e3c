import contextlib

import pytest

from kernelhone.evidence import Probe
from kernelhone.kernels.measure.worker_pool import call_of
from tests.harness import harness_for
from tests.repos import HEADER

OPS = (
    HEADER
    + """import constants

WIDE = tl.float32
power = tl.exp
BIAS = tl.constexpr(5)


@triton.jit
def biased(x, BIAS: tl.constexpr = BIAS):
    return x + BIAS


@triton.jit
def gain_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n)
    tl.store(y_ptr + at, power(biased(x)).to(WIDE) * constants.GAIN, mask=at < n)


def gain(x):
    y = torch.empty_like(x)
    gain_kernel[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), BLOCK=64)
    return y
"""
)
FILES = {
    "ops.py": OPS,
    "constants.py": "import triton.language as tl\n\nGAIN = tl.constexpr(2)\n",
    "main.py": "import torch\nfrom ops import DEVICE, gain\n\nfor _ in range(5):\n    gain(torch.randn(60, device=DEVICE))\n",
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(folder := tmp_path_factory.mktemp("triton")))
        yield folder


@pytest.fixture(scope="module")
def harness(tmp_path_factory, cache):
    with harness_for(tmp_path_factory.mktemp("repo"), FILES, isolation=False) as opened:
        yield opened


def compiled_ir(harness, sources):
    site = harness.site("gain")
    with contextlib.closing(harness.workers.fresh(sources)) as version:
        (result,) = version.compiler.compile([(call_of(site, Probe(capture=site.captures[0].id)), None)], describe=True)
    return result.launches[0].artifact.ttir


@pytest.mark.parametrize(
    ("edit", "evidence"),
    [
        (("ops.py", "WIDE = tl.float32", "WIDE = tl.float16"), "xf16"),
        (("ops.py", "power = tl.exp", "power = tl.exp2"), "math.exp2"),
        (("ops.py", "constexpr(5)", "constexpr(7)"), "7.000000e+00"),
        (("constants.py", "(2)", "(3)"), "3.000000e+00"),
    ],
)
def test_patch_to_a_global_is_never_run_as_the_baselines_binary(harness, edit, evidence):
    assert evidence not in compiled_ir(harness, {})
    assert evidence in compiled_ir(harness, harness.edited(*edit))


@pytest.mark.parametrize(("line", "builds"), [("import constants", 0), ("    x = tl.load", 1)])
def test_kernel_that_only_moved_is_not_compiled_again(harness, cache, line, builds):
    before = len(list(cache.glob("*/gain_kernel.ttir")))
    compiled_ir(harness, harness.edited("ops.py", line, f"\n{line}"))
    assert len(list(cache.glob("*/gain_kernel.ttir"))) == before + builds
