"""Finds the open pull requests that edit the same functions as a change."""

import functools
from dataclasses import dataclass

from kernelhone.agent.jobs.job_client import Log
from kernelhone.batches import BatchStore, Change
from kernelhone.errors import ForgeError
from kernelhone.evals.judge.stages.scope import edited_symbols
from kernelhone.evidence import Symbol
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.ledger import Sources
from kernelhone.publish.body import Overlap
from kernelhone.publish.commits import Repository
from kernelhone.publish.forges import Forge, PullRequest, Remote

# Only the most recently updated are looked at, since their commits have to be fetched.
MAX_PULLS = 300


@dataclass
class _OpenPull:
    pull: PullRequest
    head: str
    # The commit at which it leaves the base branch.
    start: str
    files: set[str]


@dataclass
class OpenPulls:
    store: BatchStore
    forge: Forge
    upstream: Remote
    tip: str
    log: Log

    @functools.cached_property
    def _pulls(self) -> list[_OpenPull] | None:
        git = Repository(self.store.repo)
        try:
            pulls = self.forge.open_pulls(MAX_PULLS)
            heads = self.upstream.fetch_pulls([pull.number for pull in pulls])
        except ForgeError as error:
            self.log(f"open pull requests on the same functions are not looked for: {error.cause}")
            return None
        return [
            _OpenPull(pull, head, start, git.changed_files(start, head))
            for pull in sorted(pulls, key=lambda pull: pull.number)
            if (head := heads.get(pull.number)) and (start := git.merge_base(self.tip, head))
        ]

    def _edited(self, before: Sources, after: Sources, files: list[str]) -> set[Symbol]:
        """The functions and classes of `before` whose code differs in `after`."""
        old, new = (Codebase(self.store.pinned, dict.fromkeys(files, b"") | side) for side in (before, after))
        return {symbol for symbol in edited_symbols(old, new, files) if old[symbol.file].definition(symbol.name)}

    def _functions(self, change: Change) -> set[Symbol]:
        """The functions that the change edits, and the sites and kernels whose speed it is about."""
        found = self._edited(self.store.sources(change.base), self.store.sources(change.files), list(change.files))
        for part in change.parts:
            profile = self.store.ledger(part.run).run().profile
            sites = [site for site in (profile.sites if profile else []) if site.root == part.site]
            found.update(symbol for site in sites for symbol in site.symbols)
        return found

    def overlapping(self, change: Change, own: PullRequest | None) -> list[Overlap] | None:
        """The overlaps with any pull request but the change's `own`, or None if the forge would not tell."""
        if self._pulls is None:
            return None
        git, ours, found = Repository(self.store.repo), self._functions(change), []
        for other in (other for other in self._pulls if not own or other.pull.number != own.number):
            files = sorted(other.files & {symbol.file for symbol in ours})
            theirs = self._edited(git.read(other.start, files), git.read(other.head, files), files)
            # An autograd function's site is its class, and what is edited is a method.
            shared = [one for one in theirs if {one, Symbol(file=one.file, name=one.name.partition(".")[0])} & ours]
            if shared:
                found.append(Overlap(other.pull.number, other.pull.title, sorted(one.name for one in shared)))
        return found
