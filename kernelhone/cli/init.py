from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from kernelhone.cli import options
from kernelhone.cli.output import json_text, plain


def init(
    repo: options.Repo = Path(),
    only_print: Annotated[bool, typer.Option("--print", help="Print the draft, and write nothing.")] = False,
    json: options.Json = False,
) -> None:
    """Draft kernelhone.toml, with the training, example and benchmark scripts and the tests that use the kernels."""
    from kernelhone import atomic
    from kernelhone.agent.batch import workloads
    from kernelhone.errors import InputError
    from kernelhone.kernels.source.inventory import take_inventory
    from kernelhone.sandbox.repo import checkout, formatter
    from kernelhone.settings import settings_file

    kernels, _ = take_inventory(root := checkout.find_repo(repo.resolve()))
    found, existing, file = workloads.find(root, kernels), settings_file(root), root / "kernelhone.toml"
    table = "tool.kernelhone" if existing == "pyproject.toml" else ""
    ready, unready = [one for one in found if not one.needs], [one for one in found if one.needs]
    text = workloads.draft([one.workload for one in ready], formatter.detect(root), table, unready)
    if existing and not only_print:
        raise InputError(f"{existing} already holds settings", "To see a draft beside them: kernelhone init --print")
    if not only_print:
        atomic.write(file, text.encode(errors="replace"))
    kinds = Counter(one.kind for one in found)
    counts = f"Kernels: {len(kernels)}. " + " ".join(
        f"{name}: {kinds[kind]}." for kind, name in workloads.HEADINGS.items()
    )
    if unready:
        counts += f"\nScripts that are commented out until you add their required arguments: {len(unready)}."
    if json:
        shown = [one.workload.model_dump(include={"name", "command", "tests"}) | {"kind": one.kind} for one in ready]
        print(json_text({"file": None if only_print else str(file), "workloads": shown, "text": text}))
    else:
        print(plain(text.rstrip() if only_print else f"{counts}\nWrote {file}. Read it, then run: kernelhone batch"))
