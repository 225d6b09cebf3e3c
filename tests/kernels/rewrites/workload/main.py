"""The workload on which the rewrites are tested."""

import attention
import flags
import fusions
import headers
import layouts
import loops
import products
import ragged
import rereads
import rows
import signs
import torch
import varying
import wide
import wrappers

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


def half(*shape):
    return torch.randn(shape).half()


rows.softmax(half(5, 292))
rows.logsumexp(half(3, 601))
rows.first_peak(half(5, 301))
rows.running_sum(half(5, 301))
rows.lookup(torch.randn(9, 48), torch.tensor([3, 0, 8, 5, 2, 7, 1]))
rows.column_peak(torch.randn(12, 21))
rows.second_row_sum(torch.randn(5, 40))
rows.row_products(half(3, 292), half(3, 292))
rows.gelu(half(512))
rows.waves(half(512))
rows.entropy(half(3, 64))
rows.head_scale(half(20, 32), half(32))

loops.weighted_rows(torch.randn(11, 128), torch.randn(128))
loops.recurrence(torch.randn(11, 128))
loops.norm(half(1, 1200))
loops.doubled(half(3, 400))
loops.levels(torch.randn(110))
loops.ragged_sum(torch.randn(5, 7, 128), torch.tensor([7, 2, 5, 0, 3]))
loops.signed_sum(torch.randn(9, 128), torch.randn(9))
loops.atomic_sum(torch.randn(11, 40))
loops.payload(half(70, 66))
loops.tickets(torch.randn(6))
loops.sign_bits(half(1120))
loops.mixed_bits(half(160))
loops.with_the_first_again(torch.randn(3, 6))
loops.peak_by_while(torch.randn(5, 150))

flags.pooled(torch.rand(3, 192))
flags.centred(torch.randn(5, 148))

for function in (
    rereads.log_sum,
    rereads.moments,
    rereads.plain_spread,
    rereads.sum_of_clipped,
    rereads.spread_of_the_tail,
):
    function(torch.randn(3, 300))
rereads.tiled_softmax(half(5, 150))
for function in (rereads.spread_against, rereads.spread_after_doubling):
    function(torch.randn(3, 300), torch.randn(3, 300))

wide.added_norm(half(2, 8200), half(2, 8200))
wide.wide_softmax(half(2, 8200))
wide.stored_then_read(torch.randn(2, 8200))

lengths = torch.tensor([20, 30] * 19 + [3, 100], dtype=torch.int32)
ragged.segment_sums(torch.randn(1053), torch.nn.functional.pad(lengths.cumsum(0), (1, 0)))
ragged.sorted_segment_sums(torch.randn(1053), torch.nn.functional.pad(lengths.flip(0).cumsum(0), (1, 0)))
for function in (ragged.prefix_sums, ragged.queued_prefix_sums):
    function(torch.randn(18, 2, 100), lengths[-18:])
ragged.even_prefix_sums(torch.randn(18, 2, 100), lengths[:18])

products.linear(half(80, 272), half(40, 272))
products.few_rows(half(5, 144), half(144, 40))
products.widened(half(70, 16), half(16, 40))
products.exponential_product(half(16, 16), half(16, 16))

for name in [
    "zeroed",
    "zeroed_like",
    "padded",
    "cloned",
    "cloned_then_overwritten",
    "waiting",
    "timed",
    "by_peak",
    "by_reported_peak",
]:
    getattr(wrappers, name)(torch.randn(3, 20))
for function in (wrappers.packed, wrappers.packed_for_a_fixed_stride):
    function(torch.randn(3, 50)[:, :20])

for function in (layouts.projected, layouts.projected_and_decayed):
    function(half(20, 48), half(40, 48))
layouts.projected_into(half(20, 48), half(40, 48), half(20, 40))
layouts.transposed_into(torch.randn(20, 3), torch.randn(3, 20))
layouts.projected_from_columns(half(48, 20), half(48, 40))
for function in (layouts.told_its_strides, layouts.across_rows):
    function(torch.randn(20, 3))
for function in (layouts.each_step, layouts.with_a_decaying_weight, layouts.with_the_copy_as_scratch):
    function(half(3, 5, 24), half(24, 5))
layouts.step_after_step(half(5, 24), half(5, 12), half(5, 12))
layouts.into_the_callers_buffer(half(3, 5, 24), half(24, 5), half(5, 24))
layouts.with_its_own_result(half(3, 5, 24))
layouts.with_a_weight_for_each_step(half(3, 5, 24), half(3, 24, 5))

fusions.quantized(half(70, 16), half(16, 40), half(40), 9 * torch.rand(40))
fusions.with_its_input(half(70, 16), half(16, 40), half(70), half(70, 40), 0.5)
fusions.normalised(half(70, 16), half(16, 40))
fusions.trained_bias(half(5, 24), half(24))
for function in (fusions.scaled_from, fusions.scaled_in_place, fusions.half_squared):
    function(half(5, 24), half(5, 24), 0.5)
fusions.against_a_row(half(5, 24), half(5, 24))
fusions.halved_if_large(half(5, 24))
fusions.unclamped(half(5, 24))
fusions.added_then_normed(half(5, 24), half(5, 24), half(24))
fusions.added_and_returned(half(5, 24), half(5, 24))
for function in (fusions.gated_then_normed, fusions.gated_and_kept, fusions.gated_then_flipped):
    function(half(5, 24), half(24))
fusions.each_layer(half(3, 5, 24), half(3, 24))
fusions.layer_after_layer(half(5, 24), half(3, 24))

# Add new calls last, so that those above keep their random values.
headers.whole_rows(half(3, 66))
signs.total_and_signs(torch.randn(512))
signs.total_alone(torch.randn(512))
attention.causal_attention(half(75, 16), half(75, 16), half(75, 16))
attention.window_gradient(half(75, 16), half(75, 16), half(75, 16), 20)
attention.padded_projection(half(2, 44, 16), half(16, 16), torch.tensor([44, 9], dtype=torch.int32))
products.short_and_wide(half(5, 240), half(240, 72))
attention.decode(torch.randn(2, 8), *(torch.randn(2, 140, 8) for _ in "kv"), torch.tensor([140, 9], dtype=torch.int32))
attention.shared_decode(half(6, 16), half(2, 70, 16), half(2, 70, 16))
for length in (5, 11, 23):
    varying.negated(torch.randn(9 * length))
    varying.unrolled_total(torch.randn(length))
