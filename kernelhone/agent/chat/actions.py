"""What a chat can do. Each action shows its result to the user, and returns what the model is told of it."""

from dataclasses import dataclass
from typing import Any

from kernelhone import atomic
from kernelhone.agent import runs, single_file
from kernelhone.agent.chat.commands import COMMANDS, Action
from kernelhone.agent.chat.history import ChatHistory
from kernelhone.agent.chat.ui import ChatUi
from kernelhone.agent.prompts import render
from kernelhone.agent.proposers import prompt_context
from kernelhone.agent.proposers.tools import calls, reading
from kernelhone.conversations import Usage
from kernelhone.errors import InputError
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.ledger import Ledger
from kernelhone.publish.profile import render_profile
from kernelhone.publish.summary import render_report, render_summary
from kernelhone.records import UserRequest
from kernelhone.sandbox.repo import checkout, patches
from kernelhone.settings import Settings
from kernelhone.skills.loader import listing, read_skills

_EXPLAINED_SITES = 3


@dataclass
class Actions:
    history: ChatHistory
    settings: Settings
    ui: ChatUi

    def do(self, action: Action) -> str:
        """Carries out any action but `apply` and `undo`, which need the user's consent and go through `write`."""
        result: str = getattr(self, f"_{action.do}")(action)
        return result

    def spent(self) -> Usage:
        """The tokens that the chat and its runs have used."""
        return sum((ledger.usage() for ledger in self._ledgers()), self.history.chat.usage)

    def constrain(self, request: UserRequest) -> None:
        """Adds the request's constraints to those of the chat, and shows the list if it has grown."""
        known = self.history.chat.constraints
        invariants = [invariant for invariant in dict.fromkeys(request.invariants) if invariant not in known.invariants]
        conditions = [condition for condition in request.conditions if condition not in known.conditions]
        if invariants or conditions:
            self.history.chat.constraints = UserRequest(
                invariants=known.invariants + invariants, conditions=known.conditions + conditions
            )
            self.history.save()
            self._constraints(Action(do="constraints"))

    def question(self, action: Action) -> str:
        """The question to ask before `apply` or `undo` writes. It is empty if nothing would be written."""
        chat = self.history.chat
        if action.do == "undo" and chat.offered:
            return ""
        if not (run_id := chat.offered if action.do == "apply" else "".join(chat.applied[-1:])):
            raise InputError(f"there is no change to {action.do}")
        run = (ledger := self._ledger(run_id)).run()
        files = ", ".join(single_file.destination(ledger, run)[2])
        if action.do == "undo":
            return f"Restore {files}?"
        if missed := self._unmet(ledger):
            raise InputError(f"that change was judged before you asked for {missed}", "Have it made again.")
        warning = " It is correct, but was never timed." if run.verdict == "unmeasured" else ""
        return f"Write {files}?{warning}"

    @atomic.uninterrupted()
    def write(self, action: Action) -> str:
        """Changes the files together with what the chat knows of them. The caller tells the user, and then saves."""
        chat = self.history.chat
        if action.do == "undo" and chat.offered:
            chat.offered, result = None, "The change was dropped. It had not been written."
        elif action.do == "undo":
            ledger = self._ledger(chat.applied[-1])
            checkout.revert(*single_file.destination(ledger, ledger.run()))
            result = f"Undone: the change of run {chat.applied.pop()}."
        else:
            ledger = self._ledger(chat.offered)
            checkout.apply(*single_file.destination(ledger, ledger.run()))
            chat.offered, chat.applied, result = None, [*chat.applied, ledger.run_id], "Applied. /undo takes it back."
        return result

    def _unmet(self, ledger: Ledger) -> str:
        """Lists the chat's constraints that the run's change was not judged against."""
        wanted, had = self.history.chat.constraints, ledger.run().wish
        missed = [str(condition) for condition in wanted.conditions if condition not in had.conditions]
        if "same_bits" in wanted.invariants and "same_bits" not in had.invariants:
            missed.append("same_bits")
        return "; ".join(missed)

    def _shown(self, text: str) -> str:
        self.ui.show(text)
        return text

    def _ledger(self, run_id: str | None) -> Ledger:
        return single_file.find(self.history.cwd, run_id)

    def _ledgers(self) -> list[Ledger]:
        """The ledgers of the chat's runs. A run that was refused for bad input has left none."""
        return [ledger for run_id in self.history.chat.runs for ledger in single_file.ledgers(self.history.cwd, run_id)]

    def _latest(self) -> Ledger:
        if not (ledgers := self._ledgers()):
            raise InputError("nothing has been tried yet", "Start with /optimize.")
        return ledgers[-1]

    def _flags(self, action: Action) -> dict[str, Any]:
        """The settings of a new run. The limits on tokens and cost hold for the chat as a whole."""
        spent, settings = self.spent(), self.settings
        flags = self.history.chat.flags | {"token_limit": max(0, settings.token_limit - spent.tokens)}
        if settings.cost_limit is not None:
            flags["cost_limit"] = max(0, settings.cost_limit - (spent.cost(settings) or 0))
        return flags | ({"site": [action.name]} if action.name else {})

    def _profile(self, action: Action) -> str:
        request = runs.Request("profile", self.history.cwd, self.history.chat.command, self._flags(action))
        with runs.begun(request, self.ui.progress) as graph_runner:
            graph_runner.finish()
            profile = graph_runner.context.profile
            parts = [self._shown(render_profile(profile)), render("callers", callers=profile.callers)]
            sites = [site for site in profile.sites if site.captures and self.settings.model]
            for site in sites[:_EXPLAINED_SITES]:
                context = graph_runner.context.proposal_context(site.id, [])
                parts += [
                    prompt_context.evidence(context, graph_runner.context.run.settings),
                    *(message.text for message in prompt_context.source(context) if not message.rank),
                ]
        return "\n\n".join(parts)

    def _optimize(self, action: Action) -> str:
        self.constrain(UserRequest(invariants=action.invariants, conditions=action.conditions))
        chat = self.history.chat
        user_request = chat.constraints.model_copy(update={"text": action.change})
        request = runs.Request(
            "optimize", self.history.cwd, chat.command, self._flags(action), user_request=user_request
        )
        with runs.begun(request, self.ui.progress) as graph_runner:
            chat.runs.append(graph_runner.context.run.id)
            self.history.save()
            graph_runner.finish()
        return self._result(graph_runner.context.ledger)

    def _resume(self, _: Action) -> str:
        run = self._latest().run()
        if run.finished and not run.can_go_on:
            raise InputError("no run was stopped")
        budget = f"{self.settings.budget:f}s" if run.can_go_on else None
        return self._result(runs.resume(self.history.cwd, run.id, budget, self.ui.progress))

    def _result(self, ledger: Ledger) -> str:
        self.history.chat.offered = ledger.run_id if ledger.patch.exists() else None
        self.history.save()
        diff = self._diff(Action(do="diff")) if ledger.patch.exists() else ""
        return f"{diff}\n{self._shown(render_summary(ledger, delivers=False))}".strip()

    def _diff(self, _: Action) -> str:
        chat = self.history.chat
        if not (run_id := chat.offered or "".join(chat.applied[-1:])):
            raise InputError("there is no change to show")
        ledger = self._ledger(run_id)
        base, changed = ledger.sources(ledger.run().base), ledger.accumulated()
        self.ui.show_diff(diff := patches.diff(base, changed).decode(errors="replace"))
        return diff

    def _records(self, _: Action) -> str:
        return self._shown(render_report(self._latest()))

    def _skills(self, action: Action) -> str:
        all_skills = read_skills(self.settings.skills)
        return self._shown(
            reading.read_skill(all_skills, calls.SkillCall(skill=action.name)) if action.name else listing(all_skills)
        )

    def _read(self, action: Action) -> str:
        self.ui.progress(f"the model reads {action.name}")
        repo = checkout.find_repo(single_file.locate(self.history.cwd, self.history.chat.command).folder)
        return reading.read_file(
            Codebase(repo), repo, calls.FileCall(file=action.name, from_line=max(1, action.from_line))
        )

    def _constraints(self, action: Action) -> str:
        if action.name == "clear":
            self.history.chat.constraints = UserRequest()
            self.history.save()
        constraints = self.history.chat.constraints
        stated = "; ".join([*constraints.invariants, *map(str, constraints.conditions)])
        return self._shown(f"The judge enforces: {stated}." if stated else "You have stated no constraints.")

    def _help(self, _: Action) -> str:
        return self._shown("\n".join(f"/{name:12}{what}" for name, what in COMMANDS.items()))
