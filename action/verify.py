"""Judges a pull request's kernel change on the base's tree, and writes the job summary."""

import json
import shlex

import changes
import job
from programs import kernelhone

from kernelhone.errors import InputError

_MAX_LISTED = 200
_SCOPE_HINT = (
    "If the reason names code that is no part of the kernel change, leave its file out with the `paths` input,"
    " or move that edit to another pull request."
)


def _command() -> list[str]:
    try:
        command = shlex.split(job.given("command"))
    except ValueError as error:
        raise InputError(f"the input `command` cannot be read: {error}") from None
    if not command:
        raise InputError("the input `command` is missing", "Name the workload, such as: python train.py --steps 30")
    return command


def _listing(heading: str, lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - _MAX_LISTED} more"] if len(lines) > _MAX_LISTED else []
    return [heading, job.verbatim([*lines[:_MAX_LISTED], *more])] if lines else []


def main() -> int:
    command, change = _command(), changes.find(job.given("base"))
    reasons = change.reasons(command, [line.strip() for line in job.given("paths").splitlines() if line.strip()])
    judged = [file for file, reason in reasons.items() if not reason]
    left_out = _listing(
        "**Not judged.** These were left as the base has them, and the verdict says nothing about their changes:",
        [f"{file}: {reason}" for file, reason in reasons.items() if reason],
    )
    if not judged:
        job.output("verdict", "skipped")
        job.summarize("## kernelhone: skipped", "This change has no file to judge.", *left_out)
        return 0

    folder = job.reports_folder()
    (folder / "judged.patch").write_bytes(change.patch(judged))
    with change.on_base(judged):
        flags = ["--against", change.base, "--json", *job.flag("budget")]
        printed = kernelhone("verify", *flags, "--", *command, finished=(0, 1, 3))
        result = json.loads(printed)
        report = kernelhone("report", result["run_id"])
    (folder / "result.json").write_text(printed, encoding="utf-8")
    (folder / "report.md").write_text(report, encoding="utf-8")

    verdict, loaded = result["verdict"], [file for file in judged if file in result.get("files", judged)]
    job.output("verdict", verdict)
    job.summarize(
        f"## kernelhone: {verdict}",
        job.verbatim([result["reason"]]),
        *([_SCOPE_HINT] if result["gate"] == "scope" else []),
        *_listing(f"**Judged**, on the tree of {change.base[:12]} with its workload, tests and settings:", loaded),
        *_listing("**Not judged**, since the workload never loads them:", sorted(set(judged) - set(loaded))),
        *left_out,
        report,
    )
    print(f"{verdict}: {result['reason']}")
    return int(verdict == "rejected" or (verdict != "accepted" and job.given("require-accepted") == "true"))


if __name__ == "__main__":
    job.run(main)
