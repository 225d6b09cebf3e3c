import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

from kernelhone.sandbox.worker.triton_compat import autotuner, compiler, patching, precompiled, quick_autotuning

X = torch.zeros(64)


def fill(x_ptr, BLOCK: tl.constexpr):
    tl.store(x_ptr + tl.arange(0, BLOCK), 1.0)


def fill_rows(x_ptr, BLOCK: tl.constexpr):
    """Its name makes it a variant of `fill`."""
    tl.store(x_ptr + tl.arange(0, BLOCK), 1.0)


@pytest.fixture(autouse=True)
def offline_and_untuned(monkeypatch, tmp_path):
    monkeypatch.setattr(autotuner, "_tuned", {})
    monkeypatch.setattr(triton.runtime.driver, "_active", compiler.OfflineDriver())
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def tuned(function, blocks, times, warps=(4,)):
    """The kernel under an autotuner whose timer gives these times in turn. Its launches only note their blocks."""
    configs = [triton.Config({"BLOCK": block}, num_warps=count) for block in blocks for count in warps]
    times = iter(times)
    kernel = triton.autotune(configs, key=[], do_bench=lambda call, quantiles: [next(times)] * 3)(triton.jit(function))
    kernel.launched = []
    kernel.fn.run = lambda *args, BLOCK, **kwargs: kernel.launched.append(BLOCK)
    return kernel


def launched_blocks(kernel, x=X, **steering):
    kernel.launched.clear()
    with autotuner.autotuning(**steering):
        kernel[(1,)](x)
    return list(kernel.launched)


def test_settled_autotuner_launches_only_its_choice_and_everything_until_it_has_one():
    kernel = tuned(fill, [8, 16, 32], times=[2, 1, 3])
    assert launched_blocks(kernel, measure=False, settled=True) == [8, 16, 32]
    launched_blocks(kernel)
    assert launched_blocks(kernel, measure=False, settled=True) == [16]
    assert launched_blocks(kernel, measure=False) == [8, 16, 32]


def test_new_key_takes_the_latest_choice_or_else_the_smallest_that_fits():
    kernel = tuned(fill, [32, 16, 8], times=[2, 1, 3, *[1] * 8])
    launched_blocks(kernel)

    def launch(x, BLOCK, **_):
        if x.dtype == torch.float64 and BLOCK == 16:
            raise OutOfResources(2, 1, "shared memory")
        kernel.launched.append(BLOCK)

    kernel.fn.run = launch
    calls = [(torch.float32, True), (torch.half, False), (torch.half, True), (torch.float64, True), (torch.int8, True)]
    blocks = [launched_blocks(kernel, X.to(dtype), measure=measure, reuse_latest=True) for dtype, measure in calls]
    assert (blocks, len(kernel.cache)) == ([[16], [16], [16], [8], [16]], 4)


@pytest.mark.parametrize(("persists", "tried"), [(True, [256, 16, 32, 64, 128]), (False, [256, 16, 32])])
def test_only_an_autotuner_that_persists_tries_every_configuration_where_none_fits(persists, tried):
    kernel = tuned(fill, [256, 128, 64, 32, 16], times=[1] * 20)
    launched_blocks(kernel)

    def launch(x, BLOCK, **_):
        kernel.launched.append(BLOCK)
        raise OutOfResources(2, 1, "shared memory")

    kernel.fn.run = launch
    with pytest.raises(OutOfResources):
        launched_blocks(kernel, X.half(), reuse_latest=True, persists=persists)
    assert kernel.launched == tried


def test_variant_keeps_the_chosen_configuration_and_its_own():
    original, variant = tuned(fill, [8, 16, 32], times=[3, 1, 2]), tuned(fill_rows, [8, 16, 32, 64], times=[9, 9])
    launched_blocks(original)
    launched_blocks(variant, of_variant=True)
    launched_blocks(original, of_variant=True)
    assert [config.kwargs["BLOCK"] for config in original.configs] == [8, 16, 32]
    assert [config.kwargs["BLOCK"] for config in variant.configs] == [16, 64]


def test_variant_keeps_the_warps_near_the_chosen_ones_and_starts_from_those():
    warps, times = (1, 2, 4, 8, 16, 32), [9, 9, 9, 1] + [9] * 8
    original, variant = tuned(fill, [8, 16], times, warps), tuned(fill_rows, [8, 16], [9] * 12, warps)
    launched_blocks(original)
    launched_blocks(variant, of_variant=True)
    kept = [(config.kwargs["BLOCK"], config.num_warps) for config in variant.configs]
    assert kept == [(8, 8), (8, 2), (8, 4), (8, 16)]


def test_choice_that_an_autotuner_keeps_on_disk_is_made_anew_for_a_timing():
    kernel = tuned(fill, [8, 16], times=[1, 2, 2, 1])
    kernel.cache_results = True
    assert [launched_blocks(kernel, afresh=True) for _ in range(2)] == [[8], [16]]


def test_autotuner_chooses_anew_for_a_timing_and_only_once():
    kernel = tuned(fill, [8, 16], times=[1, 2, 2, 1])
    for afresh in (False, False, True):
        with autotuner.autotuning(afresh=afresh):
            kernel[(1,)](X)
            kernel[(1,)](X)
    assert kernel.launched == [8, 8, 8, 8, 16, 16]


def test_workloads_autotuner_times_fully_only_what_may_win(monkeypatch):
    """A brief timing flatters the last configuration, which must not make it the choice."""
    full_ms, brief_ms, timed_fully = {8: 2, 16: 5, 32: 1, 64: 1.1}, {16: 5, 32: 1, 64: 0.9}, []

    def do_bench(call, quantiles, rep=100, warmup=25):
        call()
        block = kernel.launched[-1]
        if rep == 100:
            timed_fully.append(block)
        return [(full_ms if rep == 100 else brief_ms)[block]] * 3

    monkeypatch.setattr(triton.testing, "do_bench", do_bench)
    for name in ("_bench", "prune_configs"):
        monkeypatch.setattr(Autotuner, name, getattr(Autotuner, name))
    quick_autotuning.install()
    kernel = tuned(fill, full_ms, times=[])
    kernel.do_bench = do_bench
    kernel[(1,)](X)
    assert (timed_fully, kernel.launched[-1]) == ([8, 32, 64], 32)


def test_dry_run_compiles_the_configuration_that_a_new_key_then_runs():
    kernel = tuned(fill, [32, 8, 16], times=[1] * 2)
    assert [launched_blocks(kernel, measure=measure, reuse_latest=True) for measure in (False, True)] == [[8], [8]]


def test_binary_that_no_timing_chose_is_launched_only_in_dry_runs(monkeypatch):
    def kept(kernel, **steering):
        kernel.fn.run = lambda *_, BLOCK, **__: precompiled.Deferred(lambda binary, grid: binary(), lambda: BLOCK)
        with autotuner.autotuning(**steering):
            return kernel[(1,)](X)

    kernel = tuned(fill, [8, 16], times=[1, 2])
    unchosen = kept(kernel, measure=False, settled=True)
    with pytest.raises(precompiled.UnchosenBinaryError, match="autotuned `fill`"):
        unchosen[1, 1, 1]
    kept(kernel)
    assert kept(kernel, measure=False, settled=True)[1, 1, 1] == 8
    assert kept(tuned(fill, [32], times=[]), measure=False)[1, 1, 1] == 32
    monkeypatch.setattr(patching.thread_state, "is_dry", True, raising=False)
    assert unchosen[1, 1, 1] == 16
