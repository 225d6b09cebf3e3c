"""Pull requests on GitHub and GitHub Enterprise."""

import httpx

from kernelhone.errors import ForgeError
from kernelhone.publish.forges.forge import PullRequest
from kernelhone.publish.forges.pulls import Pulls


class GitHub(Pulls):
    HEADERS = {"accept": "application/vnd.github+json", "x-github-api-version": "2022-11-28"}
    PERMISSIONS = "write access to `Contents` and `Pull requests`, or the classic scope `repo`"
    LATEST_FIRST = {"sort": "updated", "direction": "desc", "per_page": "100"}

    def _query(self, branch: str) -> dict[str, str]:
        # Without the owner, GitHub ignores the filter.
        return {"head": f"{self.head.owner}:{branch}", "per_page": "100"}

    def _opening(self, title: str, draft: bool) -> dict[str, str | bool]:
        is_sibling = self.head.id != self.upstream.id and self.head.owner == self.upstream.owner
        return {"title": title, "draft": draft, **({"head_repo": self.head.full_name} if is_sibling else {})}

    def _opened(self, reply: httpx.Response) -> PullRequest:
        if reply.status_code == 422 and "draft pull requests are not supported" in self.api.reason(reply).lower():
            raise ForgeError(
                f"{self.upstream.full_name} does not support draft pull requests", "Publish again without --draft."
            )
        return super()._opened(reply)
