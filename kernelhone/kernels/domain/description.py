"""Puts a site's input domain into words, for its reports."""

from kernelhone.domain import TensorDomain
from kernelhone.evidence import Capture, Probe
from kernelhone.kernels.domain.inference import Domain

_KINDS = {
    "any": "any values",
    "positive": "positive values",
    "negative": "negative values",
    "unit": "values from 0 to 1",
    "probabilities": "rows of probabilities",
    "log_probabilities": "rows of log-probabilities",
    "unit_norm": "rows of unit norm",
    "sorted": "sorted rows",
    "data": "integers in the captured range",
    "permutation": "a permutation",
    "counts": "the lengths of segments",
    "offsets": "the offsets of segments",
    "starts": "the starts of segments",
    "ends": "the ends of segments",
    "fixed": "the captured values",
}


def describe_tensor(tensor: TensorDomain) -> list[str]:
    parts = [_KINDS.get(tensor.kind, tensor.kind)]
    if tensor.bound:
        parts[0] += f" within {'×'.join(map(str, tensor.bound))}"
    if tensor.kind == "indices":
        parts.append("may repeat" if tensor.may_repeat else "distinct")
    return [*parts, *(f"may hold {value}" for value in tensor.special)]


def _passed(name: str, probe: Probe) -> str:
    return str(probe.given[0]).partition("=")[2] if probe.given else repr(probe.arguments[name])


def describe(capture: Capture, domain: Domain) -> dict[str, str]:
    """What each argument may be, and then the sizes and the dtypes."""
    parts = {tensor.name: describe_tensor(tensor) for tensor in capture.domains}
    for label, indices in (("may hold -inf", domain.maskable), ("may hold NaN", domain.takes_nan)):
        for index in indices:
            parts[capture.domains[index].name].append(label)
    for name, probes in (domain.options | {name: probes[:1] for name, probes in domain.guesses.items()}).items():
        parts.setdefault(name, [repr(capture.options.get(name))]).extend(_passed(name, probe) for probe in probes)
    found = {name: ", ".join(words) for name, words in parts.items()}
    if domain.dimensions:
        found["Sizes that vary"] = "; ".join(map(str, domain.dimensions))
    if domain.dtypes:
        found["Other dtypes"] = ", ".join(domain.dtypes)
    return found
