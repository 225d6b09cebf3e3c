"""The nodes of the graph. Each saves its result before it returns, and does nothing twice after a resume."""

import contextlib
from collections.abc import Iterator

from kernelhone import atomic, cancel
from kernelhone.agent import captures, compile_offer, final_verdict, memory, offers, working_tree
from kernelhone.agent.context import Context
from kernelhone.agent.proposers.base import Proposal
from kernelhone.agent.proposers.rules.timing_cache import save_baseline_times
from kernelhone.agent.ranking import open_sites, reason_to_skip
from kernelhone.agent.skill_signals import read_signals
from kernelhone.agent.tune_candidate import CandidateTuner
from kernelhone.agent.verify_command import reproduction
from kernelhone.errors import InputError, SandboxError
from kernelhone.evals.judge import gates
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.probing.site_domain import unknown_sites
from kernelhone.evals.judge.stages.scope import edited_symbols
from kernelhone.evidence import Profile, Site
from kernelhone.kernels import kernelbench
from kernelhone.kernels.measure.worker_pool import WorkerPool
from kernelhone.kernels.profiling.profiler import profile_workload
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.ledger import OUT_OF_TIME, SkillLoad, Skip, Sources
from kernelhone.manifest import Manifest
from kernelhone.records import Candidate, Gate, Origin, Verdict
from kernelhone.sandbox.repo import packages, patches
from kernelhone.skills.loader import triggered

_UNPROFILED = f"{OUT_OF_TIME} while the workload was being profiled, which takes two runs of it"


def _profiled(context: Context) -> tuple[Profile, WorkerPool]:
    run, base = context.run, Codebase(context.workspaces.base)
    after = Codebase(context.workspaces.base, context.ledger.sources(run.offered))
    edited = edited_symbols(base, after, list(run.offered))

    def should_capture(site: Site) -> bool:
        if run.kind != "verify":
            return run.timed
        reached = base.reach(site.entries) | after.reach(site.entries)
        return bool(reached & edited) if edited else any(symbol.file in run.offered for symbol in reached)

    with cancel.within(context.left_s()):
        return profile_workload(context.executor, base, run, edited, should_capture, context.log)


def repair_captures(context: Context) -> None:
    """Runs the workload again if the captures of a resumed run are damaged."""
    known, folder = context.run.profile, context.ledger.captures
    if not (known and any(site.captures for site in known.sites)) or captures.are_intact(folder):
        return
    fault = "are damaged or cannot be verified" if folder.exists() else "were not kept"
    context.log(f"the captures {fault}, so they are made again")
    try:
        fresh, workers = _profiled(context)
    except cancel.OutOfTime:
        raise InputError(_UNPROFILED, f"Nothing is lost. Go on with: {context.run.how_to_go_on}") from None
    workers.close()
    context.check_storage()
    captures.restore_ids(folder, known, fresh)


def profile(context: Context) -> None:
    run = context.run
    if not run.profile:
        _make_profile(context)
    # The search begins by loading skills, and a run that was stopped before that may have sites left to time.
    if run.profile and run.kind == "optimize" and not run.skills:
        sites = [site for site in run.profile.sites if not (site.compiled_speedup or _reason_to_skip(context, site))]
        with context.time_plan().proposing(), contextlib.suppress(cancel.OutOfTime):
            compile_offer.time_sites(context, sites)
        context.save()


def _make_profile(context: Context) -> None:
    run = context.run
    try:
        found, context.open_workers = (context.given_profile, None) if context.given_profile else _profiled(context)
    except cancel.OutOfTime:
        # These two kinds of run have no verdict in which to say so.
        if run.kind == "profile" or run.receives:
            raise InputError(_UNPROFILED, "Give a larger --budget, or a shorter command.") from None
        return
    context.check_storage()
    Manifest(context.ledger.captures).record()
    run.profile = found
    for name in unknown_sites(run.settings, found):
        context.log(f"the setting `domain` is ignored for `{name}`, which is no site of this workload")
    context.begin_search()
    if run.kind == "optimize":
        reasons = {site.id: _reason_to_skip(context, site) for site in found.sites}
        run.passes = [Skip(site=site_id, why=why) for site_id, why in reasons.items() if why]
    context.save()


def _reason_to_skip(context: Context, site: Site) -> str:
    run = context.run
    if run.only not in (None, site.root):
        return "this search is of another site"
    return reason_to_skip(site, context.profile, is_named=bool(run.settings.site or run.only))


def pending(context: Context) -> int | None:
    """The number of the candidate that was being judged when the run stopped, if there is one."""
    return next((candidate.number for candidate in context.ledger.candidates()[-1:] if candidate.is_pending), None)


def has_begun_final_verdict(context: Context) -> bool:
    """Whether the wins have begun to be judged together. A later win would get a verdict that was not about it."""
    return bool(context.run.pairs) or any(
        candidate.is_win and candidate.ruling for candidate in context.ledger.candidates()
    )


def receive(context: Context) -> int:
    """Enters the patch that was offered to `verify` as the run's only candidate."""
    if not context.ledger.candidates():
        sources = context.ledger.sources(context.run.offered)
        origin, title = Origin(proposer="patch", move="patch"), "the offered patch"
        if context.run.against:
            title = f"the working tree against {context.run.against[:8]}"
            if context.run.profile:
                sources = working_tree.loaded(sources, context.workspaces.base, context.profile, context.log)
        enter(context, None, Proposal(title, origin, context.run.offered_record, sources))
    return 1


def pick_site(context: Context) -> str | None:
    with context.time_plan().proposing(), contextlib.suppress(cancel.OutOfTime):
        context.workers.release()
    candidates, model = context.ledger.candidates(), context.proposer.model
    site_ids = [site.id for site in open_sites(context.profile, candidates, context.run.passes)]
    for skip in context.run.passes:
        # The conversations that time has ended stay open, for `resume`.
        if model and not (skip.move or skip.ran_out_of_time):
            model.abandon(skip.site, skip.why)
    while site_ids and not context.search_is_over():
        if site_id := context.proposer.choose(site_ids, candidates):
            return site_id
    has_time = context.time_plan().can_judge_another
    return next((site_id for site_id in site_ids if has_time and model and model.has_unsubmitted(site_id)), None)


def load_skills(context: Context, site_id: str) -> list[str]:
    tried = [candidate for candidate in context.ledger.candidates() if candidate.site == site_id]
    try:
        with context.time_plan().proposing():
            signals = read_signals(context.site_view(site_id), context.profile, context.run.settings.policy, tried)
    except cancel.OutOfTime:
        return []
    except SandboxError as error:
        context.check_storage(str(error))
        context.run.passes.append(Skip(site=site_id, why=f"it cannot be replayed: {error}"))
        context.save()
        return []
    loaded = triggered(context.all_skills, signals)
    known = {load.skill for load in context.run.skills if load.site == site_id}
    context.run.skills += [
        SkillLoad(site=site_id, skill=skill.name, why=why) for skill, why in loaded if skill.name not in known
    ]
    context.save()
    return [skill.name for skill, _ in loaded]


def propose(context: Context, site_id: str, skill_names: list[str]) -> int | None:
    """Asks the proposer for one attempt, and returns the number of the new candidate if there is one."""
    if number := pending(context):
        return number
    try:
        with context.time_plan().proposing():
            outcome = context.proposer.propose(context.proposal_context(site_id, skill_names))
    except cancel.OutOfTime:
        outcome = Skip(site=site_id, why=OUT_OF_TIME, ran_out_of_time=True)
    except SandboxError as error:
        outcome = Skip(site=site_id, why=f"it cannot be replayed: {error}")
    if outcome is None:
        return None
    if isinstance(outcome, Proposal):
        return enter(context, site_id, outcome)
    context.check_storage(outcome.why)
    context.run.passes.append(outcome)
    context.save()
    if outcome.move:
        context.log(f"  passed over: {outcome.why}")
    return None


def enter(context: Context, site_id: str | None, proposal: Proposal) -> int:
    """Stores a proposal in the ledger as the next candidate, and returns its number."""
    ledger, request, record = context.ledger, context.run.wish, proposal.record
    if record:
        invariants = list(dict.fromkeys(record.preserved_invariants + request.invariants))
        record = record.model_copy(update={"status": "proposed", "preserved_invariants": invariants})
    candidate = Candidate(
        number=max((other.number for other in ledger.candidates()), default=0) + 1,
        site=site_id,
        title=proposal.title,
        origin=proposal.origin,
        record=record,
        diff=_diff(context, proposal.sources),
        files=ledger.store(proposal.sources),
        draft=ledger.store(proposal.draft),
        required=request.conditions,
    )
    ledger.save(candidate)
    context.log(f"candidate {candidate.number}: {candidate.title}")
    return candidate.number


def _diff(context: Context, sources: Sources) -> str:
    before = context.workspaces.read(list(sources)) | context.ledger.accumulated()
    context.check_storage()
    return patches.diff(before, sources).decode(errors="replace")


def tune(context: Context, number: int) -> None:
    ledger, candidate = context.ledger, context.ledger.candidate(number)
    if candidate.tuning or candidate.ruling or not (candidate.draft and context.profile.device.can_time):
        return
    context.log("  tuning it")
    case = context.gate_input(candidate)
    tuner = CandidateTuner(case, context.search_is_over, context.run.screening)
    try:
        with context.time_plan().tuning():
            tuned, candidate.tuning = tuner.tune(ledger.sources(candidate.draft))
    except cancel.OutOfTime:
        tuned, candidate.tuning = {}, f"none, since {OUT_OF_TIME}"
    context.check_storage(candidate.tuning)
    sources = {file: text for file, text in (case.edited | tuned).items() if text != case.before.content(file)}
    if sources and sources != case.edited:
        # The judge has not seen these files, so it starts again.
        candidate.files, candidate.diff, candidate.passed = ledger.store(sources), _diff(context, sources), []
    ledger.save(candidate)
    context.save()


def judge(context: Context, number: int, until: Gate) -> bool:
    """Takes the candidate through the gates up to `until`, and returns whether it has passed them all."""
    case = context.gate_input(context.ledger.candidate(number))
    with context.time_plan().judging():
        return gates.run_gates(case, until, around=lambda gate: _logged_and_saved(context, case, gate))


@contextlib.contextmanager
def _logged_and_saved(context: Context, case: GateInput, gate: Gate) -> Iterator[None]:
    """Announces a slow gate before it runs, and stores and logs the result of any gate afterwards."""
    candidate = case.candidate
    if gate == "correctness":
        context.log("  checking it")
    elif gate == "time_alone" and context.is_timed:
        context.log("  timing it")
    yield
    context.check_storage(candidate.ruling.reason if candidate.ruling else "")
    if gate == "time_alone" and context.run.settings.tuning_cache and not case.accumulated:
        save_baseline_times(candidate, case.sites, case.before, context.profile.device)
    if candidate.counterexample:
        candidate.counterexample.command = reproduction(context, candidate, candidate.counterexample.probe)
    if candidate.offer:
        offers.keep(context, candidate)
    context.ledger.save(candidate)
    context.save()
    if candidate.ruling:
        context.log(f"  {candidate.ruling.verdict}: {candidate.ruling.reason}")
    elif candidate.is_win:
        speedup = f", and {candidate.alone.ratio:.2f}× in its microbenchmark" if candidate.alone else ""
        context.log(f"  correct{speedup}")


def time_end_to_end(context: Context) -> None:
    """Gives all the wins one verdict, and the best offer its figure, from the timing of the user's command."""
    if context.run.profile:
        final_verdict.judge_wins(context)
        final_verdict.judge_best_offer(context)
        compile_offer.offer(context)
    elif context.run.kind == "verify":
        candidate = context.ledger.candidate(receive(context))
        gates.settle(candidate, gates.leave_for_later([candidate], "scope", ["every gate"]))
        context.ledger.save(candidate)
    context.close()


def deliver(context: Context) -> None:
    """Sets the run's verdict, and writes the patch if that is accepted or unmeasured."""
    run, ledger = context.run, context.ledger
    run.verdict, run.reason, was_cut_short = _verdict(context, candidates := ledger.candidates())
    run.ran_out_of_time |= was_cut_short
    if run.ran_out_of_time:
        run.reason += f"; go on with `{run.how_to_go_on}`" if run.can_go_on else "; a larger `--budget` may settle it"
    accumulated = ledger.accumulated()
    if run.settings.memory and run.kind == "optimize" and run.profile:
        memory.keep_lessons(ledger, run, Codebase(context.workspaces.base))
    run.base = ledger.store(base := context.workspaces.read(list(accumulated)))
    if accumulated and run.verdict in ("accepted", "unmeasured"):
        sites = [
            context.profile.site(site)
            for candidate in candidates
            if candidate.is_win
            for site in candidate.checked_sites
        ]
        roots = [symbol for site in sites for symbol in site.symbols]
        run.footprint = Codebase(context.workspaces.base).footprint(roots, accumulated)
        context.check_storage()
        files = {ledger.patch: patches.diff(base, accumulated)}
        if run.is_problem:
            files[ledger.model_new] = accumulated[kernelbench.MODULE]
        atomic.write_all(files)
        packages.write_parts(ledger.patch, run, base, accumulated)
        if copied := [run.packages[name] for name in run.copied_packages(accumulated)]:
            packages.write_patched(context.workspaces.base, copied, accumulated, ledger.patched_packages)
    context.save()


def _verdict(context: Context, candidates: list[Candidate]) -> tuple[Verdict, str, bool]:
    """The run's verdict, the reason for it, and whether the budget ran out before it was settled."""
    if not context.run.profile:
        return "inconclusive", f"{_UNPROFILED}, so nothing was checked", True
    for candidate in candidates:
        if candidate.ruling and (candidate.is_win or context.run.kind == "verify"):
            return candidate.ruling.verdict, candidate.ruling.reason, bool(candidate.left_for_later)
    cut_short = next((candidate for candidate in candidates[-1:] if candidate.left_for_later), None)
    if (nearest := offers.best(context.profile, candidates) or cut_short) and nearest.ruling:
        what = "is offered" if nearest.offer else "was being judged"
        reason = f"no change was accepted, and candidate {nearest.number} {what}: {nearest.ruling.reason}"
        return "inconclusive", reason, bool(nearest.left_for_later) or _search_is_unfinished(context, candidates)
    return *_without_a_win(context, candidates), _search_is_unfinished(context, candidates)


def _search_is_unfinished(context: Context, candidates: list[Candidate]) -> bool:
    run = context.run
    is_open = any(skip.ran_out_of_time for skip in run.passes) or open_sites(context.profile, candidates, run.passes)
    return bool(is_open) and run.kind == "optimize" and not run.receives


def _without_a_win(context: Context, candidates: list[Candidate]) -> tuple[Verdict, str]:
    if context.run.compile_offer:
        return "inconclusive", f"no change was accepted, and {context.run.compile_offer}"
    unfinished = _search_is_unfinished(context, candidates)
    reason = "the budget ran out before a change was found" if unfinished else "nothing worth changing was found"
    if not context.profile.device.can_time:
        return "unmeasured", f"{reason}; there is no GPU here, so nothing was timed"
    all_rejected = candidates and all(
        candidate.ruling and candidate.ruling.verdict == "rejected" for candidate in candidates
    )
    return "rejected" if all_rejected else "inconclusive", reason
