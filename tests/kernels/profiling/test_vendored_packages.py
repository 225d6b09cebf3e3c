"""A package that gives one inside it a name of its own, through `sys.modules`, and makes kernels as it runs."""

from tests.harness import harness_for
from tests.repos import HEADER

FILES = {
    "outer/__init__.py": "import sys\n\nfrom outer import inner\n\nsys.modules['inner'] = inner\n",
    "outer/inner/__init__.py": "",
    "outer/inner/kernels.py": f"""{HEADER}

@triton.jit
def twice(x):
    return 2 * x


def specialized():
    def template(x_ptr, y_ptr, n, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y_ptr + at, FUNCTION(tl.load(x_ptr + at, mask=at < n)), mask=at < n)

    return triton.jit(template)
""",
    "outer/inner/ops.py": f"""{HEADER}
import dataclasses

from .kernels import specialized

KERNELS = dict(map=specialized())


@dataclasses.dataclass(frozen=True)
class Activation:
    function: object


def activate(x, activation):
    y = torch.empty_like(x)
    KERNELS["map"][(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), activation.function, BLOCK=64)
    return y
""",
    "main.py": """\
import outer
import torch
from inner.kernels import twice
from inner.ops import Activation, activate

activate(torch.randn(256), Activation(twice))
""",
}


def test_function_that_is_imported_under_the_inner_name_is_a_site_and_is_judged(tmp_path):
    with harness_for(tmp_path, FILES) as harness:
        assert [(site.root.name, site.kind) for site in harness.profile.sites] == [("activate", "function")]
        assert harness.judge(harness.edited("outer/inner/kernels.py", "2 * x", "3 * x")).correct is False
