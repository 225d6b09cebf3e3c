"""The default proposer: the rewrites that the loaded skills call for, tuned by measurement. It needs no API key."""

import itertools
from collections.abc import Callable, Iterable

from kernelhone import cancel
from kernelhone.agent.proposers.base import Proposal, ProposalContext
from kernelhone.agent.proposers.rules.choosing import by_possible_saving, leaders, possible_saving_us
from kernelhone.agent.proposers.rules.combining import combined
from kernelhone.agent.proposers.rules.history import History
from kernelhone.agent.proposers.rules.record import record_of
from kernelhone.agent.proposers.rules.timing_cache import TimingCache, save_variants
from kernelhone.agent.proposers.site_access import SiteTester
from kernelhone.errors import SandboxError
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.rewrites.change import Change, Config
from kernelhone.kernels.rewrites.fusion.base import Fusion
from kernelhone.kernels.rewrites.table import REWRITES
from kernelhone.kernels.tuning.evaluate import Variant
from kernelhone.kernels.tuning.guard_selection import Tuned
from kernelhone.ledger import OUT_OF_TIME, Skip
from kernelhone.records import Origin

NAME = "built-in"


class BuiltinProposer:
    def __init__(self, log: Callable[[str], None], uses_tuning_cache: bool = True) -> None:
        self._log, self._uses_tuning_cache = log, uses_tuning_cache
        self._timings = TimingCache()

    def propose(self, context: ProposalContext) -> Proposal | Skip:
        site, can_time = context.site_view.site, context.profile.device.can_time
        if site.kind == "launch":
            return Skip(site=site.id, why=site.caveat)
        history = History(site.id, context.candidates, context.skips)
        fitting = [] if history.was_skipped(None) else self._fitting_rewrites(context)
        rewrites = list(filter(history.is_open, fitting))
        if proposal := _first_seed(
            history, ((rewrite, rewrite.seeds) for rewrite in rewrites if rewrite.skips_the_tuner)
        ):
            return proposal
        rewrites = [rewrite for rewrite in rewrites if not rewrite.skips_the_tuner]
        if rewrites and can_time:
            self._log(f"tuning {site.root.name}: {', '.join(dict.fromkeys(rewrite.name for rewrite in rewrites))}")
            return self._search(context.tester, history, rewrites)
        if proposal := _guess(history, rewrites):
            return proposal
        if not (fitting or context.candidates or context.skips):
            return Skip(site=site.id, why="no built-in rewrite fits it")
        why = "every rewrite that fits was tried" if can_time else "the other rewrites need timing"
        return Skip(site=site.id, why=why)

    def _fitting_rewrites(self, context: ProposalContext) -> list[Change]:
        rewrites = []
        for name in dict.fromkeys(name for skill in context.skills for name in skill.rewrites):
            try:
                rewrites += REWRITES[name](context.site_view)
            except Exception as error:  # Source that one rewrite cannot read should not cost the site its others.
                self._log(f"  the rewrite `{name}` failed on this source, and is left out: {error!r}")
        return [rewrite for rewrite in rewrites if rewrite.keeps_bits or context.site_view.policy != "exact"]

    def _search(self, tester: SiteTester, history: History, rewrites: list[Change]) -> Proposal | Skip:
        tried: dict[Change, list[Variant[Change]]] = {}
        variants: list[Variant[Change]] = []
        try:
            # The smaller kernels get their turn once the larger gain has been judged.
            for group in by_possible_saving(rewrites):
                saved_us = max((variant.saved_us for variant in variants), default=0)
                due = [rewrite for rewrite in group if 2 * possible_saving_us(rewrite) > saved_us]
                new = {rewrite: self._timings.recall(rewrite, history, self._uses_tuning_cache) for rewrite in due}
                tried |= new
                variants += tester.search(new, history.rules_out) if new else []
        except SandboxError as error:
            return history.skip(None, f"tuning failed: {error}")
        if self._uses_tuning_cache:
            save_variants(tried)
        variants.sort(key=lambda variant: -variant.saved_us)
        if not (leading := leaders(variants, tester.whole_us)):
            if spilling := _first_seed(
                history, [(rewrite, rewrite.seeds) for rewrite in _judged_despite_spills(tried)]
            ):
                return spilling
            if tester.out_of_time():
                return history.skip(None, OUT_OF_TIME).model_copy(update={"ran_out_of_time": True})
            return history.skip(None, _summary(variants, sum(map(len, tried.values()))))

        def guarded(rewrite: Change) -> Proposal | Skip:
            own = [variant for variant in variants if variant.rewrite is rewrite]
            tuned = tester.choose_guard(own, history.lost_on(rewrite))
            return history.skip(rewrite, tuned) if isinstance(tuned, str) else _proposal(rewrite, tuned)

        best, *others = leading
        proposal = guarded(best)
        for other in others if history.may_combine else ():
            with cancel.optional():
                if isinstance(proposal, Proposal) and isinstance(further := guarded(other), Proposal):
                    proposal = combined(best.site_view.code, proposal, further) or proposal
        return proposal


def _judged_despite_spills(tried: dict[Change, list[Variant[Change]]]) -> list[Change]:
    """The rewrites that had every variant dropped before it was timed, and that go to the judge all the same."""
    return [
        rewrite
        for rewrite, variants in tried.items()
        if rewrite.is_judged_if_it_spills and variants and not any(variant.times_us for variant in variants)
    ]


def _guess(history: History, rewrites: list[Change]) -> Proposal | None:
    """Proposes a rewrite that the generated code alone calls for, on a machine that cannot time anything."""
    # A second change in one function would be a guess built on a guess.
    changed = {win.origin.function for win in history.wins}
    evident = [rewrite for rewrite in rewrites if rewrite.function not in changed]
    # Structural rewrites come first, since they change which launch options are best.
    evident.sort(key=lambda rewrite: (bool(rewrite.current), not rewrite.is_judged_if_it_spills))
    return _first_seed(history, ((rewrite, rewrite.evident_seeds()) for rewrite in evident))


def _first_seed(history: History, offers: Iterable[tuple[Change, list[Config]]]) -> Proposal | None:
    """Proposes the first seed config that earlier attempts do not rule out, without timing it."""
    for rewrite, offered in offers:
        if seeds := [seed for seed in offered if not history.rules_out(rewrite, seed)]:
            return _proposal(rewrite, Tuned(seeds[0], Guard(), speedup=None, variants_timed=0))
    return None


def _summary(variants: list[Variant[Change]], count: int) -> str:
    """Describes a search that found nothing. A reader expects a fusion to win, so each fusion's figure is given too."""
    if not variants:
        return f"none of {count} variants compiled, ran and gave the same results without new spills"
    best_by_rewrite: dict[Change, Variant[Change]] = {}
    for variant in sorted(variants, key=lambda variant: -variant.speedup):
        best_by_rewrite.setdefault(variant.rewrite, variant)
    best, *others = best_by_rewrite.values()
    listed = [(f"the best of {count} variants", best)]
    listed += [("a fusion", variant) for variant in others if isinstance(variant.rewrite, Fusion)]
    return "; ".join(
        f"{label} gives {variant.speedup:.3f}×: {_title(variant.rewrite, variant.config)}" for label, variant in listed
    )


def _proposal(rewrite: Change, tuned: Tuned) -> Proposal:
    function = rewrite.site_view.site.root.name if rewrite.replaces_the_site else rewrite.function
    origin = Origin(proposer=NAME, move=rewrite.key, choice=tuned.config, function=function)
    sources = rewrite.edit(tuned.config, tuned.guard)
    return Proposal(_title(rewrite, tuned.config), origin, record_of(rewrite, tuned), sources)


def _title(rewrite: Change, config: Config) -> str:
    """The rewrite's title, with enough added to tell its launch from the site's other launches."""
    code, launches = rewrite.site_view.code, itertools.chain(*rewrite.site_view.launches.values())
    callers = {launch.caller for launch in launches if launch.caller}
    if rewrite.replaces_the_site or len(callers) <= 1:
        return rewrite.title(config)
    functions = [code[caller.file].symbol_at(caller.line).rpartition(".")[2] for caller in callers]
    has_other_launches = functions.count(rewrite.function) > len(rewrite.launches)
    return f"{rewrite.title(config)} in {rewrite.launch.kernel.name if has_other_launches else rewrite.function}"
