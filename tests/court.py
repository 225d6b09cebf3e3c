"""One real profile of a repository, against which many candidates are judged."""

import contextlib
import sys

from kernelhone.evals.judge import gates
from kernelhone.evals.judge.case import Case
from kernelhone.kernels.codebase import Codebase
from kernelhone.kernels.moves import Subject
from kernelhone.kernels.profiler import profile_workload
from kernelhone.ledger import Ledger, Run
from kernelhone.records import Candidate, Origin
from kernelhone.sandbox.isolation import means
from kernelhone.sandbox.local import LocalBackend
from kernelhone.sandbox.workspace import Workspaces
from kernelhone.settings import Settings
from tests.repos import make_repo, replaced


class Court:
    def __init__(self, repo, script, settings):
        self.repo, self.ledger = repo, Ledger.create(repo)
        self.run = Run(
            id=self.ledger.run_id,
            kind="optimize",
            command=[sys.executable, script],
            cwd=".",
            settings=settings,
            isolation=str(means()) if settings.isolation else "",
        )
        self.workspaces = Workspaces(self.ledger)
        self.backend = LocalBackend(self.ledger, self.run, self.workspaces)
        self.code = Codebase(self.workspaces.base)

    def open(self):
        self.profile, self.lab = profile_workload(
            self.backend, self.code, self.run, set(), lambda _: True, lambda _: None
        )

    def site(self, name):
        return next(site for site in self.profile.sites if site.root.name == name)

    def subject(self, name):
        site = self.site(name)
        return Subject(self.code, site, self.profile.device, {each.id: each.launches for each in site.captures})

    def edited(self, file, *pairs):
        return {file: replaced((self.repo / file).read_text(), *pairs).encode()}

    def judge(self, sources, until="correctness", record=None, **settings):
        origin = Origin(proposer="test", move="test")
        candidate = Candidate(
            number=1, site=None, title="", origin=origin, record=record, diff="", files=self.ledger.store(sources)
        )
        settings = self.run.settings.model_copy(update=settings)
        case = Case(candidate, sources, {}, self.workspaces.base, self.profile, settings, self.lab)
        for gate in list(gates.GATES)[: list(gates.GATES).index(until) + 1]:
            gates.hear(gate, case)
        return candidate


@contextlib.contextmanager
def court_for(folder, files, script="main.py", **settings):
    court = Court(make_repo(folder, files), script, Settings(**settings))
    with contextlib.closing(court.backend):
        court.open()
        yield court
        court.lab.close()
