"""Makes one candidate of changes to different kernels of a site, so that the judge checks the site once."""

from kernelhone.agent.proposers.base import Proposal
from kernelhone.agent.proposers.rules.history import MOVE_SEPARATOR
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.records import Record
from kernelhone.sandbox.repo import patches

_SENTENCES = ("observed_mapping", "bad_relation", "changed_relation", "new_cost", "guard_and_fallback")
_LISTS = ("preconditions", "predicted_evidence", "degrees_of_freedom")


def _joint_record(first: Record, second: Record) -> Record:
    """The first's record with the second's claims added. The first's falsifier stands for both."""
    fields = {name: " ".join(dict.fromkeys([getattr(first, name), getattr(second, name)])) for name in _SENTENCES}
    lists = {
        name: getattr(first, name) + [item for item in getattr(second, name) if item not in getattr(first, name)]
        for name in _LISTS
    }
    effect, further = first.predicted_effect, second.predicted_effect
    if effect.ratio and further.ratio:
        effect = effect.model_copy(update={"ratio": 1 / max(1 / effect.ratio + 1 / further.ratio - 1, 0.01)})
    return first.model_copy(update=fields | lists | {"predicted_effect": effect})


def combined(code: Codebase, first: Proposal, second: Proposal) -> Proposal | None:
    """Both proposals as one, or None if they edit the same lines."""
    sources = first.sources | second.sources
    for file in first.sources.keys() & second.sources.keys():
        if (merged := patches.merge(code.content(file), first.sources[file], second.sources[file])) is None:
            return None
        sources[file] = merged
    assert first.record and second.record
    origin = first.origin.model_copy(update={"move": f"{first.origin.move}{MOVE_SEPARATOR}{second.origin.move}"})
    return Proposal(f"{first.title}; {second.title}", origin, _joint_record(first.record, second.record), sources)
