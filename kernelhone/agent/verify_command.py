"""The `kernelhone verify` command with which a user judges one of a run's candidates again."""

import os
import shlex
from pathlib import Path

from kernelhone.agent.context import Context
from kernelhone.evals.judge.case import policy_for
from kernelhone.publish.summary import workload_words
from kernelhone.records import Candidate
from kernelhone.sandbox.repo import patches


def keep_patch(context: Context, candidate: Candidate) -> Path:
    """Keeps the candidate, with the wins before it, as a patch of the base."""
    sources = context.ledger.as_judged(candidate)
    return context.ledger.save_patch(candidate, patches.diff(context.workspaces.read(list(sources)), sources))


def verify_command(context: Context, patch: Path, flags: list[str]) -> str:
    run = context.run
    references = [word for reference in run.settings.reference for word in ("--reference", reference)]
    patch_path = os.path.relpath(patch, context.ledger.repo / run.cwd)
    return shlex.join(["kernelhone", "verify", patch_path, *flags, *references, *workload_words(run)])


def reproduction(context: Context, candidate: Candidate, probe: str) -> str:
    """Keeps the candidate's patch, and returns the command that judges it on that probe alone."""
    settings, flags = context.run.settings, ["--probe", probe]
    if (policy := policy_for(candidate, settings)) != "safe":
        flags += ["--policy", policy]
    if policy == "fast":
        flags += ["--max-error", str(settings.max_error)]
    return verify_command(context, keep_patch(context, candidate), flags)
