"""`kernelhone pr`: finds the batch and the forge, and publishes each change."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelhone.agent import single_file
from kernelhone.agent.batch.from_run import adopt
from kernelhone.agent.batch.jobs import Journal
from kernelhone.agent.batch.overlaps import OpenPulls
from kernelhone.agent.batch.pulls import NOT_TIMED, Publication, Publisher, Target, branch_of
from kernelhone.agent.jobs.job_client import Log
from kernelhone.batches import BatchStore
from kernelhone.errors import ForgeError, InputError
from kernelhone.publish import frame
from kernelhone.publish.commits import Repository
from kernelhone.publish.forges import Remote, connect
from kernelhone.publish.forges.forge import Kind
from kernelhone.settings import amended


@dataclass
class PublishOptions:
    """Branches are pushed to `remote`. Pull requests are opened at `upstream`, which by default is the same remote."""

    remote: str = "origin"
    upstream: str | None = None
    base: str | None = None
    forge: Kind | None = None
    api_url: str | None = None
    is_draft: bool = False
    is_dry: bool = False
    together: bool = False
    signs_off: bool = False
    template: str | None = None


def _target(store: BatchStore, options: PublishOptions, log: Log) -> Target:
    """Connects to the forge and fetches the base branch. A dry run goes on with whatever it can reach."""
    git, head, forge, base, tip = Repository(repo := store.repo), None, None, options.base, None
    sign_off, open_pulls = git.sign_off() if options.signs_off else "", None
    try:
        upstream, fork = Remote(repo, options.upstream or options.remote), Remote(repo, options.remote)
        try:
            forge = connect(fork, upstream, options.forge, options.api_url, log)
        except ForgeError as error:
            if not options.is_dry:
                raise
            log(f"existing pull requests are not looked for: {error.cause}")
        base = base or (forge or upstream).default_branch()
        if not (tip := upstream.fetch(base)):
            raise InputError(f"{upstream.url} has no branch `{base}`", "Name the one to merge into with --base.")
        head, open_pulls = fork, OpenPulls(store, forge, upstream, tip, log) if forge else None
    except ForgeError as error:
        if not options.is_dry:
            raise
        log(f"the checkout stands in for the base branch: {error.cause}")
        base = options.base or git.git("branch", "--show-current").decode(errors="replace").strip() or "HEAD"
    if not (tip := tip or git.find(base)):
        raise InputError(f"{repo} has no commit `{base}`")
    template = frame.read_template(git, tip, options.template)
    return Target(base, tip, head, forge, options.is_draft, options.is_dry, open_pulls, template, sign_off)


def publish(
    folder: Path, name: str | None, options: PublishOptions, flags: dict[str, Any], log: Log
) -> list[Publication]:
    """Publishes each change of a batch or a run. `flags` say where a change is judged again, should that be needed."""
    store = single_file.find_batch(folder, name) or adopt(single_file.find(folder, name), options.is_dry)
    with store.locked():
        if not (batch := store.batch()).finished:
            raise InputError(f"batch {batch.id} is not finished", f"Go on with: kernelhone resume {batch.id}")
        batch.settings = amended(batch.settings, flags)
        if not (batch.together and (batch.together.verdict == "accepted" or options.is_dry)):
            return [Publication(name=change.name, branch=branch_of(change), why=NOT_TIMED) for change in batch.changes]
        publisher = Publisher(Journal(store, batch, log), _target(store, options, log))
        if options.together:
            return [publisher.publish(batch.together, batch.changes, "kernelhone/together")]
        return [publisher.publish(change, [change], branch_of(change)) for change in batch.changes]
