"""Calls another of the repository's algorithms on the shapes where that one is faster."""

import ast
import functools

from kernelhone.errors import require
from kernelhone.evidence import Launch, Probe, Symbol
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite
from kernelhone.kernels.rewrites.change import NO_NEW_SPILLS, Config, Findings, Reasoning, viable
from kernelhone.kernels.source.ast_builders import conjuncts, operand
from kernelhone.kernels.source.module import Function, is_text, loads, parameters
from kernelhone.kernels.source.variants import alternatives
from kernelhone.records import Condition

NAME = "dispatch"


class Dispatch(Rewrite):
    """The assertions with which the other algorithm begins are the conditions for using it."""

    name, keeps_bits, edits_only_the_host, replaces_the_site = NAME, False, True, True

    def __init__(self, site_view: SiteView, instance: LaunchInstance, alternative: Symbol) -> None:
        super().__init__(site_view, instance)
        source, site = site_view.code[alternative.file], site_view.site
        root, other = source.definition(site.root.name), source.definition(alternative.name)
        assert isinstance(root, Function) and isinstance(other, Function)
        require(
            not (root.args.vararg or root.args.kwarg or root.args.kwonlyargs),
            "the function takes more than plain parameters",
        )
        self._alternative, self._parameters = alternative.name, parameters(root)
        self._reach = site_view.code.reach([alternative])
        self._first = next(statement for statement in root.body if not is_text(statement))
        self._tensors = [name for name in self._parameters if name not in site.captures[0].scalars]
        require(
            all(len(capture.tensors) == len(self._tensors) for capture in site.captures),
            "an argument is neither a tensor nor a number",
        )
        # Algorithms differ over what an empty input means.
        self.conditions = [f"{name}.numel() > 0" for name in self._tensors]
        for statement in (statement for statement in other.body if not is_text(statement)):
            if not isinstance(statement, ast.Assert):
                break
            require(loads(statement.test) <= {*self._parameters, *source.symbols}, "an assertion cannot be repeated")
            tests = conjuncts(statement.test)
            self.conditions += [operand(test) if isinstance(test, ast.BoolOp) else ast.unparse(test) for test in tests]

    @property
    def key(self) -> str:
        return f"{NAME} to {self._alternative} in {self.site_view.site.root.name}"

    def guard_terms(self, launches: list[Launch]) -> dict[str, int] | None:
        return {}

    def terms_at(self, probe: Probe, launches: list[Launch], config: Config) -> dict[str, int] | None:
        terms: dict[str, int] = {}
        for name, tensor in zip(self._tensors, self.site_view.site.capture(probe.capture).tensors, strict=True):
            terms |= {f"{name}.shape[{axis}]": probe.sizes.get(size, size) for axis, size in enumerate(tensor.shape)}
            terms[f"{name}.element_size()"] = tensor.item_bytes * (2 if probe.widened and tensor.is_float else 1)
        return terms

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        call = f"return {self._alternative}({', '.join(self._parameters)})"
        patch.call_site.insert_before(self._first, f"if {patch.guard or True}:\n    {call}")

    def title(self, config: Config) -> str:
        return f"use {self._alternative} where it is faster"

    def _evidence(self) -> tuple[Condition, Condition]:
        """A prediction and a falsifier.

        Two algorithms may launch the same kernels and differ only in tensor operations.
        """
        launched = [{launch.kernel for launch in call} for call in self.site_view.launches.values()]
        if not (spared := set.intersection(*launched) - self._reach):
            return Condition(metric="peak_bytes", relation="!=", value=1, of_baseline=True), NO_NEW_SPILLS
        kernel = min(symbol.name for symbol in spared)
        return (
            Condition(metric="launches", relation="==", value=0, kernel=kernel),
            Condition(metric="launches", relation=">=", value=1, of_baseline=True, kernel=kernel),
        )

    def reasoning(self, config: Config) -> Reasoning:
        predicted, falsifier = self._evidence()
        return Reasoning(
            bad_relation=f"One algorithm serves every shape, though `{self._alternative}` is faster on some.",
            preconditions=["The repository lists the two as interchangeable", "The other's own assertions hold"],
            changed_relation=f"Algorithm: inside the guard, `{self._alternative}`.",
            predicted_evidence=[predicted],
            new_cost="A test of sizes in each call, and whatever memory the other algorithm takes.",
            falsifier=falsifier,
        )


def find(site_view: SiteView) -> Findings:
    root = site_view.site.root
    instances = [
        instance
        for instance in site_view.instances
        if instance.call_site.file == root.file and site_view.site.kind == "function"
    ]
    return viable(
        *(
            functools.partial(Dispatch, site_view, instance, alternative)
            for instance in instances[:1]
            for alternative in alternatives(site_view.code, root)
        )
    )
