import torch

from kernelhone.sandbox.worker.record import traits
from kernelhone.sandbox.worker.record.other_calls import MAX_SIGNATURES, Chooser
from kernelhone.sandbox.worker.runtime.pytree import leaves


def kept(calls):
    """The numbers of the calls that are chosen."""
    chooser, numbers = Chooser(1 << 20), []
    for number, arguments in enumerate(calls):
        named = dict(leaves(arguments, "args"))
        tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
        found = [*traits.of_arguments(named), *traits.of_values(tensors)]
        if chooser.room_bytes(number, traits.signature(named), found) > 0:
            chooser.charge(0)
            numbers.append(number)
    return numbers


def test_new_kind_of_call_is_kept_after_any_number_of_lengths():
    lengths = [(torch.ones(length), None) for length in range(1, 1001)]
    late = [(torch.ones(9).half(), None), (torch.ones(9), "sum"), (torch.tensor([1, torch.nan]), None)]
    numbers = kept(lengths + late)
    assert numbers[-3:] == [1000, 1001, 1002]
    assert len(numbers) < 2 * MAX_SIGNATURES


def test_padding_duplicates_and_empty_sequences_are_kept_inside_objects():
    values = [[1, 2, 3], [1, 3, 2], [1, -1, 3], [3, 1, 3], [1, 1, 3]]
    assert kept([({"ids": torch.tensor(ids)},) for ids in values]) == [0, 2, 3, 4]


def test_list_that_grows_with_every_call_does_not_make_every_call_new():
    assert len(kept([([7] * length,) for length in range(300)])) < 2 * MAX_SIGNATURES
