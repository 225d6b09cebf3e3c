"""Allocates poisoned memory between guard bands, so that both missing and out-of-bounds writes show."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

GUARD_BYTES = 1 << 14
ZEROS = -1
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_PIECE_BYTES = 1 << 26
_IDLE_BYTES = 1 << 30
_MAX_COPIED_BYTES = 1 << 26
_empty = torch.empty
_arena: Arena | None = None


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    new_bands, theirs = raw_bytes(left), raw_bytes(right)
    if new_bands.numel() <= _PIECE_BYTES:
        return torch.equal(new_bands, theirs)
    # Comparing takes a byte of device memory for each byte compared.
    pieces = zip(new_bands.split(_PIECE_BYTES), theirs.split(_PIECE_BYTES), strict=True)
    return new_bands.numel() == theirs.numel() and all(torch.equal(*piece) for piece in pieces)


def host_bytes(tensor: torch.Tensor) -> bytearray:
    source = raw_bytes(tensor)
    content = bytearray(source.numel())
    if content:
        torch.frombuffer(content, dtype=torch.uint8).copy_(source)
    return content


def view_of(buffer: torch.Tensor, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    """A tensor on the buffer's storage that autograd does not know as a view. `offset` counts from the buffer."""
    start = int(buffer.storage_offset()) * buffer.element_size() // dtype.itemsize + offset
    return _empty(0, dtype=dtype, device=buffer.device).set_(buffer.untyped_storage(), start, shape, strides)


def poison_value(dtype: torch.dtype, poison: int) -> float:
    """Poison 0 and poison 1 differ, so two runs of a baseline show which results came from poison."""
    if poison == ZEROS:
        return 0
    if dtype == torch.bool:
        return 1 - poison
    return (float("nan"), 96.0)[poison] if dtype.is_floating_point or dtype.is_complex else (0x5A, 0x25)[poison]


class _GuardedCopy:
    """A copy of a storage in a buffer that has guard bands."""

    def __init__(self, storage: torch.UntypedStorage, buffer: torch.Tensor) -> None:
        self._original = _empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._before = self._original.clone()
        self.copy = view_of(buffer, torch.uint8, 0, self._original.shape, (1,)).copy_(self._original)

    def write_back(self) -> None:
        """Copies back only the changed bytes. A kernel may also have written the original, through a pointer table."""
        torch.where(self.copy != self._before, self.copy, self._original, out=self._original)


class Arena:
    """Allocates one call's tensors. If `banded` is off, each allocation has its exact size, as a sanitizer needs.

    The band after each input has `input_band_bytes`. A wide one keeps a kernel that is given too small a tensor from
    leaving the process's memory.
    """

    def __init__(self, poison: int, banded: bool = True, input_band_bytes: int = GUARD_BYTES) -> None:
        self.poison, self._banded, self._input_band_bytes = poison, banded, input_band_bytes
        # Only the interpreter can show these two.
        self.band_was_read = self.saw_race = False
        # The addresses that a buffer's two bands cover, by the address of each buffer in use.
        self._band_ranges: dict[int, list[range]] = {}
        self._bands: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._gaps: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def allocate(
        self, elements: int, dtype: torch.dtype, device: Any, fill: float | None = None, after_bytes: int = GUARD_BYTES
    ) -> torch.Tensor:
        before, after = (size // dtype.itemsize if self._banded else 0 for size in (GUARD_BYTES, after_bytes))
        buffer = _empty(before + elements + after, dtype=dtype, device=device)
        buffer.fill_(poison_value(dtype, self.poison) if fill is None else fill)
        # As integers, bands of NaN compare equal.
        bands = buffer[:before].view(torch.uint8), buffer[before + elements :].view(torch.uint8)
        self._bands += [(band, band.clone()) for band in bands]
        self._band_ranges[buffer.data_ptr()] = [range(band.data_ptr(), band.data_ptr() + len(band)) for band in bands]
        return buffer[before : before + elements]

    def adopt(self, plain: torch.Tensor, keeps_values: bool) -> torch.Tensor:
        """A guarded tensor to stand in for one that the code under test has just allocated."""
        buffer = self.allocate(span(plain.shape, plain.stride()), plain.dtype, plain.device)
        guarded = view_of(buffer, plain.dtype, 0, plain.shape, plain.stride())
        if keeps_values:
            guarded.copy_(plain.detach())
        return guarded.requires_grad_(plain.requires_grad)

    def allocate_input(self, elements: int, like: torch.Tensor) -> torch.Tensor:
        # An index read from a guard band must stay in bounds, and still differ between the two poisons.
        fill = None if like.is_floating_point() else 1 - self.poison
        return self.allocate(elements, like.dtype, like.device, fill, self._input_band_bytes)

    @contextlib.contextmanager
    def guarded_copies(self, tensors: Sequence[torch.Tensor]) -> Iterator[dict[int, torch.Tensor]]:
        """Yields guarded copies, by `id`, of the tensors that have no bands. Changes are written back afterwards."""
        earlier, views = len(self._bands), {}
        copies: dict[int, _GuardedCopy] = {}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            address, size = storage.data_ptr(), storage.nbytes()
            if self._banded and 0 < size <= _MAX_COPIED_BYTES and address not in self._band_ranges:
                if address not in copies:
                    copies[address] = _GuardedCopy(
                        storage, self.allocate_input(-(-size // tensor.element_size()), tensor)
                    )
                layout = int(tensor.storage_offset()), tensor.shape, tensor.stride()
                views[id(tensor)] = view_of(copies[address].copy, tensor.dtype, *layout)
        new_bands = slice(earlier, len(self._bands))
        yield views
        # A loop may launch thousands of times, so only the bands are kept. Comparing now would wait for the device.
        self._bands[new_bands] = [(band.clone(), before) for band, before in self._bands[new_bands]]
        for guarded in copies.values():
            guarded.write_back()
            del self._band_ranges[guarded.copy.untyped_storage().data_ptr()]

    def note_read(self, addresses: tuple[int, ...]) -> None:
        bands = [band for pair in self._band_ranges.values() for band in pair]
        self.band_was_read |= any(address in band for band in bands for address in addresses)

    def watch_gaps(self, buffer: torch.Tensor, view: torch.Tensor) -> None:
        """Has `intact` also look at the elements of the buffer that lie between those of its view."""
        if view.numel() < buffer.numel():
            self._gaps.append((buffer, view, buffer.clone()))

    def intact(self) -> bool:
        for buffer, view, before in self._gaps:
            offset = int(view.storage_offset() - buffer.storage_offset())
            view_of(before, view.dtype, offset, view.shape, view.stride()).copy_(view)
            if not same_bits(buffer, before):
                return False
        # Each comparison waits for the device, so the usual bands are compared together.
        usual: dict[torch.device, list[Any]] = defaultdict(list)
        others: list[Any] = []
        for pair in self._bands:
            (usual[pair[0].device] if len(pair[0]) <= GUARD_BYTES else others).append(pair)
        others += [tuple(map(torch.cat, zip(*pairs, strict=True))) for pairs in usual.values()]
        return all(torch.equal(*pair) for pair in others)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Serves the allocations that the code under test makes inside the block."""
        global _arena
        _arena = self
        try:
            yield
        finally:
            _arena = None


def _guarded(allocate: Callable[..., torch.Tensor], keeps_values: bool) -> Callable[..., torch.Tensor]:
    @functools.wraps(allocate)
    def allocate_guarded(*args: Any, **kwargs: Any) -> torch.Tensor:
        plain = allocate(*args, **kwargs)
        is_special = plain.is_meta or plain.layout != torch.strided or "out" in kwargs or "pin_memory" in kwargs
        if _arena is None or is_special or not plain.numel():
            return plain
        return _arena.adopt(plain, keeps_values)

    return allocate_guarded


def trim() -> None:
    """Frees torch's cached GPU memory if there is much of it, since the run's other workers share the GPU."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _IDLE_BYTES:
        torch.cuda.empty_cache()


def current_arena() -> Arena | None:
    return _arena


def install() -> None:
    """Call this before the user's code is imported, since it may bind these functions by name."""
    for owner, names in (
        (torch, "empty empty_like empty_strided zeros zeros_like"),
        (torch.Tensor, "new_empty new_zeros"),
    ):
        for name in names.split():
            setattr(owner, name, _guarded(getattr(owner, name), keeps_values="zeros" in name))
