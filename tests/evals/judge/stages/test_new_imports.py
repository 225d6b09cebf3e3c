from tests.harness import harness_for
from tests.repos import ADD, replaced

MAIN = "import torch\nfrom ops import DEVICE, add\n\nx = torch.randn(64, device=DEVICE)\nadd(x, x)\n"


def test_new_import_that_hides_a_name_from_code_that_never_runs_leaves_the_verdict_open(tmp_path, few_probes):
    ops = f"{ADD}\n\ndef never_run(a):\n    return pow(a, 2, 5)\n"
    with harness_for(tmp_path, {"ops.py": ops, "main.py": MAIN}) as harness:
        edited = replaced(
            ops, "import torch\n", "from math import pow\nimport torch\n", "BLOCK=128", "BLOCK=int(pow(2, 7))"
        )
        candidate = harness.judge({"ops.py": edited.encode()})
    assert candidate.correct is None and "`never_run`" in candidate.ruling.reason
