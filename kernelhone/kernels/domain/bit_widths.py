"""Finds the arguments that follow from a number of bits, such as a mask or the count of values in a word."""

import itertools

from kernelhone.evidence import Capture, Probe

_WORD_BITS = (8, 16, 32, 64)


def _derived(bits: int) -> list[float]:
    """The mask, the number of levels, and the count of values in a word of each size."""
    return [2**bits - 1, 2**bits, *(word / bits for word in _WORD_BITS)] if 0 < bits <= max(_WORD_BITS) else []


def moved_apart(capture: Capture, probe: Probe) -> tuple[str, str] | None:
    """A number of bits and an argument that fits it in the captured call, but not in the probe."""
    captured = {name: value for name, value in capture.options.items() if type(value) is int}
    probed = {name: probe.sizes.get(value, value) for name, value in captured.items()}
    probed |= {name: value for name, value in (probe.dimensions | probe.arguments).items() if type(value) is int}
    for bits, other in itertools.permutations(captured, 2):
        pairs = itertools.zip_longest(_derived(captured[bits]), _derived(probed[bits]))
        if "bit" in bits.lower() and any(old == captured[other] and new != probed[other] for old, new in pairs):
            return bits, other
    return None
