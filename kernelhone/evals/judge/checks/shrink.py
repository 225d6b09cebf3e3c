"""Shrinks a failing probe, and writes it so that another run can repeat it."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from kernelhone import cancel
from kernelhone.domain import TensorDomain
from kernelhone.errors import InputError, SandboxError
from kernelhone.evals.judge.checks.checker import Checker, ProbeFailure
from kernelhone.evidence import Capture, Probe, Site, TensorSpec
from kernelhone.kernels.measure.input_generation import Sizes
from kernelhone.kernels.profiling.capturing import MAX_CAPTURES
from kernelhone.records import Counterexample

_MAX_TRIES = 24
_USUAL_S = 10


def _without(table: dict[Any, Any], key: Any) -> dict[Any, Any]:
    return {other: value for other, value in table.items() if other != key}


def _simpler(failure: ProbeFailure) -> Iterator[Probe]:
    """Yields simpler probes: first with one departure from the capture undone, then with one size made smaller."""
    if not failure.capture.domains:
        # One of the workload's other calls is only ever replayed as it was.
        return
    probe, plain = failure.probe, Probe(capture=failure.probe.capture)
    for name, value in probe:
        if isinstance(value, dict) and name != "dtypes":
            yield from (probe.model_copy(update={name: _without(value, key)}) for key in value if name != "sizes")
        elif name not in ("values", "seed", "only") and value != getattr(plain, name):
            yield probe.model_copy(update={name: getattr(plain, name)})
    for size, now in probe.sizes.items():
        if now > size:
            yield probe.model_copy(update={"sizes": _without(probe.sizes, size)})
    sizes = Sizes(failure.capture)
    for size in dict.fromkeys(sizes.outer + sizes.inner):
        now = probe.sizes.get(size, size)
        for new in dict.fromkeys(
            smaller_size for smaller_size in (1, 2, 3, now // 8, now // 2 | 1) if 0 < smaller_size < now
        ):
            yield probe.model_copy(update={"sizes": probe.sizes | {size: new}})


def shrink(checker: Checker, failure: ProbeFailure) -> ProbeFailure:
    """The simplest failure that a bounded number of tries finds, starting from this one."""
    tried: list[Probe] = []
    run = checker.case.candidate_version.runner.run
    with cancel.optional(_USUAL_S), contextlib.suppress(SandboxError):
        while not failure.cost_a_worker and len(tried) < _MAX_TRIES:
            if (probe := next((simpler for simpler in _simpler(failure) if simpler not in tried), None)) is None:
                break
            tried.append(probe)
            failure = checker.check(failure.site, probe, run, judges_precision=False) or failure
    return failure


def _rank(site: Site, capture: Capture) -> int:
    """A capture's id is not the same in the next run, but its rank is. Other calls follow, by their numbers."""
    return site.captures.index(capture) if capture in site.captures else MAX_CAPTURES + capture.number


def _as_probed(capture: Capture, probe: Probe, index: int) -> TensorSpec:
    """One of the capture's tensors, with the shape and the dtype that the probe gives it."""
    tensor, domain = capture.tensors[index], capture.domains[index] if capture.domains else TensorDomain(name="")
    extra, shape = int(domain.kind == "offsets"), []
    for axis, size in enumerate(size - extra for size in tensor.shape):
        changes = probe.axes in ("all", "inner" if axis == len(tensor.shape) - 1 else "outer")
        with_its_equals = probe.sizes.get(size, size) if changes else size
        shape.append(probe.dimensions.get(f"{domain.name}.shape[{axis}]", with_its_equals) + extra)
    if index in probe.new_axes:
        shape.insert(*probe.new_axes[index])
    return tensor.model_copy(update={"shape": shape, "dtype": probe.dtypes.get(index, tensor.dtype)})


def describe(failure: ProbeFailure) -> Counterexample:
    probe, site = failure.probe, failure.site
    tensors = [str(_as_probed(failure.capture, probe, index)) for index in range(len(failure.capture.tensors))]
    fields = {"site": site.id, "call": _rank(site, failure.capture)}
    fields |= probe.model_dump(mode="json", exclude_defaults=True, exclude={"capture"})
    departures = probe.model_copy(update={"sizes": {}}).describe(failure.capture.domains)
    return Counterexample(
        inputs=f"{site.root.name}({', '.join(tensors)}) with {departures}",
        fault=failure.fault,
        probe=json.dumps(fields, separators=(",", ":")),
    )


def read_probe(text: str) -> tuple[str, int, Probe]:
    """Parses `--probe` into the site's id, the rank of its capture, and a probe that names no capture yet."""
    try:
        fields: dict[str, Any] = json.loads(text)
        return str(fields.pop("site")), int(fields.pop("call")), Probe(capture="", **fields)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, ValidationError):
        raise InputError(
            f"--probe `{text}` is not a probe", "Copy it whole from the failure that it repeats."
        ) from None


def find_probe(text: str, sites: list[Site]) -> tuple[Site, Probe]:
    site_id, rank, probe = read_probe(text)
    for site in (site for site in sites if site.id == site_id):
        for capture in (*site.captures, *site.other_calls):
            if _rank(site, capture) == rank:
                return site, probe.model_copy(update={"capture": capture.id})
    raise InputError(f"--probe names call {rank} of {site_id}, which this workload and patch do not reach")
