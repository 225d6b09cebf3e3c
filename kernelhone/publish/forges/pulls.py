"""The part of the pull request API that GitHub and Gitea share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import httpx
from pydantic import BaseModel

from kernelhone.publish.forges.addresses import Address
from kernelhone.publish.forges.api import Api
from kernelhone.publish.forges.forge import PullRequest


class ForgeRepository(BaseModel):
    id: int
    full_name: str
    default_branch: str = ""
    clone_url: str = ""

    @property
    def owner(self) -> str:
        return self.full_name.partition("/")[0]


class PullBranch(BaseModel):
    ref: str
    label: str = ""
    repo: ForgeRepository | None = None


class Pull(BaseModel):
    """A pull request as the server writes it."""

    number: int
    html_url: str
    state: str
    title: str
    body: str | None = None
    draft: bool = False
    merged_at: str | None = None
    head: PullBranch | None = None
    base: PullBranch

    def as_pull_request(self) -> PullRequest:
        return PullRequest(
            number=self.number,
            url=self.html_url,
            state="merged" if self.merged_at else "open" if self.state == "open" else "closed",
            title=self.title,
            body=self.body or "",
            base=self.base.ref,
            is_draft=self.draft,
        )


class Pulls(ABC):
    HEADERS: Mapping[str, str]
    PERMISSIONS: str
    # The query for a listing that starts with the most recently updated.
    LATEST_FIRST: Mapping[str, str]

    def __init__(self, api: Api, head: Address, upstream: Address) -> None:
        self.api = api
        # Asking first finds a bad token before anything is pushed, and the new name of a renamed repository.
        self.upstream = self._repository(upstream)
        self.head = self.upstream if head.full_name == upstream.full_name else self._repository(head)
        self._path = f"/repos/{self.upstream.full_name}/pulls"

    def _repository(self, address: Address) -> ForgeRepository:
        reply = self.api.send("GET", f"/repos/{address.full_name}")
        return self.api.read(reply, ForgeRepository, f"read {address.full_name}")

    def default_branch(self) -> str:
        return self.upstream.default_branch

    def clone_url(self) -> str:
        return self.head.clone_url

    def _listed(self, query: Mapping[str, str]) -> Iterator[Pull]:
        seen: set[int] = set()
        for page in itertools.count(1):
            reply = self.api.send("GET", self._path, query={**query, "page": str(page)})
            pulls = self.api.read(reply, list[Pull | None], f"list the pull requests of {self.upstream.full_name}")
            new = {pull.number: pull for pull in pulls if pull and pull.number not in seen}
            seen.update(new)
            yield from new.values()
            if not new or "next" not in reply.links:
                break

    def open_pulls(self, limit: int) -> list[PullRequest]:
        pulls = self._listed({"state": "open", **self.LATEST_FIRST})
        return [self._convert(pull) for pull in itertools.islice(pulls, limit)]

    def find(self, branch: str) -> list[PullRequest]:
        pulls = sorted(self._listed({"state": "all", **self._query(branch)}), key=lambda pull: -pull.number)
        return [self._convert(pull) for pull in pulls if self._is_from(pull, branch)]

    def _is_from(self, pull: Pull, branch: str) -> bool:
        if not pull.head or not pull.head.repo or pull.head.repo.id != self.head.id:
            return False
        # Once the branch is deleted, Gitea keeps its name in the label alone.
        return branch in (pull.head.ref, pull.head.label.rpartition(":")[2])

    def open(self, branch: str, base: str, title: str, body: str, draft: bool) -> PullRequest:
        head = branch if self.head.id == self.upstream.id else f"{self.head.owner}:{branch}"
        fields = {"head": head, "base": base, "body": body, **self._opening(title, draft)}
        reply = self.api.send("POST", self._path, fields=fields)
        # A request whose answer was lost comes back as a duplicate of itself.
        if reply.status_code in (409, 422):
            for pull in self.find(branch):
                if (pull.state, pull.base) == ("open", base):
                    return pull
        return self._opened(reply)

    def _opened(self, reply: httpx.Response) -> PullRequest:
        return self._convert(self.api.read(reply, Pull, f"open a pull request in {self.upstream.full_name}"))

    def update(self, pull: PullRequest, title: str, body: str) -> PullRequest:
        fields = {"title": self._title(title, pull.is_draft), "body": body}
        reply = self.api.send("PATCH", f"{self._path}/{pull.number}", fields=fields)
        return self._convert(self.api.read(reply, Pull, f"update {self.upstream.full_name}#{pull.number}"))

    def _convert(self, pull: Pull) -> PullRequest:
        return pull.as_pull_request()

    def _title(self, title: str, draft: bool) -> str:
        return title

    @abstractmethod
    def _query(self, branch: str) -> dict[str, str]:
        """The query that narrows a listing, and sets the size of its pages."""

    @abstractmethod
    def _opening(self, title: str, draft: bool) -> dict[str, str | bool]:
        """The fields of a new pull request, beside its branches and body."""
