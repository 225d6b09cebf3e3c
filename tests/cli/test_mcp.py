import asyncio
import threading

import mcp
import pytest

from kernelhone.agent.mcp import jobs
from kernelhone.ledger import Ledger
from tests.models import HYPOTHESIS, RECORD, edit
from tests.repos import ADD, environment, replaced
from tests.terminals import warm_command

pytestmark = pytest.mark.no_gpu


async def converse(repo):
    program, *words = warm_command("mcp")
    async with mcp.Client(
        mcp.StdioServerParameters(command=program, args=words, cwd=repo, env=environment())
    ) as client:
        progress_lines, checking = [], asyncio.Event()

        async def on_progress(progress, total, message):
            progress_lines.append(message)
            if message == "checking it":
                checking.set()

        async def call(name, /, fails=False, **arguments):
            result = await client.call_tool(name, arguments, progress_callback=on_progress)
            assert result.is_error == fails, result.content
            return result.content[0].text

        def submit(old, new, file="ops.py", **more):
            return call(
                "submit",
                site="add",
                title="an edit",
                record=RECORD,
                edits=[{"file": file, "old": old, "new": new}],
                **more,
            )

        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert set(tools) == {
            "profile",
            "evidence",
            "skills",
            "ask",
            "edit",
            "tune",
            "submit",
            "wait",
            "cancel",
            "verdict",
            "ledger",
        }
        assert max(len(text) for text in [client.instructions, *(tool.description for tool in tools.values())]) <= 2048
        assert "falsifier" in tools["submit"].description
        assert "Call `profile` first" in await call("evidence", fails=True, site="add")
        assert "command not found" in await call("profile", fails=True, command=["no-such-program"])
        assert "ops.py:add" in await call("profile", command=[program, "main.py"])
        assert "running the workload" in progress_lines
        evidence = await call("evidence", site="add")
        assert "def add_kernel" in evidence and "gpu-performance-evidence" in evidence
        assert "does not name one site" in await call("evidence", fails=True, site="sub")
        assert "occupancy" in (await call("skills", name="gpu-kernel-execution")).lower()
        assert "no such reference" in await call(
            "skills", fails=True, name="gpu-kernel-execution", reference="../SKILL.md"
        )
        assert "tt.load" in await call("ask", site="add", ask={"code": "add_kernel", "stage": "ttir"})
        assert "gate `scope`" in await submit("atol=1e-5", "atol=1", file="main.py")
        assert "occurs 0 times" in await submit("x ** y", "x", fails=True)

        endless = asyncio.create_task(
            submit("    return out", "    import time; time.sleep(0 if out.numel() == 512 else 999)\n    return out")
        )
        await checking.wait()
        # The work outlives its call, until it is cancelled by name.
        endless.cancel()
        assert await call("cancel") == "It was cancelled."
        assert "smallest failing input" in await submit("x + y", "x - y")
        tried = await call("edit", site="add", hypothesis=HYPOTHESIS[1], **edit("x + y", "x * y")[1])
        assert "it is wrong" in tried and await call("wait") == tried
        assert "mulf" in await call("ask", site="add", ask={"code": "add_kernel", "stage": "ttir"})
        assert "It is correct" in await submit("x - y", "y + x", on=3)
        assert "Verdict: unmeasured" in await call("verdict")
        assert "gone to its verdict" in await submit("y + x", "x + y + 0", fails=True)
        assert "## Candidate 4" in await call("ledger")


def test_outside_agent_proposes_and_can_cancel(add_repo):
    asyncio.run(converse(add_repo))
    ledger = Ledger.find(add_repo, None)
    assert [candidate.ruling.verdict for candidate in ledger.candidates()] == [
        "rejected",
        "inconclusive",
        "rejected",
        "unmeasured",
    ]
    assert ledger.candidates()[1].ruling.reason == "it was cancelled"
    assert ledger.accumulated() == {"ops.py": replaced(ADD, "x + y", "y + x").encode()}
    assert ledger.run().isolated and not ledger.work.exists() and (add_repo / "ops.py").read_text() == ADD


def test_long_work_gives_a_handle_and_then_its_result(monkeypatch):
    monkeypatch.setattr(jobs, "PATIENCE_S", 0.05)
    queue, released, reported = jobs.Jobs(), threading.Event(), []

    async def report(step, line):
        reported.append((step, line))

    job = queue.start(lambda log: log("checking it") or (released.wait() and "done"))
    assert "Call `wait` with the handle 1" in asyncio.run(queue.outcome(job, report))
    released.set()
    job.result.result()
    assert asyncio.run(queue.outcome(queue.find(1), report)) == "done" and reported == [(1, "checking it")]
