"""The order of the gates and of the final checks. Only this module sets the status of a candidate's record."""

import contextlib
from collections.abc import Callable

from kernelhone import cancel
from kernelhone.errors import CompileError, SandboxError, UncheckableError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks import torch_compile
from kernelhone.evals.judge.stages import correctness, falsifier, final_checks, mechanism, microbenchmark, scope
from kernelhone.evidence import Profile
from kernelhone.kernels.measure.worker_pool import WorkerPool
from kernelhone.ledger import OUT_OF_TIME, Sources
from kernelhone.records import Candidate, Gate, GateResult, Offer, Status, price

# A candidate meets these in this order. One that passes them all is a win.
GATES: dict[Gate, Callable[[GateInput], GateResult | None]] = {
    "scope": scope.rule,
    "falsifier": falsifier.rule,
    "correctness": correctness.rule,
    "time_alone": microbenchmark.rule,
    "mechanism": mechanism.rule,
}
_GATES_ABOUT_SPEED: tuple[Gate, ...] = ("time_alone", "mechanism")
UNMEASURED = GateResult(
    verdict="unmeasured",
    gate="time_alone",
    reason="correct under Triton's interpreter; there is no GPU here, so nothing was timed",
)
UNTIMED = GateResult(verdict="unmeasured", gate="time_alone", reason="correct, and the tests pass; tests are not timed")
_FINAL_CHECKS = "the final checks"
_END_TO_END = "the gate `end_to_end`"


def run_gates(
    case: GateInput,
    until: Gate,
    around: Callable[[Gate], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> bool:
    """Runs the gates that the candidate has not yet passed, up to and including `until`, and stops at a failure.

    Each gate runs inside `around(gate)`. Returns whether the candidate has passed every gate so far.
    """
    candidate = case.candidate
    for gate in GATES:
        if candidate.ruling:
            break
        if gate not in candidate.passed:
            with around(gate):
                run_gate(gate, case)
        if gate == until:
            break
    return candidate.ruling is None


def run_gate(gate: Gate, case: GateInput) -> None:
    """Runs one gate, and notes on the candidate that it passed or why it failed."""
    candidate = case.candidate
    if candidate.ruling or gate in candidate.passed:
        return
    failure: GateResult | None = None
    case.left_to_check.clear()
    try:
        if case.timed or gate not in _GATES_ABOUT_SPEED:
            failure = GATES[gate](case)
        # This check takes a second or two, so only a candidate that would otherwise be a win gets it.
        if failure is None and gate == list(GATES)[-1]:
            failure = torch_compile.rule(case)
    except cancel.OutOfTime:
        failure = leave_for_later([candidate], gate, [*case.left_to_check, *_gates_left(case, gate)])
    except UncheckableError as error:
        candidate.reopen_when = "a machine can make the check"
        failure = GateResult(verdict="inconclusive", gate=gate, reason=f"it could not be checked: {error}")
    except SandboxError as error:
        candidate.correct = False
        what = "does not compile" if isinstance(error, CompileError) else "fails"
        failure = GateResult(verdict="rejected", gate=gate, reason=f"it {what}: {error}")
    if failure:
        settle(candidate, failure)
        return
    candidate.passed.append(gate)
    if gate == list(GATES)[-1] and candidate.needed_max_error is not None:
        candidate.offer = Offer(
            candidate=candidate.number,
            title=candidate.title,
            max_error=candidate.needed_max_error,
            worst_error=_worst_error(candidate),
            alone=candidate.alone,
        )
        offer(candidate)


def _gates_left(case: GateInput, current: Gate) -> list[str]:
    """The gates from the current one on. That one is left out if it has named its own unfinished parts."""
    gates = list(GATES)[list(GATES).index(current) + bool(case.left_to_check) :]
    is_timed = case.timed and case.profile.device.can_time
    names = [f"the gate `{gate}`" for gate in gates if is_timed or gate != "time_alone"]
    return [*names, _FINAL_CHECKS, _END_TO_END] if is_timed else [*names, _FINAL_CHECKS]


def leave_for_later(candidates: list[Candidate], gate: Gate, left: list[str]) -> GateResult:
    """Notes on the candidates what the budget left unchecked, and returns the result that they are to get."""
    for candidate in candidates:
        _forget_what_was_left(candidate)
        candidate.left_for_later = [f"{what}: {OUT_OF_TIME}" for what in left]
        candidate.unchecked += candidate.left_for_later
        candidate.reopen_when = "there is a larger `--budget`"
    return GateResult(verdict="inconclusive", gate=gate, reason=f"{OUT_OF_TIME}, and left unchecked: {', '.join(left)}")


def _forget_what_was_left(candidate: Candidate) -> None:
    candidate.unchecked = [line for line in candidate.unchecked if line not in candidate.left_for_later]
    candidate.left_for_later = []


def reopen(candidate: Candidate) -> None:
    """Takes back a result that was given for want of time, so that the candidate goes on from the gate it was in.

    An offer stays one meanwhile.
    """
    _forget_what_was_left(candidate)
    if candidate.offer:
        return
    candidate.ruling, candidate.reopen_when = None, ""
    if "correctness" in candidate.passed and candidate.needed_max_error is None:
        candidate.correct = True
    if candidate.record:
        candidate.record.status = "proposed"


def run_final_checks(
    wins: list[Candidate],
    accumulated: Sources,
    workers: WorkerPool,
    profile: Profile,
    test_command: str | None,
    log: Callable[[str], None] = lambda _: None,
) -> GateResult | None:
    """Runs the command, compute-sanitizer and the user's tests on the accumulated patch. Returns the first failure."""
    tests = [f"`{test_command}`"] if test_command else []
    left = [_FINAL_CHECKS, *tests]
    try:
        with final_checks.command_started(workers, profile, wins, accumulated) as check_command:
            if profile.device.can_time:
                log("running compute-sanitizer")
            found = final_checks.sanitize(workers, profile, wins, accumulated)
            failure = check_command() or found
        if failure or not test_command:
            return failure
        left = tests
        # The workers hold device memory that the tests need.
        workers.close()
        log(f"running {test_command}")
        return final_checks.run_tests(workers.executor, test_command, accumulated)
    except cancel.OutOfTime:
        return leave_for_later(wins, "correctness", [*left, _END_TO_END] if profile.device.can_time else left)


def leave_timing_for_later(wins: list[Candidate]) -> GateResult:
    return leave_for_later(wins, "end_to_end", [_END_TO_END])


def offer(candidate: Candidate, caveat: str = "") -> None:
    """Gives a candidate that has an offer the result that states it."""
    candidate.reopen_when = "the policy allows its error"
    reason = f"{candidate.offer}; {caveat}" if caveat else str(candidate.offer)
    _rule(candidate, GateResult(verdict="inconclusive", gate="correctness", reason=reason))


def settle(candidate: Candidate, result: GateResult) -> None:
    """Gives the candidate its final result, which takes the place of any offer."""
    candidate.offer = None
    is_wrong = candidate.correct is False or (result.gate, result.verdict) == ("correctness", "rejected")
    if candidate.needed_max_error is not None and not is_wrong:
        also = f"it is also less precise, and {price(candidate.needed_max_error, _worst_error(candidate))}"
        result = result.model_copy(update={"reason": f"{result.reason}; {also}"})
    _rule(candidate, result)


def _worst_error(candidate: Candidate) -> float:
    assert candidate.correctness
    return candidate.correctness.worst_error


def _rule(candidate: Candidate, result: GateResult) -> None:
    """Stores the result, and gives the record the status that follows from it."""
    candidate.ruling = result
    if result.gate == "correctness":
        candidate.correct = False if result.verdict == "rejected" else None
    if result.verdict == "unmeasured":
        candidate.reopen_when = "a GPU is at hand"
    if candidate.record:
        candidate.record.status = _status(candidate, result)


def _status(candidate: Candidate, result: GateResult) -> Status:
    if result.verdict == "accepted":
        return "weakened" if candidate.refuted_predictions or candidate.has_unmeasured_prediction else "supported"
    if candidate.correct is False:
        return "rejected"
    if result.gate == "end_to_end" and not candidate.left_for_later:
        return "weakened"
    return "reopenable" if candidate.reopen_when else "rejected"
