import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelhone.sandbox.worker.compare.tolerance import FloatResult, IntegerResult, is_within_floors

SCALES = st.sampled_from([1e-20, 1e-6, 1.0, 1e6, 1e20])
DTYPES = st.sampled_from([torch.bfloat16, torch.float32])


def exact_values(seed, scale):
    return torch.randn((32, 64), dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) * scale


def fails(result, got):
    return bool(result.special_fault(got)) or result.limits("safe").excess(result.errors(got)) > 1


def fault(baseline, oracle, got):
    return fails(FloatResult((baseline, baseline), oracle), got)


@given(st.integers(0, 99), SCALES, DTYPES)
def test_other_rounding_passes_at_any_scale(seed, scale, dtype):
    exact = exact_values(seed, scale)
    assert not fault(exact.to(dtype), exact, ((exact * 1.37).to(dtype).double() / 1.37).to(dtype))


@given(st.integers(0, 99), SCALES, DTYPES, st.sampled_from([0, 0.99, 1.01]), st.booleans())
def test_zeros_and_a_small_bias_fail_at_any_scale(seed, scale, dtype, factor, has_oracle):
    exact = exact_values(seed, scale)
    assert fault(exact.to(dtype), exact if has_oracle else None, (exact * factor).to(dtype))


def test_small_row_cannot_hide_behind_large_ones():
    exact = exact_values(0, 1.0)
    exact[3] *= 1e-6
    wrong = exact.float()
    wrong[3] = 0
    assert fault(exact.float(), exact, wrong)


@pytest.mark.parametrize(("ours", "theirs"), [("nan", "1"), ("1", "nan"), ("inf", "-inf"), ("inf", "nan")])
def test_special_values_must_be_in_the_same_places(ours, theirs):
    baseline, got = torch.ones(2, 32)
    baseline[5], got[5] = float(ours), float(theirs)
    assert fault(baseline, None, got)
    assert not fault(baseline, None, baseline.clone())


def test_baselines_own_spread_is_allowed():
    first = exact_values(0, 1.0).float()
    second, third = (first * (1 + 1e-4 * exact_values(seed, 1.0)).float() for seed in (1, 2))
    assert not fails(FloatResult((first, second), None), third)
    assert fault(first, None, third)


@pytest.mark.parametrize(
    ("count", "step", "quantized", "passes"),
    [(1, 1, True, True), (1, 1, False, False), (1, 2, True, False), (20, 1, True, False)],
)
def test_only_a_quantized_output_may_move_one_step_rarely(count, step, quantized, passes):
    baseline = torch.zeros(10_000, dtype=torch.int8)
    got = baseline.clone()
    got[:count] = step
    assert (not IntegerResult((baseline, baseline), quantized).fault(got)) == passes


def test_result_that_cancels_is_held_to_the_baselines_own_noise():
    noise = torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(0)) * 1e-8
    baseline, candidate, oracle = noise[0], noise[1], torch.zeros(4, 32, dtype=torch.float64)
    baseline[0] = 0

    def fault(got):
        return fails(FloatResult((baseline, baseline), oracle, cancels=True), got)

    assert (bool(fault(candidate)), bool(fault(candidate + 1e-6))) == (False, True)


@given(st.integers(0, 99), SCALES, DTYPES, st.floats(0, 4))
def test_result_within_the_floors_passes_against_the_oracle_too(seed, scale, dtype, places):
    exact = exact_values(seed, scale)
    got = (exact * (1 + places * torch.finfo(dtype).eps * exact_values(seed + 1, 1.0) ** 3 / 16)).to(dtype)
    assert not (is_within_floors(exact.to(dtype), got) and fault(exact.to(dtype), exact, got))


@pytest.mark.parametrize(
    ("specials", "ours", "passes"),
    [("all", "nan", False), ("infinities", "nan", True), ("infinities", "-inf", False), ("none", "inf", True)],
)
def test_element_on_which_the_baseline_overflows_decides_nothing(specials, ours, passes):
    baseline, got = torch.ones(2, 32)
    baseline[5] = float(ours)
    result = FloatResult((baseline, baseline), None, specials)
    assert fails(result, got) != passes
    got[6] = 2
    assert fails(result, got)


def test_integers_may_differ_only_where_the_baselines_own_do():
    baseline = torch.zeros(100, dtype=torch.int64)
    own, unstable, stable = baseline.clone(), baseline.clone(), baseline.clone()
    own[3] = unstable[3] = stable[4] = 7
    result = IntegerResult((baseline, baseline), quantized=False)
    result.allow(own)
    assert (result.fault(unstable), result.fault(stable)) == ("", "differs in 1 of 100 places")
