"""Opens the batch's pull requests. This step alone has the token."""

import os

import job
from programs import kernelhone

_FLAGS = {"open": [], "draft": ["--draft"], "dry-run": ["--dry-run"]}


def main() -> int:
    print(printed := kernelhone("pr", os.environ["BATCH_ID"], *_FLAGS[job.given("publish")], *job.flag("base")))
    job.summarize("## Pull requests", job.verbatim(printed.splitlines()))
    return 0


if __name__ == "__main__":
    job.run(main)
