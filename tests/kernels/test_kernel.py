import pytest

from kernelhone.evidence import Symbol
from kernelhone.kernels.codebase import Codebase
from kernelhone.kernels.kernel import Kernel
from tests.repos import HEADER


@pytest.mark.parametrize(
    "call",
    [
        "make_block_ptr(x, (m, n), (stride, 1), (0, 0), (ROWS, COLS), (1, 0))",
        "make_block_ptr(x, shape=(m, m), strides=(stride, 1), offsets=(0, 0), block_shape=(ROWS, COLS), order=(1, 0))",
        "make_tensor_descriptor(x, [m, n], [stride, 1], [ROWS, COLS])",
    ],
)
def test_only_the_shape_of_a_block_sizes_a_tile(tmp_path, call):
    source = f"{HEADER}\n@triton.jit\ndef k(x, m, n, stride, ROWS: tl.constexpr, COLS: tl.constexpr):\n    tl.{call}\n"
    kernel = Kernel.find(Codebase(tmp_path, {"f.py": source.encode()}), Symbol(file="f.py", name="k"))
    assert (list(filter(kernel.shapes_tiles, kernel.parameters)), kernel.square_sizes) == (["ROWS", "COLS"], set())
