"""A git remote of the user's repository."""

import re
from pathlib import Path

from kernelhone.errors import ForgeError
from kernelhone.publish.forges import addresses, git, git_failures, servers, tokens, waiting
from kernelhone.publish.forges.forge import Kind

_WAITS_S = (1, 4, 15, 40, 60)
_FETCH_ATTEMPTS = 3
# Without the empty refmap, git would also move the remote-tracking branch.
_ONLY_OBJECTS = ("--refmap=", "--no-tags", "--no-prune", "--no-write-fetch-head", "--no-auto-gc")


class Remote:
    def __init__(self, repo: Path, name: str) -> None:
        self.repo = repo
        self.name = name
        self.url = self._url()
        self.push_url = self._url("--push")
        # `connect` sets it. Until then the server is asked, if a token depends on the answer.
        self.kind: Kind | None = None

    def _url(self, *flags: str) -> str:
        found = git.run(self.repo, "remote", "get-url", *flags, "--", self.name)
        if found.returncode:
            known = ", ".join(git.run(self.repo, "remote").stdout.split())
            raise ForgeError(
                f"{self.repo} has no git remote `{addresses.shown(self.name)}`",
                f"Its remotes are: {known}." if known else "Add one with: git remote add origin URL",
            )
        return addresses.shown(found.stdout.rstrip("\n"))

    def default_branch(self) -> str:
        listing = self._run(self.url, "read", "ls-remote", "--symref", "--", self.name, "HEAD")
        if found := re.search(r"^ref: refs/heads/(.+)\tHEAD$", listing, re.MULTILINE):
            return found[1]
        raise ForgeError(f"{self.url} has no default branch", "Push one to it, or name the base branch.")

    def fetch(self, branch: str) -> str | None:
        """Fetches the branch's commit into the object store, and returns it. None of the user's refs moves."""
        ref = self._ref(branch)
        for _ in range(_FETCH_ATTEMPTS):
            if not (commit := self._fetch([ref]).get(ref)):
                return None
            # It is missing only if the branch was rewritten between listing and fetching.
            if self._commit(commit):
                return commit
        raise ForgeError(f"`{branch}` at {self.url} changes faster than it can be read", "Try again later.")

    def fetch_pulls(self, numbers: list[int]) -> dict[int, str]:
        """Fetches the last commit of each of those pull requests, for which GitHub and Gitea both keep a ref."""
        refs = {f"refs/pull/{number}/head": number for number in numbers}
        return {refs[ref]: commit for ref, commit in self._fetch(list(refs)).items()} if refs else {}

    def _fetch(self, refs: list[str]) -> dict[str, str]:
        """Fetches those of the refs that exist, and returns the commit of each."""
        listing = self._run(self.url, "read", "ls-remote", "--", self.name, *refs)
        found = {ref: commit for commit, ref in re.findall(r"^(\w+)\t(.+)$", listing, re.MULTILINE) if ref in refs}
        if found:
            self._run(self.url, "read", "fetch", *_ONLY_OBJECTS, "--no-recurse-submodules", "--", self.name, *found)
        return found

    def push(self, commit: str, branch: str, expected: str | None) -> None:
        """Sets the branch to the commit, if it still stands at `expected`. For None, the branch must not exist."""
        ref = self._ref(branch)
        # An empty source would delete the branch.
        if not (source := self._commit(commit)):
            raise ForgeError(f"`{commit}` is no commit of {self.repo}", "Nothing was pushed.")
        lease = f"--force-with-lease={ref}:{expected or ''}"
        flags = ("--porcelain", "--no-follow-tags", "--no-recurse-submodules", lease)
        self._run(self.push_url, "push", "push", *flags, "--", self.name, f"{source}:{ref}")

    def _commit(self, name: str) -> str:
        found = git.run(self.repo, "rev-parse", "--quiet", "--verify", "--end-of-options", f"{name}^{{commit}}")
        return "" if found.returncode else found.stdout.strip()

    def _ref(self, branch: str) -> str:
        ref = f"refs/heads/{branch}"
        if "\0" in ref or git.run(self.repo, "check-ref-format", ref).returncode:
            raise ForgeError(f"{branch!r} cannot be the name of a branch", "See: git help check-ref-format")
        return ref

    def _run(self, url: str, action: str, *arguments: str) -> str:
        login, waits_s = self._login(url), list(_WAITS_S)
        while (done := git.run(self.repo, *arguments, login=login)).returncode:
            if not (waits_s and git_failures.is_transient(done.stderr)):
                raise git_failures.explain(done.stdout + done.stderr, url, action, login.token if login else None)
            waiting.pause(waits_s.pop(0))
        return done.stdout

    def _login(self, url: str) -> git.Login | None:
        origin, address = addresses.origin_of(url), addresses.parse(url)
        if not (origin and address and origin.hides_tokens):
            return None
        host = address.origin.host
        kinds: list[Kind] = ["github", "gitea"]
        if not self.kind and any(tokens.find(kind, host, host) for kind in kinds):
            try:
                self.kind = servers.locate(address, None, None).kind
            except ForgeError:
                # Any other git server is reached with the user's own credentials.
                return None
        token = tokens.find(self.kind, host, host) if self.kind else None
        return git.Login(origin, token) if token else None
