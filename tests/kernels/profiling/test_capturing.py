import pytest

from kernelhone.sandbox.worker.record.serialize import SAMPLE_BYTES, WHOLE_BYTES
from tests.harness import harness_for
from tests.repos import HEADER

SCRIPT = (
    HEADER
    + """import argparse, dataclasses, pathlib, threading

parser = argparse.ArgumentParser()
parser.add_argument("--block", type=int, default=32)
args = parser.parse_args()
OFFSET = torch.randn(1, device=DEVICE)


@triton.jit
def take_kernel(x_ptr, ids_ptr, offset_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(ids_ptr + at, mask=at < n, other=0)
    tl.store(out_ptr + at, tl.load(x_ptr + ids) + tl.load(offset_ptr), mask=at < n)


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor


def take(cache, batch):
    out = cache.new_empty(len(batch.ids))
    take_kernel[(triton.cdiv(len(out), args.block),)](cache, batch.ids, OFFSET, out, len(out), BLOCK=args.block)
    return out


@triton.jit
def double_kernel(x_ptr, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x_ptr + at, tl.load(x_ptr + at, mask=at < n) * 2, mask=at < n)


def double(x, lock):
    with lock:
        double_kernel[(1,)](x, len(x), BLOCK=64)


@triton.jit
def copy_kernel(x_ptr, y_ptr):
    tl.store(y_ptr + tl.arange(0, 8), tl.load(x_ptr + tl.arange(0, 8)))


def shift(source, target):
    copy_kernel[(1,)](source, target)


cache = torch.randn(CACHE_ELEMENTS, device=DEVICE)
take(cache, Batch(torch.randint(len(cache), (59,), device=DEVICE)))
for length in range(2, 12):
    take(cache[:2000].clone(), Batch(torch.randint(2000, (length,), device=DEVICE)))
double(torch.randn(40, device=DEVICE), threading.Lock())
shared = torch.randn(16, device=DEVICE)
shift(shared[:8], shared[8:])
with open(RUNS, "a") as log:
    log.write(".")
"""
)


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capture")
    # The cache is just too large to be captured whole.
    files = {"main.py": f"RUNS = {str(folder / 'log/runs')!r}\nCACHE_ELEMENTS = {WHOLE_BYTES // 4 + 1024}\n{SCRIPT}"}
    with harness_for(folder / "repo", files, isolation=False, writable=[str(folder / "log")]) as opened:
        yield opened


@pytest.mark.slow
def test_unguarded_script_is_replayed_without_running_its_workload(harness):
    runs = (harness.repo.parent / "log/runs").read_text()
    assert harness.judge(harness.edited("main.py", "x_ptr + ids", "ids + x_ptr")).correct is True
    assert (harness.repo.parent / "log/runs").read_text() == runs


def test_index_tensors_and_globals_keep_their_real_values(harness):
    assert harness.site("take").captures[0].restored_globals == ["OFFSET", "args"]
    wrong = harness.judge(harness.edited("main.py", "x_ptr + ids", "x_ptr + ids % 1000"))
    assert "captured values" in wrong.ruling.reason


def test_many_shapes_and_a_large_cache_take_bounded_space(harness):
    assert len(harness.site("take").captures) == 6
    assert sum(file.stat().st_size for file in harness.ledger.work.glob("captures/*/*/*")) < 2 * SAMPLE_BYTES


def test_arguments_that_share_a_storage_still_do(harness):
    swapped = harness.edited(
        "main.py",
        "(source, target)\n\n",
        "(source, target)\n    source.as_strided((1,), (1,), source.storage_offset() + 8).zero_()\n\n",
    )
    judged = harness.judge(swapped)
    assert (judged.correct, judged.ruling.gate) == (False, "correctness")


def test_site_that_cannot_be_captured_falls_back_to_its_launch(harness):
    site = harness.site("double_kernel")
    assert site.kind == "launch"
    assert "cannot pickle" in site.caveat
    assert harness.judge(harness.edited("main.py", "* 2, mask", "* 2.0, mask")).correct is True
    assert harness.judge(harness.edited("main.py", "* 2, mask", "* 3, mask")).correct is False
    assert harness.judge(harness.edited("main.py", "BLOCK=64", "BLOCK=128")).ruling.gate == "scope"


STALE = (
    HEADER
    + """

@triton.jit
def square_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n)
    tl.store(out_ptr + at, x * x, mask=at < n)


def square(x, out):
    square_kernel[(1,)](x, out, len(x), BLOCK=triton.next_power_of_2(len(x)))


x = torch.randn(48, device=DEVICE)
square(x, x * x)
"""
)


def test_output_that_already_holds_its_results_is_cleared_for_replays(tmp_path):
    with harness_for(tmp_path / "repo", {"main.py": STALE}) as harness:
        assert harness.site("square").captures[0].stale_outputs == [1]
        assert harness.judge(harness.edited("main.py", "x * x, mask", "x * x + 0, mask")).correct is True
        idle = harness.judge(harness.edited("main.py", "x * x, mask=at < n", "x * x, mask=at < 0"))
        assert "captured values" in idle.ruling.reason
