import enum
from pathlib import Path
from typing import Annotated

import typer

from kernelhone.cli import options
from kernelhone.cli.output import json_text, plain, progress


class Kind(enum.StrEnum):
    github = "github"
    gitea = "gitea"


def pr(
    context: typer.Context,
    run: options.RunId = None,
    repo: options.Repo = Path(),
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would be published, and change nothing.")
    ] = False,
    draft: Annotated[bool, typer.Option("--draft", help="Open new pull requests as drafts.")] = False,
    together: Annotated[bool, typer.Option("--together", help="Open one pull request with every commit.")] = False,
    signoff: Annotated[bool, typer.Option("--signoff", help="Add your Signed-off-by line to each commit.")] = False,
    template: Annotated[
        str | None, typer.Option(metavar="FILE", help="The pull request template, if not the repository's usual one.")
    ] = None,
    remote: Annotated[str, typer.Option(help="The git remote that the branches are pushed to.")] = "origin",
    upstream: Annotated[str | None, typer.Option(help="The remote to merge into, if --remote is a fork.")] = None,
    base: Annotated[str | None, typer.Option(help="The branch to merge into, if not the default one.")] = None,
    forge: Annotated[Kind | None, typer.Option(help="The kind of server, if it cannot be told.")] = None,
    api_url: Annotated[str | None, typer.Option(help="Its API, if that is not at the usual place.")] = None,
    backend: options.Backend = None,
    host: options.Host = None,
    remote_python: options.RemotePython = None,
    ray_address: options.RayAddress = None,
    json: options.Json = False,
) -> None:
    """Push each accepted change of a batch or a run, and open or update its pull request."""
    from kernelhone.agent.batch.publishing import PublishOptions, publish
    from kernelhone.errors import ForgeError

    publish_options = PublishOptions(
        remote, upstream, base, forge.value if forge else None, api_url, draft, dry_run, together, signoff, template
    )
    with progress() as log:
        results = publish(repo, run, publish_options, options.settings_flags(context), log)
    if json:
        print(json_text({"pull_requests": [result.model_dump() for result in results]}))
    elif not results:
        print("There is no accepted change to publish.")
    else:
        for result in results:
            words = [f"{result.branch}: {result.action}", result.url, f"({result.why})" if result.why else ""]
            print(plain(" ".join(filter(None, words))))
            if dry_run and result.body:
                print(plain(f"\n# {result.title}\n\n{result.body}\n"))
    if failed := [result for result in results if result.action == "failed"]:
        advice = "Nothing is lost. Run the same command again."
        raise ForgeError(f"{len(failed)} of {len(results)} could not be published: {failed[0].why}", advice)
