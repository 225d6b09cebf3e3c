"""A run's result as a user reads it. Every figure in it is the judge's."""

import os
import shlex
import statistics
import textwrap
from pathlib import Path

from kernelhone.conversations import Usage
from kernelhone.evidence import Profile
from kernelhone.ledger import OUT_OF_TIME, Ledger, Run, Skip
from kernelhone.publish.diagnosis import why_slow
from kernelhone.publish.layout import limit, machine, percent, table
from kernelhone.publish.package_steps import package_steps, patch_for, releases, remaining_part
from kernelhone.publish.profile import host_bound_notice, render_profile
from kernelhone.publish.templates import render
from kernelhone.records import Candidate, EndToEnd, Offer
from kernelhone.settings import LOAD_METRIC, Settings

_DIAGNOSED_SHARE = 0.05


def _why_unchanged(skips: list[Skip]) -> str:
    if not skips:
        return "not reached"
    if any(skip.ran_out_of_time for skip in skips):
        return OUT_OF_TIME
    return "nothing faster was found" if any(skip.move for skip in skips) else skips[-1].why


def _state(candidate: Candidate) -> str:
    if candidate.offer:
        return "offered"
    return candidate.ruling.verdict if candidate.ruling else "pending"


def _rows(run: Run, profile: Profile, candidates: list[Candidate]) -> list[list[str]]:
    rows = []
    for site in profile.sites:
        changes = [
            [
                candidate.title,
                f"{candidate.alone.ratio:.2f}×" if candidate.alone else "",
                _state(candidate),
            ]
            for candidate in candidates
            if site.id == candidate.site or (candidate.site is None and site.id in candidate.checked_sites)
        ]
        if not changes and run.kind == "optimize":
            changes = [[f"none: {_why_unchanged([skip for skip in run.passes if skip.site == site.id])}", "", ""]]
        head = [site.root.name, percent(site.share), limit(site.limit, site.roof_fraction)]
        rows += [(head if number == 0 else ["", "", ""]) + change for number, change in enumerate(changes)]
    return rows


def _diagnoses(run: Run, profile: Profile, candidates: list[Candidate]) -> list[str]:
    """Why each site that takes real time, and got no faster, is as slow as it is."""
    improved = {candidate.site for candidate in candidates if candidate.is_win}
    unchanged = [site for site in profile.sites if site.id not in improved and (site.share or 0) >= _DIAGNOSED_SHARE]
    advice = "" if run.settings.uses_model else "; a model may find more"
    return [f"{site.root.name}: {why}{advice}." for site in unchanged if (why := why_slow(site, profile))]


def _end_to_end(result: EndToEnd) -> str:
    speedup, pairs = result.speedup, result.pairs[: result.speedup.samples]
    line = f"End to end: {speedup.ratio:.3f}× (95%: {speedup.low:.3f}–{speedup.high:.3f}, {speedup.samples} pairs)."
    times = [statistics.geometric_mean(side) * 1e3 for side in zip(*pairs, strict=True)]
    figures = "" if result.mode == "metric" else f": {times[0]:.4g} ms to {times[1]:.4g} ms"
    return f"{line}\nTimed: {result.description}{figures}."


def spending(usage: Usage, settings: Settings) -> str:
    cost = usage.cost(settings)
    text = (
        f"{usage.requests} requests, {usage.prompt_tokens:,} prompt tokens ({usage.cached_tokens:,} cached) and "
        f"{usage.reply_tokens:,} reply tokens"
    )
    if usage.estimates:
        text += f", of which {usage.estimates} requests are estimates"
    if cost is not None:
        text += f"; the cost is {cost:.4f}"
    return text


def isolation_notice(run: Run) -> str:
    if not run.isolation or run.isolated:
        return ""
    return f"The candidate's code was not isolated: {run.why_not_isolated}."


def unchecked_notices(run: Run, candidates: list[Candidate]) -> list[str]:
    """What was not checked about the candidates that the run's result rests on."""
    notices = []
    for candidate in candidates:
        if candidate.is_finalist or (run.kind == "verify" and candidate.left_for_later):
            is_apart = candidate.offer and run.kind == "optimize"
            about = f" in candidate {candidate.number}" if is_apart else ""
            notices += [f"Not checked{about}: {what}." for what in candidate.unchecked]
    return list(dict.fromkeys(notices))


def _verdict(run: Run) -> str:
    return f"Verdict: {run.verdict}" + ("." if run.verdict == "accepted" else f": {run.reason}.")


def _where(ledger: Ledger, run: Run) -> str:
    return "" if Path.cwd().resolve() == ledger.repo / run.cwd else f", in {ledger.repo / run.cwd}"


def _acceptance(ledger: Ledger, run: Run, offer: Offer) -> str:
    what = "that error" if run.kind == "verify" else f"candidate {offer.candidate} with its error"
    return f"To accept {what}, run{_where(ledger, run)}: {offer.command}"


def _model(ledger: Ledger, run: Run) -> list[str]:
    if not (conversations := ledger.conversations()):
        return []
    refused = sum(len(conversation.refusals) for conversation in conversations)
    use = "its replies were replayed" if run.settings.replay else spending(ledger.usage(), run.settings)
    endings = dict.fromkeys(
        textwrap.shorten(conversation.closed, 110) for conversation in conversations if conversation.closed
    )
    line = f"Model: {use}."
    if refused:
        line += f" Replies refused before anything ran: {refused}."
    return [line, *(f"  A conversation ended: {ending.rstrip('.')}." for ending in endings)]


def workload_words(run: Run) -> list[str]:
    """The flags and the command that name the run's workload."""
    settings, flags = run.settings, []
    if settings.client and settings.ready:
        flags += ["--ready", settings.ready, "--client", settings.client]
    if settings.metric and settings.metric != LOAD_METRIC:
        flags += [
            "--metric",
            settings.metric,
            *(["--metric-goal", settings.metric_goal] if settings.metric_goal else []),
        ]
    return [*flags, "--", *run.command]


def _compile_offer(ledger: Ledger, run: Run) -> str:
    if not (offer := run.compile_offer):
        return ""
    steps = []
    for owner in sorted({run.owner(site.partition(":")[0]) for site in offer.sites}):
        patch = os.path.relpath(patch_for(ledger.repo / offer.patch, owner), ledger.repo)
        steps.append(f"{patch} in a checkout of {owner}" if owner else f"{patch} instead")
    return f"{offer}. It was checked only on the workload's own calls.\nTo take it, apply {', and '.join(steps)}."


def _apply_command(ledger: Ledger, run: Run) -> str:
    patch = patch_for(ledger.patch, "")
    if run.single_file:
        return shlex.join(["patch", str(run.single_file), os.path.relpath(patch)])
    place = [] if Path.cwd().resolve() == ledger.repo else ["-C", str(ledger.repo)]
    return shlex.join(["git", *place, "apply", os.path.relpath(patch, ledger.repo)])


def _delivery(ledger: Ledger, run: Run, applied: bool) -> str:
    if applied:
        done = f"Written to {run.single_file}." if run.single_file else "Applied to the checkout."
        return f"{done}\n{remaining_part(ledger, run)}".strip()
    if not ledger.patch.exists() or run.kind == "verify":
        return ""
    if run.is_problem:
        return f"`ModelNew` is in {os.path.relpath(ledger.model_new)}"
    if run.verdict == "unmeasured":
        patch = shlex.quote(os.path.relpath(ledger.patch, ledger.repo / run.cwd))
        command = f"kernelhone verify {patch} {shlex.join(workload_words(run))}"
        return f"To time it, run on a GPU{_where(ledger, run)}: {command}"
    changed = ledger.accumulated()
    if not (names := run.copied_packages(changed)):
        return f"Apply with: {_apply_command(ledger, run)}"
    if all(map(run.owner, changed)):
        what = f"The change is to {releases(run, names)}, and what is installed was left alone."
        return f"{what}\n{package_steps(ledger, run, names)}"
    return f"Apply the part in your own code with: {_apply_command(ledger, run)}\n{remaining_part(ledger, run)}"


def render_summary(ledger: Ledger, applied: bool = False, delivers: bool = True) -> str:
    run, candidates = ledger.run(), ledger.candidates()
    unfinished = f"Run {run.id} is not finished. Go on with: kernelhone resume {run.batch or run.id}"
    if run.profile is None:
        return _verdict(run) if run.finished else unfinished
    if run.kind == "profile":
        return render_profile(run.profile)
    rows = _rows(run, run.profile, candidates)
    notes = [
        f"Candidate {candidate.number}: {warning}."
        for candidate in candidates
        for warning in dict.fromkeys(candidate.warnings)
    ]
    if run.kind == "optimize":
        failures = [candidate for candidate in candidates if not candidate.is_win]
        notes += [
            f"Candidate {failure.number} ({failure.title}): {failure.ruling.reason}."
            for failure in failures
            if failure.ruling
        ]
        notes += _diagnoses(run, run.profile, candidates)
        notes += [
            f"{site.root.name}: torch.compile gives {site.compiled_speedup:.2f}× in its microbenchmark."
            for site in run.profile.sites
            if site.compiled_speedup
        ]
    else:
        for failure in (candidate.counterexample for candidate in candidates if candidate.counterexample):
            notes += [f"Smallest failing input: {failure.inputs}.", f"Reproduce it with: {failure.command}"]
    notes += unchecked_notices(run, candidates)
    if notice := isolation_notice(run):
        notes.append(notice)
    notes += _model(ledger, run)
    ending = [_end_to_end(run.end_to_end) if run.end_to_end else "", _verdict(run)]
    if delivers:
        ending.append(_delivery(ledger, run, applied))
    ending += [_acceptance(ledger, run, candidate.offer) for candidate in candidates if candidate.offer]
    ending.append(_compile_offer(ledger, run))
    parts = [
        machine(run.profile.device),
        table(["site", "share", "limit", "change", "microbenchmark", "verdict"], rows, right=(1, 4)) if rows else "",
        host_bound_notice(run.profile),
        "\n".join(notes),
        "\n".join(filter(None, ending)) if run.finished else unfinished,
    ]
    return "\n\n".join(filter(None, parts))


def render_report(ledger: Ledger) -> str:
    """The summary, then every candidate with its record and its evidence."""
    run = ledger.run()
    captures = {capture.id: capture for site in (run.profile.sites if run.profile else []) for capture in site.captures}
    return render(
        "report.md.j2",
        run=run,
        command=shlex.join(run.command),
        summary=render_summary(ledger),
        candidates=ledger.candidates(),
        captures=captures,
        conversations=ledger.conversations(),
    )
