from kernelhone.evals.judge.alone import runs_the_same
from kernelhone.evals.judge.case import Case
from kernelhone.evidence import Probe
from tests.court import court_for
from tests.repos import ADD, RUN_ADD

LAUNCH = "    add_kernel[(triton.cdiv(n, 128),)](x, y, out, n, BLOCK=128)\n"
GUARDED = """    if n >= 512:
        add_kernel[(triton.cdiv(n, 128),)](x, y, out, n, BLOCK=128, num_warps=2)
        return out
    if n < 100:
        x = x.clone()
"""


def test_only_a_call_that_the_guard_leaves_alone_runs_the_same(tmp_path):
    with court_for(tmp_path, {"ops.py": ADD, "main.py": RUN_ADD}) as court:
        edited = court.edited("ops.py", LAUNCH, GUARDED + LAUNCH)
        case = Case(
            court.judge(edited, until="scope"),
            edited,
            {},
            court.workspaces.base,
            court.profile,
            court.run.settings,
            court.lab,
        )
        probes = [Probe(capture=court.site("add").captures[0].id, sizes={512: size}) for size in (1024, 256, 64)]
        assert [runs_the_same(case, each) for each in probes] == [False, True, False]
