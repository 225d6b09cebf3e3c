"""Optimizes the repository's workloads, and writes the reports and the job summary."""

import json

import job
from programs import kernelhone


def main() -> int:
    folder = job.reports_folder()
    printed = kernelhone("batch", "--json", *job.flag("budget"))
    (folder / "result.json").write_text(printed, encoding="utf-8")
    job.output("batch-id", batch_id := json.loads(printed)["batch_id"])
    (folder / "report.md").write_text(report := kernelhone("report", batch_id), encoding="utf-8")
    kernelhone("report", batch_id, "--html", str(folder / "report.html"))
    job.summarize(report)
    return 0


if __name__ == "__main__":
    job.run(main)
