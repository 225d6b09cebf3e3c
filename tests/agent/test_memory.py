"""What one run learned reaches the next, and another repository's code does not."""

import shutil
import stat

import pytest

from kernelhone import cache
from kernelhone.agent import memory
from kernelhone.errors import InputError
from kernelhone.kernels.scratch.scratch_repo import init_repo
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.records import Candidate, GateResult, Interval, Origin
from kernelhone.settings import Settings, load_settings
from tests.harness import harness_for
from tests.repos import ADD, RUN_ADD, git, make_repo, write


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(tmp_path_factory.mktemp("memory"), {"ops.py": ADD, "main.py": RUN_ADD}) as opened:
        yield opened


def test_another_repository_learns_only_of_built_in_rewrites_unless_the_user_allows_more(harness, tmp_path):
    device, (site,), code = harness.profile.device, harness.profile.sites, Codebase(harness.ledger.pinned)
    common = {"site": site.id, "record": None, "files": {}, "diff": "+secret = 1\n"}
    won = {"passed": ["mechanism"], "alone": Interval(ratio=2, low=1.9, high=2.1, samples=8)}
    lost = {"ruling": GateResult(verdict="rejected", gate="correctness", reason="secret is wrong")}
    for number, (move, ending) in enumerate(
        [("line 1", won), ("pipelining of secret_kernel in add", won), ("line 2", lost)], 1
    ):
        origin = Origin(proposer="any", move=move)
        harness.ledger.save(Candidate(number=number, title=f"secret {number}", origin=origin, **common, **ending))
    memory.keep_lessons(harness.ledger, harness.run.model_copy(update={"profile": harness.profile}), code)

    def recalled(repo, device=device, run=harness.run, **settings):
        return memory.recall(memory.identity(repo, run), device, site, code, Settings(**settings))

    assert [lesson.is_win for lesson in recalled(harness.ledger.repo)] == [True, True, False]
    (shared,) = recalled(tmp_path)
    assert recalled(harness.ledger.repo, run=harness.run.model_copy(update={"root_commit": "another"})) == [shared]
    assert (shared.idea, shared.speedup) == ("The built-in pipelining.", 2)
    assert "secret" not in shared.site + shared.outcome + shared.diff
    assert recalled(tmp_path, share_memory=True) == recalled(harness.ledger.repo)
    assert recalled(tmp_path, memory=False) == recalled(tmp_path, device.model_copy(update={"name": "another"})) == []
    assert stat.S_IMODE(cache.location().stat().st_mode) == 0o600


def test_repository_is_told_from_others_that_have_had_its_path(tmp_path):
    first = memory.root_commit(repo := make_repo(tmp_path / "workspace", {"ops.py": ADD}))
    git(repo, "commit", "--quiet", "--allow-empty", "-m", "Go on")
    assert memory.root_commit(repo) == first
    shutil.rmtree(repo)
    second = memory.root_commit(make_repo(repo, {"ops.py": ""}))
    shutil.rmtree(repo / ".git")
    uncommitted = memory.root_commit(init_repo(repo))
    assert len({first, second, uncommitted, ""}) == 4 and memory.root_commit(init_repo(repo)) == uncommitted


def test_repository_cannot_allow_sharing(tmp_path):
    write(tmp_path, {"kernelhone.toml": "share-memory = true"})
    with pytest.raises(InputError, match="KERNELHONE_SHARE_MEMORY"):
        load_settings(tmp_path, {})
