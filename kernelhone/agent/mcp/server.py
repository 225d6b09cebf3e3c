"""The MCP server. Its tools change no setting of the judge: those are the user's, given as it starts."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from kernelhone import storage
from kernelhone.agent import runs, single_file
from kernelhone.agent.mcp.jobs import Job, Jobs
from kernelhone.agent.prompts import render
from kernelhone.agent.proposers import prompt_context
from kernelhone.agent.proposers.tools import calls
from kernelhone.agent.proposers.tools.reading import read_skill
from kernelhone.agent.session import Session
from kernelhone.errors import InputError
from kernelhone.kernels.source.apply_edit import Edit
from kernelhone.publish.summary import render_report, render_summary
from kernelhone.redaction import redact
from kernelhone.settings import load_settings
from kernelhone.skills.loader import listing, read_skills

SiteName = Annotated[str, Field(description="A site's name or id, as `profile` lists it.")]
_READS = ToolAnnotations(read_only_hint=True)


@contextlib.contextmanager
def _as_tool_error() -> Iterator[None]:
    try:
        with storage.named_faults():
            yield
    except InputError as error:
        raise ToolError(str(error)) from None


class Tools:
    """The server's tools, whose docstrings the agent reads."""

    def __init__(self, folder: Path, command: list[str], flags: dict[str, Any]) -> None:
        self._folder, self._command, self._flags = folder, command, flags
        self._all_skills = read_skills(load_settings(single_file.root(folder), flags).skills)
        self._open_session: Session | None = None
        self._jobs = Jobs()

    async def profile(self, context: Context, command: list[str] | None = None, sites: list[str] | None = None) -> str:
        """Start a run: execute the workload's command, and rank its sites. It ends the run before it.

        `command` is a list of words, needed unless the server was given one. `sites` names functions as [FILE:]NAME to
        work on alone, such as a caller whose operations you want to fuse.
        """

        def work(log: runs.Log) -> str:
            self._end_run()
            flags = self._flags | {"site": sites}
            self._open_session = Session(runs.Request("optimize", self._folder, command or self._command, flags), log)
            # A client would cut these short in a tool's description.
            how_to_work = [render("rules"), render("edits"), prompt_context.record_format()]
            return "\n\n".join([self._open_session.overview(), *how_to_work])

        return await self._run(context, work)

    async def evidence(self, context: Context, site: SiteName) -> str:
        """A site's source with every win so far, its calls, compiled resources and limits, and what was tried."""
        return await self._run(context, lambda log: self._session(log).evidence(site))

    async def skills(self, name: str | None = None, reference: str = "") -> str:
        """Read a skill on making Triton kernels faster or one of its references, or with no name, list the skills."""
        with _as_tool_error():
            if not name:
                return listing(self._all_skills)
            return read_skill(self._all_skills, calls.SkillCall(skill=name, reference=reference))

    async def ask(self, context: Context, site: SiteName, ask: calls.Question, candidate: int | None = None) -> str:
        """See generated code, hardware counters, time by source line or a file, or check and time another input.

        It is about your draft, which at first is the site with every win so far, or about that candidate.
        """
        return await self._run(context, lambda log: self._session(log).step(site, ask, candidate=candidate))

    async def edit(
        self,
        context: Context,
        site: SiteName,
        edits: list[Edit],
        hypothesis: calls.HypothesisCall | None = None,
        restart: bool = False,
    ) -> str:
        steps: list[calls.Step] = [hypothesis] if hypothesis else []
        steps.append(calls.EditCall(edits=edits, restart=restart))
        return await self._run(context, lambda log: self._session(log).step(site, *steps))

    async def tune(self, context: Context, site: SiteName) -> str:
        return await self._run(context, lambda log: self._session(log).step(site, calls.TuneCall()))

    async def submit(
        self,
        context: Context,
        site: SiteName,
        title: str = "",
        record: calls.Hypothesis | None = None,
        edits: list[Edit] | None = None,
        on: int | None = None,
    ) -> str:
        """Have your draft tuned, checked and microbenchmarked by the judge. Later work starts from a win's source.

        In place of the draft, you may give a `title`, a `record` and `edits` as `edit` takes them. They apply to the
        source with every win so far or, with `on`, to that earlier candidate's source. The record's `falsifier` states
        a bad outcome: the candidate is rejected if it holds.
        """
        call = calls.SubmitCall(title=title, record=record, edits=edits or [])
        return await self._run(context, lambda log: self._session(log).submit(site, call, on))

    async def wait(self, context: Context, handle: int | None = None) -> str:
        """Wait for the result of a call that was still running, or that you did not see. The default is the latest."""
        with _as_tool_error():
            return await self._outcome(context, self._jobs.find(handle))

    async def cancel(self, context: Context, handle: int | None = None) -> str:
        """Stop a call that is still running. Stopping `submit` drops only that candidate."""
        with _as_tool_error():
            (job := self._jobs.find(handle)).cancelled.set()
            return await self._outcome(context, job)

    async def verdict(self, context: Context) -> str:
        """End the run: time the wins together, end to end, and give the verdict and the patch's path."""

        def work(log: runs.Log) -> str:
            self._session(log).finish()
            return render_summary(self._session(log).ledger)

        return await self._run(context, work)

    async def ledger(self, run: str | None = None) -> str:
        """Every candidate of a run, with its record, diff and evidence. The default is the newest run."""
        with _as_tool_error():
            return redact(await asyncio.to_thread(lambda: render_report(single_file.find(self._folder, run))))

    def close(self) -> None:
        self._jobs.close(self._end_run)

    def _end_run(self) -> None:
        if self._open_session:
            self._open_session.close()
        self._open_session = None

    def _session(self, log: runs.Log) -> Session:
        if not self._open_session:
            raise InputError("no run is open", "Call `profile` first.")
        self._open_session.log = log
        return self._open_session

    async def _run(self, context: Context, work: Callable[[runs.Log], str]) -> str:
        def in_thread(log: runs.Log) -> str:
            with _as_tool_error():
                return work(log)

        return await self._outcome(context, self._jobs.start(in_thread))

    async def _outcome(self, context: Context, job: Job) -> str:
        return redact(
            await self._jobs.outcome(job, lambda step, line: context.report_progress(step, message=redact(line)))
        )


def serve(folder: Path, command: list[str], flags: dict[str, Any]) -> None:
    tools = Tools(folder.resolve(), command, flags)
    server = MCPServer("kernelhone", instructions=render("mcp"), log_level="WARNING")
    how_to_edit = f"{inspect.getdoc(calls.EditCall)} The first edit of each idea needs a `hypothesis`."
    server.add_tool(tools.edit, description=how_to_edit, structured_output=False)
    server.add_tool(tools.tune, description=calls.TuneCall.__doc__, structured_output=False)
    for tool in (tools.profile, tools.submit, tools.verdict, tools.cancel):
        server.add_tool(tool, structured_output=False)
    for reader in (tools.evidence, tools.skills, tools.ask, tools.wait, tools.ledger):
        server.add_tool(reader, annotations=_READS, structured_output=False)
    try:
        server.run()
    finally:
        tools.close()
