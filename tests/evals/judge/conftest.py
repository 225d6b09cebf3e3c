import pytest

from tests.court import court_for
from tests.evals.judge.workload import FILES


@pytest.fixture(scope="session")
def court(tmp_path_factory):
    with court_for(tmp_path_factory.mktemp("judge"), FILES) as opened:
        yield opened
