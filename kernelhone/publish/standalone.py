"""A script that makes a site's captured calls on random values, for a reader who lacks the workload."""

import math
import re
from pathlib import PurePosixPath

from kernelhone.domain import SEGMENTS, Option, TensorDomain
from kernelhone.evidence import Capture, Site, TensorSpec
from kernelhone.publish.templates import render

_DRAWS = {
    "any": "torch.randn({shape})",
    "positive": "torch.rand({shape}) + 0.5",
    "negative": "-torch.rand({shape}) - 0.5",
    "unit": "torch.rand({shape})",
    "probabilities": "torch.randn({shape}).softmax(-1)",
    "log_probabilities": "torch.randn({shape}).log_softmax(-1)",
    "unit_norm": "torch.nn.functional.normalize(torch.randn({shape}), dim=-1)",
    "sorted": "torch.randn({shape}).sort().values",
    "data": "torch.randint(128, {shape})",
    "flags": "torch.randint(2, {shape})",
}


def _segments(spec: TensorSpec, kind: str, total: int) -> str:
    """Describes segments of about equal length that add up to `total`."""
    count = spec.elements - 1 if kind == "offsets" else spec.elements
    offsets = f"(torch.arange({count + 1}) * {total} // {count})"
    return offsets + {"offsets": "", "counts": ".diff()", "starts": "[:-1]", "ends": "[1:]"}[kind]


def _values(spec: TensorSpec, domain: TensorDomain) -> str | None:
    """An expression for values in the tensor's domain, or None if too little is known of that."""
    shape, bound = tuple(spec.shape), math.prod(domain.bound)
    if draw := _DRAWS.get(domain.kind):
        return draw.format(shape=shape)
    if domain.kind == "lengths" and domain.longest:
        return f"torch.randint({domain.longest // 2 + 1}, {domain.longest + 1}, {shape})"
    if domain.kind in ("fixed", "lengths") or not domain.bound:
        return None
    if domain.kind in SEGMENTS:
        return _segments(spec, domain.kind, bound)
    indices = f"torch.randint({bound}, {shape})"
    if domain.distinct == "everywhere" and spec.elements <= bound:
        indices = f"torch.randperm({bound})[:{spec.elements}].view({shape})"
    elif domain.distinct == "rows" and shape[-1] <= bound:
        indices = f"torch.rand({(*shape[:-1], bound)}).argsort()[..., :{shape[-1]}]"
    return f"{indices}.sort().values" if domain.is_sorted else indices


def _tensor(spec: TensorSpec, domain: TensorDomain) -> str | None:
    if not (values := _values(spec, domain)):
        return None
    call = f"tensor({values}, torch.{spec.dtype}, {tuple(spec.strides)})"
    return f"{call}.requires_grad_()" if domain.requires_grad else call


def _option(value: Option) -> str:
    is_dtype = isinstance(value, str) and re.fullmatch(r"torch\.\w+", value)
    return str(value) if is_dtype else repr(value)


def _argument(name: str, leaves: dict[str, str | None]) -> str | None:
    """An expression for a tensor, a plain value or a sequence of those. Any other argument has none."""
    if name in leaves:
        return leaves[name]
    indices = {int(found[1]) for leaf in leaves if (found := re.match(rf"{re.escape(name)}\[(\d+)\]", leaf))}
    items = [_argument(f"{name}[{index}]", leaves) for index in range(max(indices, default=0) + 1)] if indices else []
    return f"({', '.join(map(str, items))},)" if items and all(items) else None


def _arguments(site: Site, capture: Capture) -> list[str] | None:
    if capture.restored_globals or len(capture.domains) != len(capture.tensors):
        return None
    leaves: dict[str, str | None] = {name: _option(value) for name, value in capture.options.items()}
    leaves |= dict.fromkeys([*capture.members, *capture.undescribed])
    leaves |= {
        domain.name: _tensor(spec, domain) for spec, domain in zip(capture.tensors, capture.domains, strict=True)
    }
    names = dict.fromkeys([*site.parameters, *(re.split(r"[.\[]", leaf)[0] for leaf in leaves)])
    arguments = {name: _argument(name, leaves) for name in names}
    if not all(value and name.isidentifier() for name, value in arguments.items()):
        return None
    return [str(value) if name in site.parameters else f"{name}={value}" for name, value in arguments.items()]


def script(modules: dict[str, str], sites: list[Site]) -> str:
    """The script's source, or "" if a site cannot be imported, or takes an object that cannot be written out.

    `modules` gives the name by which the workload imported each file.
    """
    folders, imports, calls = set(), set(), []
    for site in sites:
        module = modules.get(site.root.file, "__main__")
        if site.kind == "launch" or module == "__main__" or not all(map(str.isidentifier, module.split("."))):
            return ""
        path = PurePosixPath(site.root.file.removesuffix("/__init__.py"))
        folders.add("/".join(path.parts[: -len(module.split("."))]))
        imports.add(f"from {module} import {site.root.name.partition('.')[0]}")
        function = f"{site.root.name}.apply" if site.kind == "autograd" else site.root.name
        calls += [(function, _arguments(site, capture)) for capture in site.captures]
    if not calls or any(arguments is None for _, arguments in calls):
        return ""
    domains = [domain for site in sites for capture in site.captures for domain in capture.domains]
    return render(
        "standalone.py.j2",
        folders=[repr(folder) for folder in sorted(folders - {""})],
        imports=sorted(imports),
        calls=calls,
        goes_backward=any(domain.requires_grad for domain in domains),
    )
