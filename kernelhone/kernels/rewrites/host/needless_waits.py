"""Removes a `torch.cuda.synchronize()` where the stream's own order is enough."""

import ast
import functools
import re

from kernelhone.errors import require
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, viable
from kernelhone.kernels.rewrites.host_rewrite import HostRewrite

NAME = "needless-waits"
# What a wait could be for: clocks, other streams, devices and processes, memory that the host reads, and errors.
_REASONS = re.compile(r"time|perf_counter|event|stream|graph|dist\b|peer|pin|non_blocking|data_ptr|memory|try:", re.I)


class NeedlessWaits(HostRewrite):
    name = NAME

    def __init__(self, site_view: SiteView, instance: LaunchInstance, statement: ast.stmt) -> None:
        super().__init__(site_view, instance, statement)
        require(not _REASONS.search(ast.unparse(self.call_site.function)), "the wait may have a reason")

    @property
    def key(self) -> str:
        return f"{NAME} at line {self.statement.lineno} in {self.call_site.function.name}"

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        branches = [node for node in ast.walk(self.call_site.function) if isinstance(node, ast.If) and not node.orelse]
        guards = [
            branch for branch in branches if branch.body == [self.statement] and self.call_site.can_repeat(branch.test)
        ]
        patch.call_site.remove(guards[0] if guards else self.statement)

    def title(self, config: Config) -> str:
        return "do not wait for the device"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="The host waits until the GPU is idle, and the GPU then waits for the host's next launch.",
            preconditions=["The function uses one stream and no clock, and the host reads no device memory"],
            changed_relation="Ordering: the stream alone orders the work.",
            predicted_evidence=[self.expects("launches", "==")],
            new_cost="A kernel's error shows at a later call.",
        )


def find(site_view: SiteView) -> Findings:
    waits = {
        node: instance
        for instance in site_view.instances
        for node in ast.walk(instance.call_site.function)
        if isinstance(node, ast.Expr) and re.fullmatch(r"torch\.cuda\.synchronize\(.*\)", ast.unparse(node))
    }
    return viable(*(functools.partial(NeedlessWaits, site_view, instance, wait) for wait, instance in waits.items()))
