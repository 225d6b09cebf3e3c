"""The seam between publishing and whatever hosts the repository."""

from typing import Literal, Protocol

from pydantic import BaseModel

Kind = Literal["github", "gitea"]


class PullRequest(BaseModel):
    number: int
    url: str
    state: Literal["open", "closed", "merged"]
    title: str
    body: str
    base: str
    is_draft: bool


class Forge(Protocol):
    def default_branch(self) -> str:
        """The default branch of the repository that receives the pull requests."""

    def clone_url(self) -> str:
        """Where anyone can fetch the branches of the head repository."""

    def open_pulls(self, limit: int) -> list[PullRequest]:
        """Up to that many open pull requests, from anyone, the most recently updated first."""

    def find(self, branch: str) -> list[PullRequest]:
        """The pull requests from that branch of the head repository, in every state, the newest first."""

    def open(self, branch: str, base: str, title: str, body: str, draft: bool) -> PullRequest:
        """Opens a pull request. If one is already open between those branches, it is returned unchanged."""

    def update(self, pull: PullRequest, title: str, body: str) -> PullRequest:
        """Sets the title and the body. A draft stays a draft, and a closed pull request stays closed."""
