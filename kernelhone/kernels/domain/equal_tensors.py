"""Sets apart tensors that the workload passed under two names, or with the same integers.

An edit that takes one for the other, such as the queries' offsets for the keys', shows on no other probe.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kernelhone.domain import SEGMENTS, GivenTensor, Pattern
from kernelhone.evidence import Capture, Probe

_MAX_ALIASES = 2
_PATTERNS: dict[str, list[Pattern]] = {
    "flags": ["shuffled"],
    "indices": ["shuffled"],
    "permutation": ["shuffled"],
    "lengths": ["shorter"],
    **{kind: ["uneven", "empty"] for kind in SEGMENTS},
}


class SetApart(NamedTuple):
    """Two names, and probes that set them apart. An edit needs them to be equal if it differs on all of these."""

    names: tuple[str, str]
    probes: list[Probe]


def _with_a_copy(capture: Capture, base: Probe, index: int, name: str) -> Probe:
    """The probe in which that expression reaches a tensor of its own."""
    domain, spec = capture.domains[index], capture.tensors[index]
    copy = GivenTensor(**domain.model_dump() | {"name": name}, shape=spec.shape, dtype=spec.dtype, copies=index)
    axes = {f"{name}.shape[{axis}]": f"{domain.name}.shape[{axis}]" for axis in range(len(spec.shape))}
    dimensions = {own: base.dimensions[other] for own, other in axes.items() if other in base.dimensions}
    return base.changed(given=[copy], dimensions=dimensions)


def separate_data(capture: Capture, base: Probe) -> Iterator[Probe]:
    """Where one tensor of data is passed twice, as in self-attention, the second gets values of its own."""
    for index, domain in enumerate(capture.domains):
        if domain.kind not in {*_PATTERNS, "fixed"}:
            yield from (_with_a_copy(capture, base, index, name) for name in domain.aliases[:_MAX_ALIASES])


def _pairs(capture: Capture, base: Probe, index: int, pattern: Pattern) -> Iterator[SetApart]:
    """The tensor with each that it equals, and a probe in which each of the two departs from the other."""
    domain, new_index = capture.domains[index], len(capture.tensors)
    for alias in domain.aliases[:_MAX_ALIASES]:
        copies = (_with_a_copy(capture, base, index, name) for name in (domain.name, alias))
        yield SetApart((domain.name, alias), [copy.changed(patterns={new_index: pattern}) for copy in copies])
    alike = [other for other in domain.equals if capture.domains[other].kind == domain.kind]
    # Other integers are changed one tensor at a time in any case.
    for other in alike[:_MAX_ALIASES] if domain.kind in ("lengths", *SEGMENTS) else ():
        probes = [base.changed(patterns={number: pattern}) for number in (other, index)]
        yield SetApart((capture.domains[other].name, domain.name), probes)


def separate_integers(capture: Capture, base: Probe) -> Iterator[SetApart]:
    """Nothing shows whether the callers must keep such integers equal, so these probes may be outside the domain."""
    for index, domain in enumerate(capture.domains):
        for pair in (
            pair for pattern in _PATTERNS.get(domain.kind, []) for pair in _pairs(capture, base, index, pattern)
        ):
            # One of two lengths may have to stay the smaller, so a difference in one direction shows nothing.
            yield from [pair] if domain.kind == "lengths" else (SetApart(pair.names, [probe]) for probe in pair.probes)
