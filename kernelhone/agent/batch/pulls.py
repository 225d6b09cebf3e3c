"""Publishes a batch's accepted changes. All that it needs to know of earlier attempts is on the forge."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Literal

from kernelhone import cache, storage
from kernelhone.agent.batch import rebasing
from kernelhone.agent.batch.combine import stacked
from kernelhone.agent.batch.jobs import Journal
from kernelhone.agent.batch.overlaps import OpenPulls
from kernelhone.batches import Change
from kernelhone.errors import ForgeError, InputError, NoHostError, StorageError
from kernelhone.evidence import Model
from kernelhone.publish import body, frame, messages
from kernelhone.publish.commits import Repository
from kernelhone.publish.forges import Forge, PullRequest, Remote
from kernelhone.publish.reproduction import Branch

Action = Literal["opened", "updated", "unchanged", "would open", "would update", "skipped", "failed"]
NOT_TIMED = "nothing was timed, and only an accepted change is published"


class Publication(Model):
    name: str
    branch: str
    action: Action = "skipped"
    why: str = ""
    url: str = ""
    title: str = ""
    body: str = ""


@dataclass
class Target:
    """Where changes go. `tip` is the commit of the `base` branch. A dry run may have no remote and no forge."""

    base: str
    tip: str
    head: Remote | None
    forge: Forge | None
    is_draft: bool
    is_dry: bool
    open_pulls: OpenPulls | None = None
    # The text of the repository's pull request template.
    template: str = ""
    # The trailer that each commit gets, if it is to be signed off.
    sign_off: str = ""


def branch_of(change: Change) -> str:
    """The name of a change's branch. It is the same in every batch, which is how a rerun finds its pull request."""
    if len(change.parts) > 1:
        return "kernelhone/small-gains"
    ascii_name = unicodedata.normalize("NFKD", change.name).encode("ascii", "ignore").decode()
    words = [*re.findall(r"[a-z0-9]+", ascii_name.lower()[:60]), cache.digest(str(change.sites[0]))[:6]]
    return f"kernelhone/{'-'.join(words)}"


@dataclass
class Publisher:
    journal: Journal
    target: Target

    def __post_init__(self) -> None:
        self._store, self._git = self.journal.store, Repository(self.journal.store.repo)

    def publish(self, change: Change, steps: list[Change], branch: str) -> Publication:
        """Publishes `change` as one pull request, with a commit for each of the `steps` that it is the sum of."""
        result = Publication(name=change.name, branch=branch)
        try:
            with storage.named_faults():
                self._publish(change, steps, result)
        except StorageError:
            raise
        except InputError as error:
            result.action = "failed" if isinstance(error, ForgeError | NoHostError) else "skipped"
            result.why = " ".join(line.strip() for line in str(error).replace("\n", ".\n", 1).splitlines())
        self.journal.log(f"{branch}: {result.action}")
        return result

    def _publish(self, change: Change, steps: list[Change], result: Publication) -> None:
        target, git = self.target, self._git
        pulls = target.forge.find(result.branch) if target.forge else []
        pull = next((found for found in pulls if found.state == "open"), None)
        if latest := pull or next(iter(pulls), None):
            result.url = latest.url
            if latest.state == "closed":
                raise InputError("its pull request was closed, and stays so until someone reopens it")
        if pull and pull.base != target.base:
            raise InputError(f"its pull request is into `{pull.base}`; name that with --base to update it")
        files = rebasing.rebased(self._store, change, target.tip)
        if not any(git.differs(target.tip, file, content) for file, content in files.items()):
            raise InputError(f"`{target.base}` already has it")
        pushed = target.head.fetch(result.branch) if target.head else None
        if pushed and not git.is_ours(pushed) and not git.is_ancestor(pushed, target.tip):
            raise InputError("its branch has a person's commits, so it is left as it is")
        change = self._on_base(change, result)
        around = body.Surroundings(
            Branch(result.branch, len(steps), target.forge.clone_url() if target.forge else ""),
            target.tip,
            pull.body if pull else frame.from_template(target.template),
            target.open_pulls.overlapping(change, pull) if target.open_pulls else None,
        )
        result.title = messages.title(self._store, change)
        result.body = body.render_body(self._store, self.journal.batch, change, around)
        if boxes := frame.open_boxes(result.body):
            self.journal.log(f"{result.branch}: check boxes that are left for you to tick: {boxes}")
        if pull and not pull.title.startswith(messages.OWN_TITLE):
            result.title = pull.title
        result.url = pull.url if pull else ""
        if change.verdict != "accepted":
            result.why = NOT_TIMED
        elif target.is_dry:
            result.action = "would update" if pull else "would open"
        else:
            self._send(change, steps, pull, pushed, result)

    def _on_base(self, change: Change, result: Publication) -> Change:
        journal, tip = self.journal, self.target.tip
        changed = rebasing.changed_files(self._store, journal.batch, change, tip)
        if not changed and journal.batch.adopted != "to be formatted":
            return change
        why = f"`{self.target.base}` differs in {', '.join(changed[:3])}" if changed else "the formatter changes it"
        if self.target.is_dry:
            result.why = f"{why}, so it would first be judged again"
            return change
        journal.log(f"{result.branch}: {why}, so it is judged again")
        if (change := rebasing.judge_again(journal, change, tip)).verdict != "accepted":
            raise InputError(f"{why}, and judged again it is {change.verdict} {change.reason}")
        result.why = f"{why}, so it was judged again"
        return change

    def _send(
        self, change: Change, steps: list[Change], pull: PullRequest | None, pushed: str | None, result: Publication
    ) -> None:
        target, git, store = self.target, self._git, self._store
        assert target.head and target.forge
        commit = target.tip
        for step, total in stacked(store, steps)[:-1]:
            sources = rebasing.rebased(store, total, target.tip)
            commit = git.commit(commit, sources, messages.message(store, step), target.sign_off)
        last = steps[-1] if len(steps) > 1 else change
        commit = git.commit(commit, store.sources(change.files), messages.message(store, last), target.sign_off)
        # A branch that differs only far from the change is not worth another run of the repository's CI.
        footprint = list(change.footprint)
        is_current = bool(pull and pushed) and git.read(pushed, footprint) == git.read(commit, footprint)
        if is_current and pushed and target.sign_off:
            is_current = git.has_line(pushed, target.sign_off)
        if not is_current:
            target.head.push(commit, result.branch, pushed)
        if not pull:
            opened = target.forge.open(result.branch, target.base, result.title, result.body, target.is_draft)
            result.action, result.url = "opened", opened.url
        elif (pull.title, pull.body.replace("\r\n", "\n")) != (result.title, result.body.replace("\r\n", "\n")):
            target.forge.update(pull, result.title, result.body)
            result.action = "updated"
        else:
            result.action = "unchanged" if is_current else "updated"
