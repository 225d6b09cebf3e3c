"""The base class of rewrites that save a tensor operation on the host. Nothing is tuned, so they hold on every GPU."""

import ast
from collections.abc import Iterator

from kernelhone.errors import require
from kernelhone.evidence import Launch
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.launch.tensor_uses import ALLOCATORS
from kernelhone.kernels.rewrites.base import Rewrite
from kernelhone.kernels.rewrites.change import Config
from kernelhone.kernels.source.module import last_name


class HostRewrite(Rewrite):
    edits_only_the_host = True

    def __init__(self, site_view: SiteView, instance: LaunchInstance, statement: ast.stmt) -> None:
        super().__init__(site_view, instance)
        require(not self.call_site.may_run_others, "the launch may run another kernel")
        self.statement = statement

    @property
    def key(self) -> str:
        return f"`{ast.unparse(self.statement)}`: {super().key}"

    def guard_terms(self, launches: list[Launch]) -> dict[str, int] | None:
        return {} if any(map(self.call_site.covers, launches)) else None

    def needs_a_guard(self, config: Config) -> bool:
        return False

    def full_guard(self, guard: Guard) -> Guard:
        return Guard(
            {},
            tuple(
                condition for condition in dict.fromkeys(self.conditions) if condition not in self.call_site.established
            ),
        )


def made_for_launches(
    site_view: SiteView, *functions: str
) -> Iterator[tuple[LaunchInstance, ast.Assign, str, ast.Call]]:
    """Yields each launch argument that a call of one of `functions` makes, if the launch always follows it."""
    for instance in site_view.instances:
        call_site = instance.call_site
        for name in dict.fromkeys(
            argument.id for argument in call_site.arguments.values() if isinstance(argument, ast.Name)
        ):
            match call_site.definition(name):
                case ast.Assign([ast.Name()], ast.Call(ast.Attribute(owner, called)) as call) as made:
                    # A new buffer that is made contiguous is still that buffer, or a copy with the same contents.
                    if called == "contiguous" and isinstance(owner, ast.Call) and last_name(owner) in ALLOCATORS:
                        call = owner
                    if last_name(call) in functions and call_site.always_follows(made):
                        yield instance, made, name, call
