"""Profiles every workload, to learn which kernels and sites each reaches, and what each site could give."""

import math
from collections import defaultdict
from concurrent.futures import Future

from kernelhone import cache
from kernelhone.agent.batch.jobs import Jobs, new_run
from kernelhone.agent.jobs.handshake import release
from kernelhone.agent.ranking import possible_gain, reason_to_skip
from kernelhone.batches import Batch, BatchStore, Condition, Job, ListedKernel, SiteOutcome
from kernelhone.evidence import Profile, Site, Symbol
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.ledger import Ledger, Run
from kernelhone.settings import Settings, Workload
from kernelhone.skills.loader import documents_in

Profiles = dict[str, Profile]
# A run's budget must be above zero.
_LEAST_S = 0.001
# What a search finds depends on these settings. The others say how long it may take, or where it runs.
_SEARCH_SETTINGS = {
    "policy", "max_error", "metric", "metric_goal", "step", "test", "reference", "shapes", "target", "rules",
    "model", "model_skills", "replay", "isolation", "network", "readable", "writable", "capture_limit_gb",
    "domain", "max_memory_growth", "stop_after", "reasoning_effort", "client", "ready",
}  # fmt: skip


def profile_workloads(jobs: Jobs) -> dict[str, str]:
    """Profiles every workload, and returns the run's id for each that works."""
    journal, found = jobs.journal, {}

    def submit(workload: Workload) -> Future[Job]:
        def create() -> tuple[Ledger, Run]:
            time_s = max(_LEAST_S, min(journal.left_s, journal.batch.settings.batch_budget))
            return new_run(journal, workload, {"budget": time_s}, kind="profile")

        # The key is stored, so its wording must stay.
        return jobs.submit(f"survey {workload.name}", workload.name, 0 if workload.tests else 1, create)

    futures = [(workload, submit(workload)) for workload in journal.batch.workloads]
    for workload, future in futures:
        if (job := jobs.wait(future)).fault:
            journal.note(workload.name, job.fault)
        else:
            found[workload.name] = job.run
    return found


def read_profiles(store: BatchStore, profile_runs: dict[str, str]) -> Profiles:
    return {name: profile for name, run in profile_runs.items() if (profile := store.ledger(run).run().profile)}


def reach_of(code: Codebase, profiles: Profiles) -> dict[str, set[Symbol]]:
    """Maps each workload to its sites and all the symbols that they use."""
    return {
        name: code.reach(symbol for site in profile.sites for symbol in site.symbols)
        for name, profile in profiles.items()
    }


def mark_reached(kernels: list[ListedKernel], code: Codebase, profiles: Profiles) -> None:
    reaching = defaultdict(list)
    for name, profile in profiles.items():
        for symbol in code.reach(Symbol(file=use.file, name=use.name) for use in profile.kernels):
            reaching[symbol.file, symbol.name].append(name)
    for kernel in kernels:
        kernel.workloads = reaching[kernel.file, kernel.name]


def device_digest(profile: Profile) -> str:
    """A hash of the device. It leaves out the ceilings, which are measured and so differ from run to run."""
    return cache.digest(profile.device.model_dump(exclude={"ceilings"}), profile.device.can_time)


def settings_digest(settings: Settings) -> str:
    skills = [file.read_bytes().hex() for file in documents_in(settings.skills)] if settings.skills else []
    return cache.digest(settings.model_dump(mode="json", include=_SEARCH_SETTINGS), skills, bool(settings.token_limit))


def _conditions(batch: Batch, code: Codebase, profiles: Profiles, uses: dict[str, Site]) -> dict[Condition, str]:
    roots = {symbol for site in uses.values() for symbol in site.symbols}
    calls = {
        name: sorted(capture.model_dump_json(include={"tensors"}) for capture in site.captures)
        for name, site in uses.items()
    }
    return {
        "code": cache.digest(code.footprint(roots)),
        "shapes": cache.digest(calls, [batch.workload(name).model_dump(mode="json") for name in uses]),
        "device": cache.digest(sorted({device_digest(profiles[name]) for name in uses})),
        "settings": cache.digest(settings_digest(batch.settings), batch.formatter),
        "release": release(),
    }


def _is_named(site: Symbol, names: list[str]) -> bool:
    parts = (given.rpartition(":") for given in names)
    return any(file in ("", site.file) and f".{site.name}".endswith(f".{name}") for file, _, name in parts)


def plan(batch: Batch, code: Codebase, profiles: Profiles) -> list[SiteOutcome]:
    """Lists the sites, the largest expected gain first. One that is not worth a search has `why`, and no `home`."""
    users: dict[Symbol, dict[str, Site]] = defaultdict(dict)
    for name, profile in profiles.items():
        for site in profile.sites:
            users[site.root][name] = site
    outcomes, named = [], batch.settings.site
    for root, uses in users.items():
        timed = {name: site for name, site in uses.items() if not batch.workload(name).tests}
        reasons = {name: reason_to_skip(site, profiles[name], bool(named)) for name, site in timed.items()}
        gains = {
            name: batch.workload(name).weight * possible_gain(site, profiles[name], [])
            for name, site in timed.items()
            if not reasons[name]
        }
        outcomes.append(outcome := SiteOutcome(site=root, workloads=list(uses)))
        if named and not _is_named(root, named):
            outcome.why = "it was not named"
        elif not gains:
            outcome.why = next(iter(reasons.values()), "only tests reach it, and their shapes say nothing of speed")
        else:
            outcome.home, outcome.promise = max(gains, key=gains.__getitem__), math.fsum(gains.values())
            outcome.conditions = _conditions(batch, code, profiles, uses)
    return sorted(outcomes, key=lambda outcome: -outcome.promise)
