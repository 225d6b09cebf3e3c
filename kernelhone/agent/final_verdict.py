"""Takes a run's wins, and then its best offer, through the final checks and the end-to-end gate."""

from kernelhone import cancel
from kernelhone.agent import offers
from kernelhone.agent.context import Context
from kernelhone.evals.judge import gates
from kernelhone.evals.judge.stages.end_to_end import Confirmation, host_is_slower
from kernelhone.ledger import Run, Sources
from kernelhone.records import Candidate, GateResult


def judge_wins(context: Context) -> None:
    """Gives all the wins one verdict. While they fail a final check together, the latest is rejected by itself."""
    if not (wins := [candidate for candidate in context.ledger.candidates() if candidate.is_win]):
        return
    # A run that was stopped in the loop below has stored the result with some of its wins.
    result = next((win.ruling for win in wins if win.ruling), None)
    result = result or _result(context, wins, context.ledger.accumulated(), context.run)
    if result and (result.gate, result.verdict) == ("correctness", "rejected") and wins[1:] and not wins[0].ruling:
        _withdraw(context, wins[-1], result)
        judge_wins(context)
        return
    for win in wins:
        gates.settle(win, result or (gates.UNMEASURED if context.run.timed else gates.UNTIMED))
        context.ledger.save(win)


def _withdraw(context: Context, win: Candidate, result: GateResult) -> None:
    """Takes the latest win out of the accumulated patch. No other is built on it."""
    win.passed = win.passed[: win.passed.index("correctness")]
    gates.settle(win, result.model_copy(update={"reason": f"together with the earlier changes, {result.reason}"}))
    context.ledger.save(win)
    context.log(f"candidate {win.number} is withdrawn: {result.reason}")


def judge_best_offer(context: Context) -> None:
    """Times the best offer on top of the wins that it was built on. It stays on offer unless that speaks against it."""
    candidate = offers.best(context.profile, context.ledger.candidates())
    if not (candidate and candidate.offer) or candidate.offer.end_to_end:
        return
    gates.reopen(candidate)
    run = context.run
    if run.kind != "verify":
        # The run's own pairs are those of its wins.
        run = run.model_copy(update={"pairs": [], "end_to_end": None})
        context.log(f"candidate {candidate.number} is the best offer")
    result = _result(context, [candidate], context.ledger.as_judged(candidate), run)
    if result and candidate.left_for_later:
        gates.offer(candidate, caveat=result.reason)
    elif result and result.verdict != "accepted":
        gates.settle(candidate, result)
    else:
        candidate.offer.end_to_end = run.end_to_end
        gates.offer(candidate)
    context.ledger.save(candidate)


def _result(context: Context, candidates: list[Candidate], sources: Sources, run: Run) -> GateResult | None:
    """The result of the candidates' patch, or None if it passes the final checks and cannot be timed."""
    result = None
    with context.time_plan().concluding():
        # Pairs are timed only after the final checks have passed.
        if not run.pairs:
            test = run.settings.test
            result = gates.run_final_checks(candidates, sources, context.workers, context.profile, test, context.log)
        # The workers hold device memory that the workload needs.
        context.workers.close()
        if result is None and context.is_timed:
            for candidate in candidates:
                context.ledger.save(candidate)
            result = _time_command(context, candidates, sources, run)
    context.check_storage(result.reason if result else "")
    context.save()
    return result


def _time_command(context: Context, candidates: list[Candidate], sources: Sources, run: Run) -> GateResult:
    context.log(f"timing end to end: {context.profile.clock.description}")
    base, waits_for_host = context.workspaces.base, host_is_slower(context.profile, candidates)
    confirmation = Confirmation(context.executor, base, run, context.profile, sources, waits_for_host)
    confirmation.counts_compilation = any(candidate.removes_recompiles for candidate in candidates)
    try:
        result = confirmation.rule(context.left_s, context.save, context.log)
    except cancel.OutOfTime:
        return gates.leave_timing_for_later(candidates)
    if all(candidate.is_win for candidate in candidates):
        run.ran_out_of_time = confirmation.ran_out_of_time
    return result
