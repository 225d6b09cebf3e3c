"""What a chat can do. Each action shows its result to the user, and returns what the model is told of it."""

from dataclasses import dataclass, field
from typing import Any

from kernelhone import atomic
from kernelhone.agent import runs, single_file
from kernelhone.agent.chat import naming, questions, terms
from kernelhone.agent.chat.commands import COMMANDS, Action
from kernelhone.agent.chat.history import ChatHistory
from kernelhone.agent.chat.kept_profile import KeptProfile, site_named
from kernelhone.agent.chat.ui import ChatUi
from kernelhone.agent.prompts import render
from kernelhone.agent.proposers.tools import calls
from kernelhone.conversations import Usage
from kernelhone.errors import InputError
from kernelhone.ledger import Ledger
from kernelhone.publish.package_steps import remaining_part
from kernelhone.publish.profile import render_profile
from kernelhone.publish.summary import render_report, render_summary
from kernelhone.sandbox.repo import checkout, patches
from kernelhone.settings import Settings
from kernelhone.skills.loader import listing, read_skills

_EXPLAINED_SITES = 3
_LAST_COMMIT = "HEAD"


@dataclass
class Actions:
    history: ChatHistory
    settings: Settings
    ui: ChatUi
    kept: KeptProfile = field(init=False)

    def __post_init__(self) -> None:
        self.kept = KeptProfile(self.history, self.ui.progress)

    def close(self) -> None:
        self.kept.close()

    def do(self, action: Action) -> str:
        """Carries out any action but `apply` and `undo`, which need the user's consent and go through `write`."""
        if action.changes_terms:
            chat, new = self.history.chat, terms.Terms.after(action, self.history)
            chat.constraints, chat.flags, self.settings = new.constraints, new.flags, new.settings
            self.history.save()
        result: str = getattr(self, f"_{action.do}")(action)
        return result

    @property
    def has_new_offer(self) -> bool:
        """Whether the latest run has found a change that is not yet written."""
        return self.history.chat.offered == self._latest().run_id

    def spent(self) -> Usage:
        """The tokens that the chat and its runs have used."""
        return sum((ledger.usage() for ledger in self._ledgers()), self.history.chat.usage)

    def to_confirm(self, action: Action) -> list[str]:
        """What the user must agree to before a model's action is taken, a sentence for each."""
        present = terms.Terms.after(Action(do="set"), self.history)
        steps = terms.Terms.after(action, self.history).differences(present)
        if action.do == "verify" and action.name not in ("", _LAST_COMMIT):
            steps.append(f"Run the code of `{action.name}` as the baseline.")
        return steps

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
        now, then = terms.described(self.settings), terms.described(run.settings)
        if changed := [name for name in now if name != "budget" and now[name] != then[name]]:
            warning += f" It was judged before you changed the {' and the '.join(changed)}."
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
            result = f"{result}\n{remaining_part(ledger, ledger.run())}".strip()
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

    def _flags(self) -> dict[str, Any]:
        """The settings of a new run. The limits on tokens and cost hold for the chat as a whole."""
        spent, settings = self.spent(), self.settings
        flags = self.history.chat.flags | {"token_limit": max(0, settings.token_limit - spent.tokens)}
        if settings.cost_limit is not None:
            flags["cost_limit"] = max(0, settings.cost_limit - (spent.cost(settings) or 0))
        return flags

    def _profile(self, action: Action) -> str:
        if action.name == "again":
            self.kept.close()
        session = self.kept.session("" if action.name == "again" else action.name)
        profile = session.profile
        parts = [self._shown(render_profile(profile)), render("callers", callers=profile.callers)]
        sites = [site for site in profile.sites if site.captures and self.settings.model]
        return "\n\n".join([*parts, *(session.brief(site.id) for site in sites[:_EXPLAINED_SITES])])

    def _optimize(self, action: Action) -> str:
        chat, name = self.history.chat, action.name
        if not naming.is_the_whole(action.subject):
            name = str(naming.find_function(action.subject, self.kept.session().profile))
            self.ui.show(f"Working on {name} alone.")
        session = self.kept.session(name)
        request = runs.Request("optimize", self.history.cwd, chat.command, self._flags())
        request.user_request = chat.constraints.model_copy(update={"text": action.change})
        # The run must name the sites that its profile was made for. Of a wider profile, it searches the one.
        request.flags["site"] = session.ledger.run().settings.site
        if request.flags["site"] != [name] and (site := site_named(session, name)):
            request.only = site.root
        return self._run(request, session.ledger)

    def _verify(self, action: Action) -> str:
        chat, flags = self.history.chat, self._flags()
        if single_file.locate(self.history.cwd, chat.command).single_file:
            raise InputError("there is no commit to judge this file against", "Start the chat in a git repository.")
        # The user's own edit has no record in which to promise the same bits.
        if "same_bits" in chat.constraints.invariants:
            flags |= {"policy": "exact", "max_error": None}
        request = runs.Request("verify", self.history.cwd, chat.command, flags, user_request=chat.constraints)
        request.against = action.name or _LAST_COMMIT
        return self._run(request)

    def _run(self, request: runs.Request, profiled: Ledger | None = None) -> str:
        self.kept.stop_workers()
        with runs.begun(request, self.ui.progress, profiled=profiled) as graph_runner:
            self.history.chat.runs.append(graph_runner.context.run.id)
            self.history.save()
            graph_runner.finish()
        return self._result(graph_runner.context.ledger)

    def _resume(self, _: Action) -> str:
        run = self._latest().run()
        if run.finished and not run.can_go_on:
            raise InputError("no run was stopped")
        self.kept.stop_workers()
        budget = f"{self.settings.budget:f}s" if run.can_go_on else None
        return self._result(runs.resume(self.history.cwd, run.id, budget, self.ui.progress))

    def _result(self, ledger: Ledger) -> str:
        diff = ""
        # An edit that was verified is in the user's files already.
        if ledger.run().kind == "optimize":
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
        if action.name:
            return self._shown(questions.read(calls.SkillCall(skill=action.name), self.history, self.settings))
        return self._shown(listing(read_skills(self.settings.skills)))

    def _ask(self, action: Action) -> str:
        if not action.ask:
            raise InputError("the action `ask` needs a question in its field `ask`")
        if isinstance(action.ask, questions.Reading):
            self.ui.progress(f"the model reads {action.ask}")
            return questions.read(action.ask, self.history, self.settings)
        return self._shown(questions.measure(self.kept, action.name, action.ask))

    def _code(self, action: Action) -> str:
        return self._shown(questions.code(self.kept, action.name))

    def _time(self, action: Action) -> str:
        return self._shown(questions.time(self.kept, action.name))

    def _set(self, action: Action) -> str:
        lines = [f"{name:12}{value}" for name, value in terms.described(self.settings).items()]
        if "same_bits" in self.history.chat.constraints.invariants and self.settings.policy != "exact":
            lines.append("While the constraint same_bits holds, it overrides the tolerance.")
        return "\n".join([self._shown("\n".join(lines)), self._constraints(action)])

    def _constraints(self, _: Action) -> str:
        stated = "; ".join(terms.listed(self.history.chat.constraints))
        return self._shown(f"The judge enforces: {stated}." if stated else "You have stated no constraints.")

    def _help(self, _: Action) -> str:
        return self._shown("\n".join(f"/{name:12}{what}" for name, what in COMMANDS.items()))
