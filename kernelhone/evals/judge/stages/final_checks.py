"""The checks that cost too much for every candidate. They run once on the accumulated patch, before gate 6."""

import contextlib
import shlex
from collections.abc import Callable, Iterator

from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.checks import patched_command, sanitizer
from kernelhone.evidence import Profile
from kernelhone.kernels.measure.worker_pool import WorkerPool
from kernelhone.ledger import Sources
from kernelhone.records import Candidate, GateResult
from kernelhone.sandbox.requests import Executor


@contextlib.contextmanager
def command_started(
    workers: WorkerPool, profile: Profile, wins: list[Candidate], accumulated: Sources
) -> Iterator[Callable[[], GateResult | None]]:
    """Yields the check of the user's command with the accumulated patch, unless the correctness gate has made it."""
    if all(map(patched_command.is_users_diff, wins)):
        yield lambda: None
        return
    site_ids = list(dict.fromkeys(site_id for win in wins for site_id in win.checked_sites))
    # Together the wins are held to the run's policy, whatever one of their records promises.
    whole = wins[-1].model_copy(update={"checked_sites": site_ids, "record": None, "unchecked": []})
    executor = workers.executor
    case = GateInput(whole, accumulated, {}, executor.base, profile, executor.settings, workers, shrinks=False)
    with patched_command.started(case) as check:
        yield check
    for win in wins:
        win.unchecked += whole.unchecked


def sanitize(workers: WorkerPool, profile: Profile, wins: list[Candidate], accumulated: Sources) -> GateResult | None:
    """Rejects the accumulated patch if compute-sanitizer finds a fault in the sites that the wins changed."""
    findings = [sanitizer.Finding(unchecked="compute-sanitizer: there is no GPU")]
    if profile.device.can_time:
        sites = [site for site in profile.sites if any(site.id in win.checked_sites for win in wins)]
        names = {kernel.name for site in sites for kernel in site.kernels}
        names |= {symbol.name for win in wins for symbol in win.symbols}
        findings = sanitizer.check(
            workers, accumulated, sanitizer.calls_for(workers, sites), sorted(filter(str.isidentifier, names))
        )
    for win in wins:
        win.unchecked += [finding.unchecked for finding in findings if finding.unchecked]
    faults = (
        GateResult(verdict="rejected", gate="correctness", reason=finding.fault)
        for finding in findings
        if finding.fault
    )
    return next(faults, None)


def run_tests(executor: Executor, command: str, accumulated: Sources) -> GateResult | None:
    """Runs the user's test command with the accumulated patch. If it fails, it runs without the patch too."""
    words = shlex.split(command)
    if not (outcome := executor.check(words, accumulated)).failure:
        return None
    if executor.check(words, {}).failure:
        hint = "; it ran isolated, and may need --network, --readable or --writable" if outcome.isolated else ""
        reason = f"`{command}` fails without the change too{hint}"
        return GateResult(verdict="inconclusive", gate="correctness", reason=reason)
    last_line = outcome.output_tail.rpartition("\n")[2]
    return GateResult(
        verdict="rejected", gate="correctness", reason=f"with it, `{command}` fails: {last_line or outcome.failure}"
    )
