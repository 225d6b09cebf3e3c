"""The base class of the rewrites. An object is one rewrite of one launch, with the numbers left to the tuner."""

import ast
import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import sympy

from kernelhone.errors import DeclinedError, require
from kernelhone.evidence import Launch, Probe
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.printing import printed
from kernelhone.kernels.analysis.switches import is_unchanged_by_default
from kernelhone.kernels.constants.places import OPTIONS
from kernelhone.kernels.launch.gpu_test import gpu_test
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.overrides import anchor
from kernelhone.kernels.launch.patch_builder import NOT_COMPILING, PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.change import Change, Config, Findings, nearest, viable
from kernelhone.kernels.source.ast_builders import expression
from kernelhone.kernels.source.module import parse
from kernelhone.ledger import Sources
from kernelhone.records import Condition


class Rewrite(Change):
    """One rewrite of one launch.

    A subclass checks its preconditions in `__init__`, with `require`, and makes its edits in `apply`.
    """

    # If other callers must keep the old kernel, the edits go into a copy whose name ends in this.
    suffix = ""
    # Whether the guard chooses between a new launch and the old one, and not between arguments of one launch.
    has_own_launch = False
    # Whether its first seed is worth proposing where nothing can be timed.
    is_evident = False
    # Whether it only drops work that no GPU or shape could gain from, and so needs no guard unless it is seen to lose.
    never_loses = False

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        self.instance, self.instances, self.call_site = instance, [instance], instance.call_site
        super().__init__(site_view, instance.launch, self.call_site.whole_kernel, self.call_site.function.name)
        self.language = self.call_site.kernel.language
        # Host code that must hold at the launch for the rewrite to be valid.
        self.conditions: list[str] = []

    @property
    def flow(self) -> Flow:
        return self.instance.flow

    @property
    def launches(self) -> list[Launch]:
        return [instance.launch for instance in self.instances]

    @property
    def captured_launches(self) -> list[Launch]:
        """Every launch that its launch statement made, in all the captures."""
        return [launch for own in self.site_view.launches.values() for launch in own if self.call_site.covers(launch)]

    def evident_seeds(self) -> list[Config]:
        return self.seeds if self.is_evident else []

    def require_flags(self, flags: list[str]) -> None:
        """Adds the flags to the guard, so that it admits only launches that compile the same branches."""
        require(
            all(self.call_site.can_repeat(expression(flag)) for flag in flags),
            "the host cannot test the kernel's flags",
        )
        self.conditions += flags

    def vary_warps(self, elements: float | None = None) -> None:
        """Lets the tuner choose `num_warps`, since the best number changes with the kernel's structure.

        Given the `elements` of a tile, the seeds aim at 16 bytes for each thread.
        """
        if not self.call_site.takes_options:
            return
        self.search_space["num_warps"] = self.possible_warps
        ideal = self.compiled.num_warps if elements is None else elements / self.warp_elements
        self.seeds = [seed | {"num_warps": nearest(self.search_space["num_warps"], ideal)} for seed in self.seeds]

    def vary_stages(self) -> None:
        """Lets the tuner choose `num_stages`, where the change lets the compiler pipeline a matmul's operands."""
        if self.call_site.kernel.has_dot and "num_warps" in self.search_space:
            self.search_space["num_stages"] = [2, 3, 4]
            self.seeds = [seed | {"num_stages": 3} for seed in self.seeds]

    def guard_terms(self, launches: list[Launch]) -> dict[str, int] | None:
        """The host expressions that a guard could test, with their values in a call that made these launches.

        The result is None if that call never reaches the rewritten launch.
        """
        launch = next((launch for launch in launches if self.call_site.covers(launch)), None)
        return self.call_site.guard_terms(launch, self.anchor(), self.changed_variables()) if launch else None

    def is_reached(self, launches: list[Launch]) -> bool:
        return self.guard_terms(launches) is not None

    def terms_at(self, probe: Probe, launches: list[Launch], config: Config) -> dict[str, int] | None:
        return self.guard_terms(launches)

    def anchor(self) -> ast.stmt:
        """The earliest statement at which the guard is tested."""
        return anchor(self.call_site, list(self.search_space))

    def changed_variables(self) -> set[str]:
        return {
            given.id for name in self.search_space if isinstance(given := self.call_site.arguments.get(name), ast.Name)
        }

    def needs_a_guard(self, config: Config) -> bool:
        return not self.never_loses

    def full_guard(self, guard: Guard) -> Guard:
        is_this_kernel = [NOT_COMPILING, self.call_site.identity] if self.call_site.identity else []
        conditions = [*is_this_kernel, *guard.conditions, *self.conditions]
        if self.site_view.device.generation and (guard.bounds or not self.never_loses):
            conditions.append(gpu_test(self.site_view.device))
        return Guard(
            guard.bounds,
            tuple(condition for condition in dict.fromkeys(conditions) if condition not in self.call_site.established),
        )

    def edit(self, config: Config, guard: Guard) -> Sources:
        guard = self.full_guard(guard)
        return self._edit(config, guard, self.suffix if self.needs_a_copy(guard) else "")

    def _edit(self, config: Config, guard: Guard, suffix: str) -> Sources:
        patch = PatchBuilder(self.call_site, guard, suffix, self.has_own_launch)
        self.apply(config, patch)
        self._set_options(config, patch)
        return patch.finish(self.site_view.device)

    def needs_a_copy(self, guard: Guard) -> bool:
        """Whether the edits must go into a copy of the kernel. The judge cannot check a caller outside the site."""
        return bool(self.call_site.other_users - self.site_view.reach) and not self._spares_other_callers

    @functools.cached_property
    def _spares_other_callers(self) -> bool:
        """Whether an edit in place lies wholly behind new constants, whose defaults give the old kernel."""
        kernel = self.call_site.kernel
        try:
            edited = self._edit(self.seeds[0], self.full_guard(Guard()), "").get(kernel.symbol.file)
        except DeclinedError:
            return False
        return bool(edited and is_unchanged_by_default(kernel.node, parse(edited).definition(kernel.symbol.name)))

    def _set_options(self, config: Config, patch: PatchBuilder) -> None:
        give = patch.give if self.has_own_launch else patch.overrides.set
        for option in OPTIONS:
            if config.get(option, now := getattr(self.compiled, option)) != now:
                give(option, str(config[option]))

    def new_warps(self, config: Config) -> bool:
        return config.get("num_warps", self.compiled.num_warps) != self.compiled.num_warps

    def warps_title(self, config: Config) -> str:
        return f", num_warps={config['num_warps']}" if self.new_warps(config) else ""

    def host_argument(self, parameter: str) -> str:
        """The host's code for one of the kernel's arguments.

        It declines if evaluating that twice could have an effect.
        """
        if (found := self.call_site.arguments.get(parameter)) is None or not self.call_site.can_repeat(found):
            raise DeclinedError(f"the host does not spell out `{parameter}`")
        return ast.unparse(found)

    def host_size(self, size: str) -> str:
        """The host's code for a tile's side, which is a number or a parameter."""
        return size if size.isdigit() else self.host_argument(size)

    def on_host(self, formula: sympy.Expr) -> str:
        """The host's code for a formula in the kernel's parameters."""
        parameters = self.call_site.kernel.parameters
        cdiv = "triton.cdiv" if "triton" in self.site_view.code[self.call_site.file].imports else ""
        return printed(
            self.flow,
            formula,
            lambda symbol: self.host_argument(symbol.name) if symbol.name in parameters else "",
            cdiv,
        )

    @abstractmethod
    def apply(self, config: Config, patch: PatchBuilder) -> None:
        """Makes the rewrite's edits to the kernel and to its call site."""

    def expects(self, metric: Any, relation: Any, value: float = 1, of_baseline: bool = True) -> Condition:
        condition = super().expects(metric, relation, value, of_baseline)
        # A copy of the kernel has another name.
        is_copied = self.suffix and self.needs_a_copy(self.full_guard(Guard()))
        return condition.model_copy(update={"kernel": None}) if is_copied else condition


def at_each_instance(site_view: SiteView, kind: Callable[[SiteView, LaunchInstance], Rewrite]) -> Findings:
    """Tries one kind of rewrite at each of the site's launch statements."""
    return viable(*(functools.partial(kind, site_view, instance) for instance in site_view.instances))
