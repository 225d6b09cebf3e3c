import pytest
import torch

from kernelhone.domain import TensorDomain
from kernelhone.sandbox.worker.replay.integers import Integers
from kernelhone.sandbox.worker.replay.perturb import UndefinedProbeError, redraw
from kernelhone.sandbox.worker.replay.predictions import confident_logits, confident_states


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def is_confident(logits, targets):
    doubt = 1 - logits.double().softmax(-1).gather(-1, targets[..., None])
    return bool(((doubt > 1e-4) & (doubt < 0.06)).all())


@pytest.mark.parametrize("spread", [0.01, 1, 30])
def test_confident_logits_leave_a_little_doubt_whatever_their_spread(spread):
    targets = torch.tensor([0, 999, 5, 5, 17])
    assert is_confident(confident_logits(normal(5, 1000).half() * spread, targets), targets)


def test_confident_logits_take_padding_and_a_last_position_with_no_target():
    logits = confident_logits(normal(2, 4, 30), torch.tensor([[-100, 3, 29], [1, 2, 30]]))
    assert logits.isfinite().all() and is_confident(logits[0, 1:3], torch.tensor([3, 29]))


def test_targets_that_do_not_fit_the_logits_make_no_probe():
    with pytest.raises(UndefinedProbeError):
        confident_logits(normal(2, 4, 30), torch.tensor([1, 2, 3]))


def test_confident_states_predict_their_targets_through_the_weight():
    weight, targets = normal(500, 128) / 50, torch.tensor([0, 499, 5, 17])
    assert is_confident(confident_states(normal(4, 128), weight, targets) @ weight.T, targets)


def test_repeated_indices_do_not_start_with_padding():
    domain = TensorDomain(name="ids", kind="indices", bound=[9], special=[-1], may_repeat=True).model_dump()
    captured = torch.tensor([-1, -1, 4, 8, 2, 4])
    built = Integers(captured, domain, [6], 9, "repeated", seed=0).build("lopsided")
    assert built[1] == -1 and built[0] >= 0 and (built == built[0]).sum() > 1
    assert captured[0] == -1


def test_permutation_can_be_cut_to_a_part_that_did_not_hold_zero():
    domain = TensorDomain(name="pages", kind="permutation", bound=[8], distinct="everywhere").model_dump()
    built = Integers(torch.tensor([[5, 2, 7, 0], [3, 6, 1, 4]]), domain, [2, 1], 2, None, seed=0).build("fresh")
    assert sorted(built.flatten().tolist()) == [0, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_mask_of_the_lowest_value_stays_a_mask(dtype):
    mask = torch.full((8, 8), torch.finfo(dtype).min, dtype=dtype).triu(1)
    drawn = redraw(mask, "fresh", 0)
    assert torch.equal(drawn[mask < 0], mask[mask < 0]) and drawn[mask == 0].abs().max() < 10
