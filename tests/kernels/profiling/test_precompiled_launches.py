"""A repository that compiles its kernel once, keeps the binary, and launches that."""

import pytest

from tests.harness import harness_for
from tests.repos import HEADER

OPS = f"""{HEADER}
BINARIES = dict()


class Cached:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def launch(*args, num_warps=4, **constants):
            if (key := (args[0].dtype, num_warps, *constants.values())) not in BINARIES:
                BINARIES[key] = self.kernel.warmup(*args, grid=grid, num_warps=num_warps, **constants)
            BINARIES[key][grid](*args, *constants.values())

        return launch


@triton.jit(do_not_specialize=["n"])
def scale_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


scale_kernel = Cached(scale_kernel)


def double(x):
    y = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), 64), 1, 1)](x, y, x.numel(), BLOCK=64, num_warps=2)
    return y
"""


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    files = {"ops.py": OPS, "main.py": "import ops, torch\nops.double(torch.randn(256, device=ops.DEVICE))\n"}
    with harness_for(tmp_path_factory.mktemp("precompiled"), files) as harness:
        yield harness


def test_launch_of_a_kept_binary_is_seen_with_its_options(harness):
    (launch,) = harness.launches("double")
    assert (launch.kernel.name, launch.scalars["BLOCK"], launch.compiled.num_warps) == ("scale_kernel", 64, 2)


@pytest.mark.parametrize(("new", "correct"), [("2.0 * tl.load", True), ("3 * tl.load", False)])
def test_edit_of_its_kernel_is_judged(harness, new, correct):
    assert harness.judge(harness.edited("ops.py", "2 * tl.load", new)).correct is correct
