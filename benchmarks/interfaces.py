"""Times each command through the command line, the Python API, a chat and MCP, and prints a Markdown table.

    python -m benchmarks.interfaces NEW_FOLDER [SOURCE]

The workload is the sample `gated_norm`. It lies alone in its repository, or beside a copy of the folder SOURCE.
"""

import asyncio
import contextlib
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import git
import mcp
import pexpect

import kernelhone
from kernelhone.kernels.scratch.scratch_repo import find_sample

PROGRAM = str(Path(sys.executable).with_name("kernelhone"))
WORKLOAD = [sys.executable, "gated_norm.py"]
INTERFACES = ("Command line", "API", "Chat", "MCP")
OLD, NEW = "dx = torch.empty_like(x)", "dx = torch.zeros_like(x)"
RECORD = {
    "bad_relation": "The gradient starts undefined.",
    "changed_relation": "It starts as zeros.",
    "new_cost": "A fill.",
    "guard_and_fallback": "None.",
    "predicted_effect": {"ratio": 1},
    "falsifier": {"metric": "launches", "relation": ">", "value": 100},
}
times_s: dict[str, dict[str, float]] = defaultdict(dict)


@contextlib.contextmanager
def timed(command: str, interface: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    times_s[command][interface] = time.monotonic() - began
    print(f"{command}, {interface}: {times_s[command][interface]:.1f} s", file=sys.stderr)


@contextlib.contextmanager
def edited(repo: Path) -> Iterator[None]:
    before = (file := repo / WORKLOAD[1]).read_text()
    file.write_text(before.replace(OLD, NEW))
    yield
    file.write_text(before)


def command_line(repo: Path) -> None:
    def run(name: str, *words: str) -> None:
        with timed(name, "Command line"):
            done = subprocess.run([PROGRAM, *name.split(), *words], cwd=repo, capture_output=True, text=True)
        assert done.returncode in (0, 3), done.stderr

    run("profile", "--", *WORKLOAD)
    with edited(repo):
        run("verify", "--against", "HEAD", "--", *WORKLOAD)
    run("optimize", "--", *WORKLOAD)
    for name in ("report", "pr --dry-run", "skills", "batch --list", "init"):
        run(name)
    (repo / "kernelhone.toml").unlink()


def api(repo: Path) -> None:
    with timed("profile", "API"):
        kernelhone.profile(WORKLOAD, repo=repo)
    with edited(repo), timed("verify", "API"):
        assert kernelhone.verify(None, WORKLOAD, against="HEAD", repo=repo).verdict != "rejected"
    with timed("optimize", "API"):
        result = kernelhone.optimize(WORKLOAD, repo=repo)
    with timed("report", "API"):
        str(result)


def chat(repo: Path) -> None:
    child = pexpect.spawn(PROGRAM, ["chat", "--", *WORKLOAD], cwd=repo, encoding="utf-8", timeout=900)

    def enter(command: str, line: str) -> None:
        with timed(command, "Chat"):
            child.sendline(line)
            while child.expect_exact(["\n> ", "[y/N]"]):
                child.sendline("n")

    child.expect_exact("\n> ")
    enter("profile", "/profile")
    enter("generated code", "/code Norm")
    enter("optimize", "/optimize")
    enter("report", "/records")
    enter("skills", "/skills")
    with edited(repo):
        enter("verify", "/verify")
    child.close()


async def agent(repo: Path) -> None:
    async with mcp.Client(mcp.StdioServerParameters(command=PROGRAM, args=["mcp"], cwd=repo)) as client:

        async def call(command: str, tool: str, /, **arguments: object) -> None:
            with timed(command, "MCP"):
                result = await client.call_tool(tool, arguments)
                while "`wait`" in str(result.content):
                    result = await client.call_tool("wait", {})
            assert not result.is_error, result.content

        edits = [{"file": WORKLOAD[1], "old": OLD, "new": NEW}]
        await call("profile", "profile", command=WORKLOAD)
        await call("generated code", "ask", site="Norm", ask={"code": "_norm_forward_kernel"})
        await call("a try", "edit", site="Norm", edits=edits, hypothesis={"title": "zeros", "record": RECORD})
        await call("submit", "submit", site="Norm")
        await call("verdict", "verdict")
        await call("report", "ledger")
        await call("skills", "skills")


def main(folder: str, source: str | None = None) -> None:
    repo = Path(folder).resolve()
    shutil.copytree(source, repo) if source else repo.mkdir()
    shutil.copy(find_sample("gated_norm"), repo)
    checkout = git.Repo.init(repo)
    checkout.git.add(all=True)
    checkout.index.commit("Add the workload")
    command_line(repo)
    api(repo)
    chat(repo)
    asyncio.run(agent(repo))
    print(f"| Command | {' | '.join(INTERFACES)} |\n|---|{'---:|' * len(INTERFACES)}")
    for command, row in times_s.items():
        print(f"| {command} | {' | '.join(f'{row[name]:.1f}' if name in row else '' for name in INTERFACES)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
