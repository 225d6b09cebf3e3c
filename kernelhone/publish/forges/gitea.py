"""Pull requests on Gitea, where a draft is a prefix of the title."""

import re

from kernelhone.publish.forges.forge import PullRequest
from kernelhone.publish.forges.pulls import Pull, Pulls

_DRAFT = re.compile(r"^(WIP:|\[WIP\])\s*", re.IGNORECASE)


class Gitea(Pulls):
    HEADERS = {"accept": "application/json"}
    PERMISSIONS = "the scope `write:repository`, and a user who may write to the repository"
    LATEST_FIRST = {"sort": "recentupdate", "limit": "50"}

    def _query(self, branch: str) -> dict[str, str]:
        # Gitea cannot filter by head. Oldest first, a pull request opened meanwhile shifts no page.
        return {"sort": "oldest", "limit": "50"}

    def _opening(self, title: str, draft: bool) -> dict[str, str | bool]:
        return {"title": self._title(title, draft)}

    def _title(self, title: str, draft: bool) -> str:
        return f"WIP: {title}" if draft else title

    def _convert(self, pull: Pull) -> PullRequest:
        title, prefixes = _DRAFT.subn("", pull.title)
        return pull.model_copy(update={"title": title, "draft": pull.draft or bool(prefixes)}).as_pull_request()
