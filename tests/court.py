"""The product's court, with what tests need to make candidates for it."""

import sys

from kernelhone.evals.suites import court
from kernelhone.kernels.subject import Subject
from kernelhone.settings import Settings
from tests.repos import make_repo, replaced


class Court(court.Court):
    def site(self, name):
        return next(site for site in self.profile.sites if site.root.name == name)

    def subject(self, name):
        site = self.site(name)
        return Subject(self.code, site, self.profile.device, {each.id: each.launches for each in site.captures})

    def edited(self, file, *pairs):
        return {file: replaced((self.repo / file).read_text(), *pairs).encode()}


def court_for(folder, files, script="main.py", **settings):
    return Court(make_repo(folder, files), [sys.executable, script], Settings(**settings)).opened()
