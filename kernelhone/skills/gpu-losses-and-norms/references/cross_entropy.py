"""Mean cross-entropy and its gradient, in one kernel.

Eager PyTorch writes the log-probabilities, fills a gradient for them, and reads both again. Why this is fast:

- The gradient is `softmax - one_hot`, which needs only the row's log-sum-exp. One loop finds that with a running
  maximum and a rescaled sum, and a second writes the gradient. No other tensor of the logits' size exists.
- The second loop runs backwards, so it starts with the tiles that are most likely to be still in L2.
- A program is 32 warps wide, so few rows are in flight at once, and more of each stays in L2.
- The target's logit is one scalar load, and not a comparison and a sum over every tile.
- An ignored row is never read. The count of the other rows stays on the GPU, so the host does not wait for it.

In an `autograd.Function`, multiplying this gradient by the incoming one costs another pass. Unless the caller lets the
logits be overwritten or the loss is known to be the last operation, save the log-sum-exp and run the second loop as
the backward kernel, with the incoming gradient folded into `share`.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _cross_entropy_kernel(
    logits_ptr, targets_ptr, count_ptr, losses_ptr, grad_ptr, classes, row_stride, ignore_index, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * row_stride
    grad_ptr += row * classes
    target = tl.load(targets_ptr + row)
    tiles = tl.cdiv(classes, BLOCK)
    if target == ignore_index:
        tl.store(losses_ptr + row, 0.0)
        for tile in range(tiles):
            columns = tile * BLOCK + tl.arange(0, BLOCK)
            tl.store(grad_ptr + columns, 0.0, mask=columns < classes)
        return

    # The lowest finite value, since with -inf a first tile of masked logits would give -inf - -inf.
    peak = tl.full((), -3.4028234e38, tl.float32)
    total = tl.zeros((), tl.float32)
    for tile in range(tiles):
        columns = tile * BLOCK + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + columns, mask=columns < classes, other=float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak), 0)
        peak = new_peak
    # The peak is subtracted first: added to a large peak, the logarithm would lose its low bits.
    tl.store(losses_ptr + row, peak - tl.load(logits_ptr + target).to(tl.float32) + tl.log(total))

    share = 1 / tl.load(count_ptr).to(tl.float32)
    weight = share / total
    for tile in range(tiles):
        columns = (tiles - 1 - tile) * BLOCK + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + columns, mask=columns < classes, other=0.0, eviction_policy="evict_first")
        grad = tl.exp(logits.to(tl.float32) - peak) * weight - tl.where(columns == target.to(tl.int32), share, 0.0)
        tl.store(grad_ptr + columns, grad, mask=columns < classes, eviction_policy="evict_first")


def cross_entropy(
    logits: torch.Tensor, targets: torch.Tensor, ignore_index: int = -100
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the mean loss in fp32, and its gradient. `logits` is `[rows, classes]`, with a last stride of 1."""
    rows, classes = logits.shape
    count = (targets != ignore_index).sum()
    losses = logits.new_empty(rows, dtype=torch.float32)
    grad = logits.new_empty((rows, classes))
    block = min(16384, triton.next_power_of_2(classes))
    _cross_entropy_kernel[(rows,)](
        logits, targets.contiguous(), count, losses, grad, classes, logits.stride(0), ignore_index,
        BLOCK=block, num_warps=max(1, block // 512),
    )  # fmt: skip
    return losses.sum() / count, grad
