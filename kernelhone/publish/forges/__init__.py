"""Branches and pull requests on GitHub, GitHub Enterprise and Gitea. Every failure is a `ForgeError`."""

from kernelhone.publish.forges.connecting import connect
from kernelhone.publish.forges.forge import Forge, PullRequest
from kernelhone.publish.forges.remote import Remote

__all__ = ["Forge", "PullRequest", "Remote", "connect"]
