"""`kernelhone eval kernelbench`: optimizes each problem in a folder as a user would, and scores the results."""

import math
from pathlib import Path
from typing import Any

from kernelhone import limits
from kernelhone.agent import runs
from kernelhone.agent.context import Context
from kernelhone.errors import InputError, ModelError, StorageError
from kernelhone.evals.judge.stages.end_to_end import Confirmation
from kernelhone.evidence import Model
from kernelhone.kernels import kernelbench
from kernelhone.publish.layout import machine, table
from kernelhone.records import Interval, Verdict

THRESHOLDS = (1.0, 1.5, 2.0)


class ProblemResult(Model):
    """The result on one problem. `is_correct` says that a candidate with its own kernel passed the correctness gate."""

    problem: str
    verdict: Verdict | None = None
    reason: str = ""
    is_correct: bool = False
    written_by: list[str] = []
    eager: Interval | None = None
    compiled: Interval | None = None
    model_new: Path | None = None


class KernelBenchScore(Model):
    machine: str = ""
    is_timed: bool = False
    entries: list[ProblemResult] = []

    def fast_p(self, baseline: str) -> dict[str, float | None]:
        """For each p, the share of problems that are correct and over p times faster by the interval's lower bound.

        `baseline` is "eager" or "compiled".
        """
        lows = [speedup.low for entry in self.entries if (speedup := getattr(entry, baseline))]
        shares = {f"{p:g}": sum(low > p for low in lows) / len(self.entries) for p in THRESHOLDS}
        correct = sum(entry.is_correct for entry in self.entries) / len(self.entries)
        # A win that could not be timed against this baseline is no loss, and leaves the share unknown.
        known = self.is_timed and all(getattr(entry, baseline) for entry in self.entries if entry.eager)
        return {"0": correct} | {p: share if known else None for p, share in shares.items()}


def evaluate(folder: Path, flags: dict[str, Any], log: runs.Log) -> KernelBenchScore:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    score = KernelBenchScore()
    for file in sorted(folder.rglob("[!.]*.py")):
        name = str(file.relative_to(folder))
        if any(part.startswith(".") for part in Path(name).parts):
            continue
        try:
            if kernelbench.is_problem(limits.read_bytes(file, limits.MAX_SOURCE_BYTES), name):
                log(f"problem {name}")
                score.entries.append(_solve(runs.Request("optimize", folder, [name], flags), score, log))
        except (ModelError, StorageError):
            raise
        except (InputError, OSError, limits.LimitError) as error:
            score.entries.append(ProblemResult(problem=name, reason=" ".join(str(error).split())))
    if not score.entries:
        raise InputError(f"{folder} holds no KernelBench problem", "One defines Model, get_inputs and get_init_inputs.")
    return score


def _solve(request: runs.Request, score: KernelBenchScore, log: runs.Log) -> ProblemResult:
    with runs.begun(request, log) as runner:
        runner.finish()
        context = runner.context
        run, ledger, candidates = context.run, context.ledger, context.ledger.candidates()
        if not run.profile:
            raise InputError(run.reason)
        score.machine, score.is_timed = machine(context.profile.device), context.profile.device.can_time
        entry = ProblemResult(
            problem=request.command[0],
            verdict=run.verdict,
            reason=run.passes[0].why if run.passes and not candidates else run.reason,
            is_correct=any(candidate.correct for candidate in candidates),
            written_by=sorted({candidate.origin.proposer for candidate in candidates if candidate.correct}),
            model_new=ledger.model_new if ledger.model_new.exists() else None,
        )
        if run.verdict == "accepted" and run.end_to_end:
            entry.eager = run.end_to_end.speedup
            if isinstance(outcome := _against_torch_compile(context), Interval):
                entry.compiled = outcome
            else:
                entry.reason = f"it could not be timed against torch.compile: {outcome}"
        return entry


def _against_torch_compile(context: Context) -> Interval | str:
    """The speed-up of the accepted patch over torch.compile, or why it could not be timed."""
    context.log("timing it against torch.compile")
    run, base = context.run.model_copy(update={"pairs": [], "end_to_end": None}), context.workspaces.base
    baseline = kernelbench.under_torch_compile()
    confirmation = Confirmation(
        context.executor, base, run, context.profile, context.ledger.accumulated(), baseline_sources=baseline
    )
    # A tie is common here, and more pairs would not change the score.
    result = confirmation.rule(lambda: -math.inf, lambda: None, context.log)
    return run.end_to_end.speedup if run.end_to_end else result.reason


def render(score: KernelBenchScore) -> str:
    rows = [
        [
            entry.problem,
            ", ".join(entry.written_by),
            entry.verdict or "error",
            str(entry.eager or "–"),
            str(entry.compiled or "–"),
        ]
        for entry in score.entries
    ]
    shares = [
        [name, *("–" if share is None else f"{share:.0%}" for share in score.fast_p(baseline).values())]
        for name, baseline in (("eager", "eager"), ("torch.compile", "compiled"))
    ]
    parts = [
        score.machine,
        table(["problem", "written by", "verdict", "against eager", "against torch.compile"], rows),
        "\n".join(f"{entry.problem}: {entry.reason}" for entry in score.entries if not entry.compiled),
        table(["against", *(f"fast_{p}" for p in score.fast_p("eager"))], shares, right=(1, 2, 3, 4)),
    ]
    return "\n\n".join(filter(None, parts))
