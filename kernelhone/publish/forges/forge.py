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
        """Of the repository that receives the pull requests."""

    def find(self, branch: str) -> list[PullRequest]:
        """Those from that branch of the head repository, in every state, newest first."""

    def open(self, branch: str, base: str, title: str, body: str, draft: bool) -> PullRequest:
        """A new one or, as it stands, the one that is already open between those branches."""

    def update(self, pull: PullRequest, title: str, body: str) -> PullRequest:
        """A draft stays a draft, and a closed one stays closed."""
