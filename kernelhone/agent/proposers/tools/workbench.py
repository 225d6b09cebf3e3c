"""Carries out the tool calls of one author at one site, on that author's draft."""

import math
from dataclasses import dataclass

from kernelhone.agent.prompts import render
from kernelhone.agent.proposers import prompt_context
from kernelhone.agent.proposers.base import Proposal, ProposalContext
from kernelhone.agent.proposers.edits_to_proposal import View, changed_files, check_record, proposal_from, with_edits
from kernelhone.agent.proposers.tools import calls, reading
from kernelhone.agent.proposers.tools.measuring import Measuring
from kernelhone.conversations import Draft, Work
from kernelhone.errors import DraftError, SandboxError
from kernelhone.evals.judge.case import GateInput
from kernelhone.evals.judge.stages import scope
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.tuning.guard_selection import MIN_GAIN
from kernelhone.ledger import Sources, Store
from kernelhone.records import Candidate, Origin, Record
from kernelhone.sandbox.repo import patches
from kernelhone.skills.loader import Skill

MAX_STALLED_TRIES = 8
_CLEAR_GAIN = 1.02


@dataclass
class Workbench:
    """`work` is changed in place, and `store` keeps the files that it names."""

    context: ProposalContext
    work: Work
    store: Store
    all_skills: list[Skill]

    def answer(self, call: calls.Step) -> str:
        """Carries out the call. It raises `DraftError` if it cannot, and the draft is then as it was."""
        try:
            return self._answer(call)
        except SandboxError as error:
            raise DraftError(str(error)) from None

    def _answer(self, call: calls.Step) -> str:
        work, repo = self.work, self.context.reader.repo
        match call:
            case calls.SkillCall():
                return reading.read_skill(self.all_skills, call)
            case calls.FileCall():
                return reading.read_file(self._code(self._view().sources), repo, call)
            case calls.SearchCall():
                return reading.search(repo, call, self.context.site_view.code.base, self.context.reader.copied_packages)
            case calls.CodeCall():
                return self._measuring(self._view()).generated_code(call)
            case calls.ProbeCall():
                return self._measuring(self._view()).probe(call.probe)
            case calls.CountersCall():
                return self._measuring(self._view()).counters(call)
            case calls.NoteCall():
                work.notes = call.note
                return "Your notes are saved."
            case calls.HypothesisCall():
                work.draft.title, work.draft.record = call.title, self._record(call.record)
                work.stalled_tries, work.least_us = 0, None
                return "The hypothesis is recorded. Go on to `edit`."
            case calls.EditCall():
                self._require_a_live_hypothesis()
                return self._try(with_edits(self.context, self._view(call.restart), call.edits))
            case calls.TuneCall():
                return self._tune()

    def _code(self, sources: Sources) -> Codebase:
        return Codebase(self.context.site_view.code.base, sources)

    def _view(self, restart: bool = False) -> View:
        work = self.work
        files, after = (work.seen, work.after) if restart else (work.draft.files, work.draft.after)
        return View(self.store.sources(files), after)

    def _case(self, view: View) -> GateInput:
        draft = with_edits(self.context, view, []).sources
        return self.context.tester.case(changed_files(self.context, draft), self.work.draft.record)

    def _measuring(self, view: View) -> Measuring:
        return Measuring(self.context, self._case(view))

    def _record(self, hypothesis: calls.Hypothesis) -> Record:
        stated = {name: value for name, value in hypothesis.model_dump(exclude={"status"}).items() if value}
        record = Record.model_validate(
            hypothesis.model_dump(exclude={"status"}) | prompt_context.evidence_fields(self.context) | stated
        )
        check_record(record)
        return record

    def _require_a_live_hypothesis(self) -> None:
        if not self.work.draft.record:
            raise DraftError("no hypothesis has been stated. Call `hypothesis` first")
        if self.work.stalled_tries >= MAX_STALLED_TRIES:
            raise DraftError(render("stalled", tries=MAX_STALLED_TRIES))

    def _try(self, view: View) -> str:
        work, case = self.work, self._case(view)
        if case.edited and (refusal := scope.rule(case)):
            raise DraftError(refusal.reason)
        tried = Measuring(self.context, case).try_out()
        work.draft = Draft(
            files=self.store.store(view.sources), after=view.after, title=work.draft.title, record=work.draft.record
        )
        is_progress = not tried.fault
        if tried.times_us:
            work.draft.time_us, work.draft.speedup = tried.time_us, tried.speedup
            work.draft.is_precise = not tried.rounding_error
            is_progress = work.draft.is_precise and tried.time_us * _CLEAR_GAIN < (work.least_us or math.inf)
            if work.draft.is_precise:
                work.least_us = min(tried.time_us, work.least_us or math.inf)
            if tried.speedup >= MIN_GAIN and (not work.best or work.draft.rank < work.best.rank):
                work.best = work.draft.model_copy()
        work.stalled_tries = 0 if is_progress else work.stalled_tries + 1
        stalled = render("stalled", tries=MAX_STALLED_TRIES) if work.stalled_tries >= MAX_STALLED_TRIES else ""
        return render("try", tried=tried, stalled=stalled)

    def _tune(self) -> str:
        view = with_edits(self.context, self._view(), [])
        if not self.context.profile.device.can_time:
            raise DraftError("there is no GPU, so nothing can be timed")
        if not (case := self._case(view)).edited:
            raise DraftError("your draft changes nothing yet")
        tuned, outcome = self.context.tester.tune(case, view.sources)
        if not tuned:
            return f"Tuning: {outcome}."
        diff = self.diff(view.sources, tuned)
        tried = self._try(View(view.sources | tuned, view.after))
        return f"Tuning: {outcome}. It changed your draft:\n\n````diff\n{diff}````\n\n{tried}"

    def diff(self, old: Sources, new: Sources) -> str:
        code = self._code(old)
        return patches.diff({file: code.content(file) for file in new}, new).decode(errors="replace")

    def proposal(self, call: calls.SubmitCall, origin: Origin) -> Proposal:
        """The draft, with the call's further edits, as a candidate for the judge."""
        draft = self.work.draft
        if not (record := self._record(call.record) if call.record else draft.record):
            raise DraftError("no hypothesis has been stated. Call `hypothesis` first")
        title = call.title or draft.title or record.changed_relation
        return proposal_from(self.context, self._view(call.restart), call.edits, title, record, origin)

    def best_unsubmitted(self, origin: Origin) -> Proposal | None:
        """The fastest draft that its author never submitted, if it should still beat the site's wins since then."""
        best, self.work.best = self.work.best, None
        if not (best and best.record):
            return None
        since = [win.alone.ratio for win in self._wins_after(best.after) if win.alone]
        if best.speedup < MIN_GAIN * math.prod(since):
            return None
        view = View(self.store.sources(best.files), best.after)
        return proposal_from(self.context, view, [], best.title, best.record, origin)

    def verdict(self, candidate: Candidate) -> str:
        """What the judge found. The draft is now the candidate, unless that was out of scope."""
        work = self.work
        if "scope" in candidate.passed:
            work.draft, work.stalled_tries, work.least_us = draft_from(self.context, self.store, candidate), 0, None
            if work.best and work.best.files == candidate.draft:
                work.best = None
        verdict = prompt_context.verdict(self.context, candidate)
        if not candidate.is_win:
            return verdict
        self._see_the_best()
        submitted, judged = self.store.sources(candidate.draft), self._code(self._view().sources)
        diff = self.diff(submitted, {file: judged.content(file) for file in [*submitted, *candidate.files]})
        return f"{verdict}\n\n{render('tuned', diff=diff)}" if diff else verdict

    def news(self) -> str:
        """Tells of the wins of others at this site since the author last heard, if there are any."""
        if not (wins := self._wins_after(self.work.after)):
            return ""
        seen, best = self.store.sources(self.work.seen), self.context.reader.accumulated()
        self._see_the_best()
        return render("news", wins=wins, diff=self.diff(seen, {file: best[file] for win in wins for file in win.files}))

    def _wins_after(self, number: int) -> list[Candidate]:
        return [candidate for candidate in self.context.candidates if candidate.is_win and candidate.number > number]

    def _see_the_best(self) -> None:
        view = View.latest(self.context.reader)
        self.work.seen, self.work.after = self.store.store(view.sources), view.after


def draft_from(context: ProposalContext, store: Store, candidate: Candidate) -> Draft:
    """The draft that goes on from a candidate. A win goes on as it was tuned, since tries are timed against that."""
    files = store.store(context.reader.as_judged(candidate)) if candidate.is_win else candidate.draft
    return Draft(files=files, after=candidate.number, title=candidate.title, record=candidate.record)


def new_work(context: ProposalContext, store: Store) -> Work:
    """Work that starts from the source with every win so far."""
    view = View.latest(context.reader)
    files = store.store(view.sources)
    return Work(draft=Draft(files=files, after=view.after), seen=files, after=view.after)
