"""Where each rewrite must apply in `subject/`, and where it must decline."""

from pathlib import Path

from kernelhone.kernels.codebase import Codebase
from kernelhone.kernels.subject import Subject

FILES = {path.name: path.read_text() for path in Path(__file__).with_name("subject").glob("*.py")}
# By site and rewrite: what to choose beside its first guess.
APPLIED = {
    ("softmax", "alignment"): {},
    ("softmax", "covered-width"): {},
    ("softmax", "peeled-edges"): {"num_warps": 1},
    ("softmax", "several-rows"): {"rows": 4},
    ("softmax", "cheaper-math"): {},
    ("logsumexp", "peeled-edges"): {"num_warps": 1},
    ("logsumexp", "eviction-hints"): {},
    ("first_peak", "covered-width"): {},
    ("running_sum", "several-rows"): {},
    ("lookup", "several-rows"): {"rows": 4},
    ("column_peak", "several-rows"): {"rows": 8},
    ("gelu", "cheaper-math"): {},
    ("gelu", "dropped-masks"): {},
    ("entropy", "cheaper-math"): {},
    ("head_scale", "constant-divisors"): {},
    ("weighted_rows", "pipelining"): {},
    ("weighted_rows", "hoisted-loads"): {},
    ("weighted_rows", "several-passes"): {},
    ("norm", "unrolling"): {},
    ("norm", "deferred-sums"): {},
    ("norm", "split-reduction"): {},
    ("doubled", "loop-to-grid"): {},
    ("payload", "skipped-headers"): {},
    ("levels", "several-passes"): {},
    ("row_products", "covered-width"): {},
    ("ragged_sum", "tight-loops"): {},
    ("signed_sum", "branches-to-masks"): {},
    ("atomic_sum", "gathered-atomics"): {},
    ("atomic_sum", "relaxed-atomics"): {},
    ("linear", "grouped-programs"): {"group": 4},
    ("linear", "split-reduction"): {"splits": 2},
    ("linear", "tensor-descriptors"): {},
    ("widened", "grouped-programs"): {"group": 4},
    ("widened", "narrow-dots"): {},
    ("zeroed", "zero-fills"): {},
    ("cloned", "needless-copies"): {},
    ("packed", "needless-copies"): {},
    ("waiting", "needless-waits"): {},
    ("by_peak", "device-scalars"): {},
    ("quantized", "epilogue-fusion"): {},
    ("with_its_input", "epilogue-fusion"): {},
    ("trained_bias", "epilogue-fusion"): {},
    ("added_then_normed", "prologue-fusion"): {},
    ("gated_then_normed", "merged-launches"): {},
    ("gated_and_kept", "merged-launches"): {},
    ("each_layer", "batched-launches"): {},
}
# With the reason.
DECLINED = {
    ("logsumexp", "alignment"): "an odd width",
    ("running_sum", "covered-width"): "a scan",
    ("entropy", "covered-width"): "a full block",
    ("first_peak", "peeled-edges"): "columns are data",
    ("running_sum", "peeled-edges"): "a scan",
    ("second_row_sum", "several-rows"): "one program's store would be every lane's",
    ("levels", "several-rows"): "a scalar loop comes first",
    ("waves", "cheaper-math"): "a bare tanh, and sines under `safe`",
    ("waves", "dropped-masks"): "a program beyond the end",
    ("softmax", "constant-divisors"): "no division of lanes",
    ("recurrence", "pipelining"): "a pass loads what the last stored",
    ("recurrence", "hoisted-loads"): "the tensor is written",
    ("recurrence", "several-passes"): "a pass loads what the last stored",
    ("recurrence", "loop-to-grid"): "a pass loads what the last stored",
    ("signed_sum", "several-passes"): "the total is also scaled",
    ("signed_sum", "split-reduction"): "the total is also scaled",
    ("signed_sum", "tight-loops"): "the test follows no bound",
    ("weighted_rows", "split-reduction"): "the loop stores",
    ("weighted_rows", "unrolling"): "the loop stores",
    ("weighted_rows", "branches-to-masks"): "no branch",
    ("logsumexp", "deferred-sums"): "the loop reads its total",
    ("doubled", "skipped-headers"): "every lane stores",
    ("norm", "loop-to-grid"): "passes share a total",
    ("tickets", "relaxed-atomics"): "the result is used",
    ("tickets", "gathered-atomics"): "the result is used",
    ("tickets", "eviction-hints"): "no tile is loaded",
    ("softmax", "grouped-programs"): "one axis",
    ("exponential_product", "narrow-dots"): "a computed operand under `safe`",
    ("widened", "tensor-descriptors"): "no loop",
    ("padded", "zero-fills"): "a row stays zero",
    ("atomic_sum", "zero-fills"): "the kernel adds to it",
    ("cloned_then_overwritten", "needless-copies"): "the kernel writes the original",
    ("packed_for_a_fixed_stride", "needless-copies"): "the kernel is told no stride",
    ("timed", "needless-waits"): "a clock",
    ("by_reported_peak", "device-scalars"): "the host returns the value",
    ("normalised", "epilogue-fusion"): "a reduction",
    ("unclamped", "epilogue-fusion"): "a cast that may overflow",
    ("added_and_returned", "prologue-fusion"): "the host returns the input",
    ("gated_then_flipped", "merged-launches"): "a program reads another's row",
    ("layer_after_layer", "batched-launches"): "a pass reads what the last wrote",
}


def subject_of(court, site, rewrite="", sources=None, launches=None, policy="safe", **device):
    """On a device that these small calls fill and overflow, or for a split, one that they leave empty."""
    small = {"sm_count": 64 if rewrite == "split-reduction" else 1, "l2_bytes": 1, "generation": None}
    found = court.subject(site)
    code = Codebase(court.workspaces.base, sources or {})
    return Subject(code, found.site, found.device.model_copy(update=small | device), launches or found.launches, policy)
