"""Makes a batch of one `optimize`, so that its change can be published like any other."""

import shlex
import shutil

from kernelhone.agent.batch.cross_check import part_of, read_trial
from kernelhone.agent.batch.runs import formatter_for
from kernelhone.batches import Batch, BatchStore, Change
from kernelhone.errors import InputError
from kernelhone.ledger import Ledger, Run, digests_of
from kernelhone.publish.commits import Repository
from kernelhone.publish.package_steps import patch_for, releases, upstream_steps
from kernelhone.publish.reproduction import portable
from kernelhone.sandbox.repo import workspace
from kernelhone.sandbox.repo.formatter import formatted
from kernelhone.settings import Workload


def _refuse_installed_packages(ledger: Ledger, run: Run) -> None:
    if not (names := run.copied_packages(changed := ledger.accumulated())):
        return
    steps = [upstream_steps(ledger, names)]
    if not all(map(run.owner, changed)):
        steps.append(f"For your own code, run here: git apply {shlex.quote(str(patch_for(ledger.patch, '')))}")
    steps.append(f"Then commit, and open the pull request yourself. `kernelhone report {run.id}` prints its evidence.")
    raise InputError(
        f"run {run.id} changed a private copy of {releases(run, names)}, "
        "which has no repository to open a pull request on",
        "\n".join(steps),
    )


def adopt(ledger: Ledger, is_dry: bool) -> BatchStore:
    """The run as a batch. A dry run may also show a change that was not timed."""
    run, store = ledger.run(), BatchStore(ledger.repo, f"of-{ledger.run_id}")
    if run.batch:
        raise InputError(f"run {run.id} belongs to a batch", f"Publish that with: kernelhone pr {run.batch}")
    if run.kind != "optimize" or run.single_file:
        raise InputError(f"run {run.id} is not an `optimize` of a repository, so it has no change to publish")
    _refuse_installed_packages(ledger, run)
    if not (run.profile and (run.verdict == "accepted" or (is_dry and run.verdict == "unmeasured"))):
        raise InputError(f"run {run.id} is {run.verdict or 'not finished'}, and only an accepted change is published")
    if not ledger.accumulated():
        raise InputError(f"run {run.id} found no change, so there is nothing to publish")
    if store.file.exists():
        return store
    workload = Workload(name=shlex.join(portable(run.command)), command=shlex.join(run.command), folder=run.cwd)
    wins = [candidate for candidate in ledger.candidates() if candidate.is_win]
    base, files = ledger.sources(run.base), ledger.accumulated()
    numbers = {site.root: [win.number for win in wins if win.site == site.id] for site in run.profile.sites}
    parts = [part_of(ledger, site, workload.name, site_wins) for site, site_wins in numbers.items() if site_wins]
    trials, formatter = [read_trial(workload.name, ledger)], formatter_for(ledger.repo, run.settings, [])
    store.folder.mkdir(parents=True, exist_ok=True)
    change = Change(
        parts=parts, base=store.store(base), files=store.store(files), footprint=run.footprint, trials=trials
    )
    try:
        workspaces = workspace.Workspaces(store)
        workspace.write(store.pinned, base)
        is_formatted = digests_of(formatted(formatter, workspaces, files)) == change.files
    finally:
        shutil.rmtree(store.work, ignore_errors=True)
    batch = Batch(
        id=store.batch_id,
        settings=run.settings,
        workloads=[workload],
        formatter=formatter,
        head=Repository(ledger.repo).find("HEAD"),
        search_until_s=0,
        surveys={workload.name: run.id},
        changes=[change],
        together=change,
        finished=True,
        adopted="as measured" if is_formatted else "to be formatted",
    )
    store.save(batch)
    return store
