"""Which of a site's rewrites are worth a search, and which of their variants are worth the judge's time."""

import difflib
import math

from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.rewrites.change import Change
from kernelhone.kernels.rewrites.fusion.base import Fusion
from kernelhone.kernels.rewrites.host_rewrite import HostRewrite
from kernelhone.kernels.tuning.evaluate import Variant
from kernelhone.kernels.tuning.guard_selection import MIN_SHARE, worth_judging

# A rewrite that could save this share of the site's time is searched before the others.
_LARGE_SHARE = 0.15
# Each changed line must save this share of the workload's time, so that 100 lines need 3%.
_SHARE_PER_LINE = 0.0003
_MAX_TOGETHER = 5


def _changes_one_kernel(rewrite: Change) -> bool:
    return not (rewrite.edits_only_the_host or isinstance(rewrite, Fusion))


def _are_independent(first: Change, second: Change) -> bool:
    """Whether both gains should add up: each is in another kernel, or saves another tensor operation."""
    if all(map(_changes_one_kernel, (first, second))):
        return {launch.kernel for launch in first.launches}.isdisjoint(launch.kernel for launch in second.launches)
    if isinstance(first, HostRewrite) and isinstance(second, HostRewrite):
        return first.statement is not second.statement
    return all(_changes_one_kernel(rewrite) or isinstance(rewrite, HostRewrite) for rewrite in (first, second))


def possible_saving_us(rewrite: Change) -> float:
    """All the time of the work that the rewrite changes."""
    if not (cost := rewrite.site_view.site.cost):
        return math.inf
    names = {launch.kernel.name for launch in rewrite.launches}
    # A kernel that an earlier win wrote has no figure of its own.
    if _changes_one_kernel(rewrite) and cost.kernels_us.keys() >= names:
        return sum(cost.kernels_us[name] for name in names)
    return cost.device_us


def by_possible_saving(rewrites: list[Change]) -> tuple[list[Change], list[Change]]:
    """The rewrites that could save much of the site's time, and those that could save a little."""
    cost = rewrites[0].site_view.site.cost
    shares = {rewrite: possible_saving_us(rewrite) / cost.device_us if cost else 1 for rewrite in rewrites}
    return (
        [rewrite for rewrite, share in shares.items() if share >= _LARGE_SHARE],
        [rewrite for rewrite, share in shares.items() if 2 * MIN_SHARE <= share < _LARGE_SHARE],
    )


def changed_lines(variant: Variant[Change]) -> int:
    code, count = variant.rewrite.site_view.code, 0
    for file, content in variant.rewrite.edit(variant.config, Guard()).items():
        matcher = difflib.SequenceMatcher(None, code.content(file).splitlines(), content.splitlines(), autojunk=False)
        count += sum(
            old_end - old + new_end - new for tag, old, old_end, new, new_end in matcher.get_opcodes() if tag != "equal"
        )
    return count


def _net_saving_us(variant: Variant[Change], whole_us: float | None) -> float:
    """The time that the variant saves, less what its lines would have to save."""
    return variant.saved_us - (whole_us * _SHARE_PER_LINE * changed_lines(variant) if whole_us else 0)


def leaders(variants: list[Variant[Change]], whole_us: float | None) -> list[Change]:
    """The best rewrite, and after it the best of those that are independent, to be judged along with it.

    `variants` are sorted with the fastest first. A longer patch comes first only if its lead is worth its lines.
    """
    best_of: dict[Change, Variant[Change]] = {}
    for variant in worth_judging(variants):
        best_of.setdefault(variant.rewrite, variant)
    net_us = {rewrite: _net_saving_us(variant, whole_us) for rewrite, variant in best_of.items()}
    found: list[Change] = []
    for rewrite in sorted(net_us, key=lambda rewrite: -net_us[rewrite]):
        is_worth_its_lines = net_us[rewrite] >= 0 or best_of[rewrite].wins_a_shape
        if is_worth_its_lines and all(_are_independent(rewrite, leader) for leader in found):
            found.append(rewrite)
    return found[:_MAX_TOGETHER]
