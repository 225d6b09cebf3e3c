"""Everything that the page shows of one run, read from its ledger."""

from dataclasses import dataclass

from kernelhone.conversations import Conversation
from kernelhone.errors import InputError
from kernelhone.ledger import Ledger, Run
from kernelhone.publish.page.roofline import Roofline, roofline
from kernelhone.publish.page.sites import Ranking, ranking
from kernelhone.publish.page.timings import Pairs, end_to_end_pairs
from kernelhone.publish.page.tree import SiteBranch, branches
from kernelhone.publish.profile import host_bound_notice
from kernelhone.publish.summary import isolation_notice, spending, unchecked_notices
from kernelhone.records import Candidate, Interval


@dataclass(frozen=True)
class Section:
    heading: str
    run: Run
    candidates: list[Candidate]
    cautions: list[str]
    patch: str
    pairs: Pairs | None
    ranking: Ranking | None
    roofline: Roofline | None
    branches: list[SiteBranch]
    conversations: list[Conversation]
    spending: str

    @property
    def outcome(self) -> str:
        return (self.run.verdict or "profiled") if self.run.finished else "unfinished"

    @property
    def gain(self) -> Interval | None:
        """The ratio for the headline. Only an accepted run has one, since any ratio would be read as a speed-up."""
        return self.run.end_to_end.speedup if self.run.end_to_end and self.outcome == "accepted" else None


@dataclass(frozen=True)
class Unreadable:
    heading: str
    why: str
    outcome: str = "unreadable"
    gain: None = None


def _cautions(run: Run, candidates: list[Candidate]) -> list[str]:
    """The notes that qualify the verdict, and so must not be folded away inside a candidate."""
    finalists = [candidate for candidate in candidates if candidate.is_finalist]
    cautions = [host_bound_notice(run.profile)] if run.profile else []
    cautions += [f"Candidate {found.number}: {warning}." for found in finalists for warning in found.warnings]
    cautions += unchecked_notices(run, candidates)
    cautions.append(isolation_notice(run))
    return list(dict.fromkeys(filter(None, cautions)))


def read_section(heading: str, ledger: Ledger) -> Section:
    run, candidates = ledger.run(), ledger.candidates()
    return Section(
        heading=heading,
        run=run,
        candidates=candidates,
        cautions=_cautions(run, candidates),
        patch=str(ledger.patch.relative_to(ledger.repo)) if ledger.patch.exists() else "",
        pairs=end_to_end_pairs(run),
        ranking=ranking(run.profile) if run.profile else None,
        roofline=roofline(run.profile) if run.profile else None,
        branches=branches(run, candidates),
        conversations=ledger.conversations(),
        spending="its replies were replayed" if run.settings.replay else spending(ledger.usage(), run.settings),
    )


def try_section(heading: str, ledger: Ledger) -> Section | Unreadable:
    try:
        return read_section(heading, ledger)
    except InputError as error:
        return Unreadable(heading, str(error))
