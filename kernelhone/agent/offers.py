"""Candidates that are less precise than the policy allows: which is the best, and how the user can accept one."""

from kernelhone.agent.context import Context
from kernelhone.agent.verify_command import keep_patch, verify_command
from kernelhone.evidence import Profile
from kernelhone.records import Candidate


def best(profile: Profile, candidates: list[Candidate]) -> Candidate | None:
    """The candidate on offer that saves the most of the workload's time, by its microbenchmark."""

    def saving(candidate: Candidate) -> float:
        share = sum(profile.site(site_id).share or 0 for site_id in candidate.checked_sites)
        return share * (1 - 1 / candidate.alone.ratio) if candidate.alone else 0

    return max((candidate for candidate in candidates if candidate.offer), key=saving, default=None)


def keep(context: Context, candidate: Candidate) -> None:
    """Keeps the patch of a new offer, and notes on the offer the command that would accept it."""
    offer, settings = candidate.offer, context.run.settings
    assert offer
    flags = ["--policy", "fast", "--max-error", str(offer.max_error)]
    for name in ("metric", "metric_goal", "step", "test"):
        if value := getattr(settings, name):
            flags += [f"--{name.replace('_', '-')}", value]
    patch = keep_patch(context, candidate)
    offer.patch, offer.command = str(patch.relative_to(context.ledger.repo)), verify_command(context, patch, flags)
    offer.built_on = [win.number for win in context.ledger.candidates() if win.is_win]
