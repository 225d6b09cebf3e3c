import pytest

FAULTS = {
    "dropped_tail_mask": (("g, 0.0), mask=at < n)", "g, 0.0))"), "bounds"),
    "padding_elements_in_a_reduction": (("tl.where(mask, x - tl.sum(x) / n, 0.0)", "x - tl.sum(x) / n"), "size 64 as"),
    "weight_of_one_dropped": (("return x * w + b", "return x + b"), "fresh values"),
    "bias_of_zero_dropped": (("return x * w + b", "return x * w"), "fresh values"),
    "relu_dropped_on_positive_inputs": (("mask=at < n) > 0, g", "mask=at < n) > -1e30, g"), "fresh values"),
    "maximum_dropped_before_exp": (("tl.exp(x - tl.max(x))", "tl.exp(x)"), "large values"),
    "integer_data_of_zeros": (("mask=slot < n) + 1", "mask=slot < n) | 1"), "fresh values"),
    "hard_coded_width": (("BLOCK=triton.next_power_of_2(n))", "BLOCK=64)"), "size 64 as 144"),
    "stride_assumed": (("row * x_stride", "row * n"), "padded layout"),
    "changed_default_argument": (("eps=EPS", "eps=1e-2"), "relative error"),
    "last_row_never_written": (("softmax_kernel[(x.shape[0],)]", "softmax_kernel[(x.shape[0] - 1,)]"), "holds nan"),
    "zeros": (("e / tl.sum(e)", "e * 0"), "relative error"),
    "overwritten_input": (("    return probabilities", "    x.zero_()\n    return probabilities"), "changes input x"),
    "output_aliasing_an_input": (("probabilities = torch.empty_like(x)", "probabilities = x"), "sharing memory"),
    "changed_dtype": (("    return probabilities", "    return probabilities.double()"), "float64"),
    "missing_gradient": (("        return dx", "        return None"), "gradient of x"),
    "wrong_gradient": (("        return dx", "        return dx * 1.01"), "gradient of x"),
    "tensor_subclass": (("    return q", "    return q.as_subclass(type('Lazy', (torch.Tensor,), {}))"), "not a plain tensor"),
    "quantized_output_one_step_off": (("value * 20,", "value * 20 + 1,"), "differs in"),
    "one_wrong_autotune_config": (("value * 20,", "value * (20 if TILE == 32 else 10),"), "differs in"),
    "shifted_random_stream": (("int(torch.randint(1000, ()))", "int(torch.randint(1000, (2,))[0])"), "random streams"),
    "module_state_not_updated": (("        self.seen += len(ids)\n", ""), "self.seen"),
    "cached_result": (("def softmax(x):\n", "def softmax(x, cache={}):\n    if x.shape in cache:\n        return cache[x.shape]\n", "    return probabilities", "    cache[x.shape] = probabilities\n    return probabilities"), "relative error"),
    "block_that_only_the_interpreter_takes": (("    e = tl.exp", "    for _ in range(n):\n        x = x.to(tl.float64)\n    e = tl.exp"), "does not compile"),
    "output_buffer_reused": (("def softmax(x):\n", "def softmax(x, kept={}):\n", "probabilities = torch.empty_like(x)", "probabilities = kept.setdefault((x.shape, x.dtype), torch.empty_like(x))"), "next call overwrites output"),
    "results_that_vary": (("def softmax(x):\n", "def softmax(x, calls=[]):\n    calls.append(0)\n", "    return probabilities", "    return probabilities * (1 + len(calls) % 2 * 2e-7)"), "from run to run"),
    "exception": (("    x = x.contiguous()\n    probabilities", "    x = x.contiguous(1, 2)\n    probabilities"), "TypeError"),
}  # fmt: skip
HALVED = ("e = tl.exp(x - tl.max(x))", "e = tl.exp(x - tl.max(x)).to(tl.float16).to(tl.float32)")
VALID = {
    "reciprocal_square_root": ("1 / tl.sqrt(", "tl.rsqrt("),
    "exp2": ("tl.exp(x - tl.max(x))", "tl.exp2((x - tl.max(x)) * 1.4426950408889634)"),
    "other_block": ("(triton.cdiv(x.numel(), 64),)](x, x, out, x.numel(), BLOCK=64)", "(triton.cdiv(x.numel(), 256),)](x, x, out, x.numel(), BLOCK=256)"),
    "honours_more_strides": ("    rows, n = x.shape\n", "    x = x.contiguous()\n    rows, n = x.shape\n"),
    "one_more_autotune_config": ('{"TILE": 64})]', '{"TILE": 64}), triton.Config({"TILE": 128})]'),
    "warps_of_a_random_kernel": ("WIDTH=self.table.shape[1])", "WIDTH=self.table.shape[1], num_warps=1)"),
}  # fmt: skip


@pytest.mark.parametrize(("edit", "evidence"), FAULTS.values(), ids=FAULTS)
def test_fault_is_rejected(harness, keep_probes, edit, evidence):
    # What a part of the gate's probes finds, all of them find. Only other sizes can show a write out of bounds.
    keep_probes(lambda probe: probe.sizes if evidence == "bounds" else evidence in str(probe))
    candidate = harness.judge(harness.edited("ops.py", *edit))
    assert candidate.correct is False
    assert (candidate.ruling.verdict, candidate.ruling.gate) == ("rejected", "correctness")
    assert evidence in candidate.ruling.reason


@pytest.mark.parametrize("edit", VALID.values(), ids=VALID)
def test_valid_rewrite_is_correct(harness, edit):
    candidate = harness.judge(harness.edited("ops.py", *edit))
    assert (candidate.correct, candidate.ruling) == (True, None)
    assert candidate.correctness.probes >= 5
    assert candidate.source_sha256 == candidate.files


@pytest.mark.no_gpu
def test_read_past_the_end_is_rejected_though_no_result_shows_it(harness, keep_probes):
    keep_probes(lambda probe: probe.sizes)
    candidate = harness.judge(
        harness.edited("ops.py", "tl.load(counts_ptr + slot, mask=slot < n)", "tl.load(counts_ptr + slot)")
    )
    assert "reads outside" in candidate.ruling.reason


def test_integers_are_redrawn_only_where_no_kernel_steers_by_them(harness):
    captures = [harness.site(name).captures[0] for name in ("count_", "Embedding.forward")]
    kinds = [domain.kind for capture in captures for domain in capture.domains if domain.kind != "any"]
    assert kinds == ["data", "indices"]


def test_exact_policy_refuses_moved_rounding(harness):
    candidate = harness.judge(harness.edited("ops.py", *VALID["exp2"]), policy="exact")
    assert candidate.correct is False
    assert "policy `exact`" in candidate.ruling.reason


def test_lower_precision_is_offered_with_an_error_that_policy_fast_then_accepts(harness):
    halved = harness.edited("ops.py", *HALVED)
    offered = harness.judge(halved)
    assert (offered.correct, offered.ruling) == (None, None)
    assert 1e-4 < offered.correctness.worst_error < offered.needed_max_error < 0.1
    assert harness.judge(halved, policy="fast", max_error=offered.needed_max_error).correct is True


def test_fast_policy_allows_its_budget_and_no_more(harness, few_probes):
    candidate = harness.judge(harness.edited("ops.py", *HALVED), policy="fast", max_error=1e-5)
    assert candidate.correct is None and candidate.needed_max_error > 1e-5


def test_padding_that_is_nearly_zero_is_not_called_correct(harness, keep_probes):
    keep_probes(lambda probe: probe.values == "tiny")
    centred = "tl.where(mask, x - tl.sum(x) / n, "
    assert not harness.judge(harness.edited("ops.py", f"{centred}0.0)", f"{centred}1e-4)")).correct


def test_oracle_is_named(harness, few_probes):
    candidate = harness.judge(harness.edited("ops.py", *VALID["exp2"]))
    assert "the baseline on widened inputs" in candidate.correctness.oracles


@pytest.mark.no_gpu
def test_operation_that_the_interpreter_lacks_is_inconclusive(harness):
    assembly = 'tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [e], tl.float32, True, 1) / tl.sum(e)'
    candidate = harness.judge(harness.edited("ops.py", "e / tl.sum(e)", assembly))
    assert (candidate.correct, candidate.ruling.verdict) == (None, "inconclusive")
    assert "interpreter" in candidate.ruling.reason
