import pytest

from kernelhone import cancel
from kernelhone.evidence import Probe
from kernelhone.kernels.measure.worker_pool import call_of
from tests.harness import harness_for
from tests.repos import ADD, RUN_ADD


def test_worker_that_a_deadline_interrupts_answers_its_next_request(tmp_path):
    with harness_for(tmp_path, {"ops.py": ADD, "main.py": RUN_ADD}) as harness:
        site = harness.site("add")
        hanging = harness.edited("ops.py", "    n = x.numel()", "    import time\n    time.sleep(600)")
        worker = harness.workers.candidate(hanging).runner
        loaded = worker.sources()
        with cancel.within(0.1), pytest.raises(cancel.OutOfTime):
            worker.run(call_of(site, Probe(capture=site.captures[0].id)))
        assert worker.sources() == loaded
