"""A workload with no Triton has the functions that fusion could help as its sites."""

import sys

import pytest

from kernelhone.agent import runs
from kernelhone.agent.compile_offer import with_decorators
from kernelhone.evals.judge.checks import cpu_callers
from kernelhone.evals.judge.stages import scope
from kernelhone.evidence import Site, Symbol
from kernelhone.kernels.source.codebase import Codebase
from tests.harness import harness_for
from tests.models import HYPOTHESIS, Calls
from tests.repos import answer, kernelhone, make_repo, write

LAYERS = """\
import torch


class Norm(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width))

    def forward(self, x):
        variance = x.pow(2).mean(-1, keepdim=True)
        return self.weight * (x * torch.rsqrt(variance + 1e-6))


def gate(a, b):
    return torch.relu(a) * b


class Block(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up = Norm(width), torch.nn.Linear(width, width)

    def forward(self, x):
        return gate(self.up(self.norm(x)), x)
"""
MAIN = """\
import torch
from layers import Block

def train_step(model, optimizer, x):
    loss = (model(x) - 1).square().mean()
    loss.backward()
    optimizer.step()
    return loss

model = Block(16)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(4):
    train_step(model, optimizer, torch.randn(6, 16, requires_grad=True))
"""
FUSED = """\
import triton
import triton.language as tl

@triton.jit
def gate_kernel(a_ptr, b_ptr, dy_ptr, y_ptr, db_ptr, n, BACKWARD: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * 2048 + tl.arange(0, 2048)
    a, b = tl.load(a_ptr + at, mask=at < n), tl.load(b_ptr + at, mask=at < n)
    if BACKWARD:
        dy = tl.load(dy_ptr + at, mask=at < n)
        tl.store(y_ptr + at, tl.where(a <= 0, 0, dy * b), mask=at < n)
        tl.store(db_ptr + at, dy * tl.where(a < 0, 0, a), mask=at < n)
    else:
        tl.store(y_ptr + at, tl.where(a < 0, 0, a) * b, mask=at < n)

class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        y = torch.empty_like(a)
        gate_kernel[(triton.cdiv(a.numel(), 2048),)](a, b, a, y, y, a.numel(), False)
        return y

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        da, db = torch.empty_like(a), torch.empty_like(b)
        gate_kernel[(triton.cdiv(a.numel(), 2048),)](a, b, dy.contiguous(), da, db, a.numel(), True)
        return da, db

def gate(a, b):
    is_plain = a.shape == b.shape and a.dtype == b.dtype and a.is_contiguous() and b.is_contiguous()
    if is_plain and not torch.compiler.is_compiling():
        return Gate.apply(a, b)
    return torch.relu(a) * b
"""
COMMAND = ["--json", "--", sys.executable, "main.py"]


@pytest.mark.no_gpu
def test_functions_and_modules_are_ranked_by_what_fusion_could_save(tmp_path):
    repo = make_repo(tmp_path, {"layers.py": LAYERS, "main.py": MAIN})
    profile = answer(kernelhone(repo, "profile", *COMMAND))
    assert [site["root"]["name"] for site in profile["sites"]] == ["Norm.forward", "gate"]
    # In each of four steps, the result of relu is written and read back, and the backward pass costs twice as much again.
    assert profile["sites"][1]["fusible_bytes"] == 4 * 2 * 3 * (6 * 16 * 4)
    assert all(site["captures"] for site in profile["sites"]) and profile["clock"]["steps"] == 4


@pytest.mark.no_gpu
@pytest.mark.parametrize("trains", [True, False])
def test_function_is_replayed_with_the_gradients_that_reached_it(tmp_path, trains):
    repo = make_repo(
        tmp_path, {"layers.py": LAYERS, "main.py": MAIN if trains else MAIN.replace("loss.backward()", "")}
    )
    with runs.begun(runs.Request("profile", repo, [sys.executable, "main.py"], {}), print) as runner:
        runner.finish()
        timed = [site.captures[0].id for site in runner.context.profile.sites]
        with_gradients = {folder.parent.name for folder in runner.context.ledger.work.rglob("gradients")}
    assert {capture in with_gradients for capture in timed} == {trains}


@pytest.mark.no_gpu
def test_layers_of_an_installed_package_are_found_too(tmp_path):
    write(tmp_path / "site-packages", {"layers/__init__.py": LAYERS})
    repo = make_repo(tmp_path / "app", {"main.py": MAIN})
    words = ["profile", "--json", "--", f"PYTHONPATH={tmp_path / 'site-packages'}", sys.executable, "main.py"]
    assert answer(kernelhone(repo, *words))["sites"][0]["root"] == {
        "file": "layers/__init__.py",
        "name": "Norm.forward",
    }


@pytest.mark.slow
@pytest.mark.no_gpu
def test_model_writes_a_forward_and_a_backward_kernel(tmp_path, server):
    repo = make_repo(tmp_path, {"layers.py": LAYERS, "main.py": MAIN})

    def reply(request):
        if "site `gate`" not in str(request):
            return Calls(("stop", {"stop": "another time"}))
        return Calls(HYPOTHESIS, ("edit", {"edits": [{"file": "layers.py", "new": FUSED}]}), ("submit", {}))

    server.script += [reply] * 2
    candidate, *_ = answer(kernelhone(repo, "optimize", "--model", "m", *COMMAND, KERNELHONE_DRAFTS="1"))["candidates"]
    assert (candidate["verdict"], candidate["correct"]) == ("unmeasured", True), candidate["reason"]
    assert "caller on the CPU" in str(candidate["warnings"])
    assert "requires_grad" in server.told(1) and "return gate(self.up(" in str(server.requests)


EAGER_BACKWARD = """\
        if torch.is_grad_enabled():
            return torch.autograd.grad(torch.relu(a) * b, (a, b), dy, create_graph=True)
        da, db ="""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    main = "import layers, torch\nlayers.gate(*torch.randn(2, 6, 16, requires_grad=True).clone()).sum().backward()\n"
    with harness_for(tmp_path_factory.mktemp("gate"), {"layers.py": LAYERS, "main.py": main}, site=["gate"]) as harness:
        yield harness


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("backward", "correct", "is_warned"),
    [
        ("        da, db =", True, True),
        (EAGER_BACKWARD, True, False),
        (
            EAGER_BACKWARD.replace("a) * b, (a, b), dy,", "a) * b.detach() + a.relu().detach() * b, (a, b), dy,"),
            False,
            False,
        ),
    ],
    ids=["no_path", "right_path", "wrong_path"],
)
def test_second_derivatives_are_right_or_their_loss_is_told(gate, backward, correct, is_warned):
    fused = FUSED.replace("        da, db =", backward)
    candidate = gate.judge(gate.edited("layers.py", "def gate(a, b):\n    return torch.relu(a) * b\n", fused))
    assert (candidate.correct, "second derivatives" in str(candidate.warnings)) == (correct, is_warned), (
        candidate.ruling
    )


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("test", "is_warned"), [("True", True), ("(a.is_cuda or triton.knobs.runtime.interpret)", False)]
)
def test_kernel_that_would_fail_a_caller_on_the_cpu_is_told(gate, test, is_warned):
    fused = FUSED.replace("if is_plain and", f"if {test} and is_plain and")
    case = gate.case(gate.edited("layers.py", "def gate(a, b):\n    return torch.relu(a) * b\n", fused))
    scope.rule(case)
    cpu_callers.warn(case)
    assert ("caller on the CPU" in str(case.candidate.warnings)) == is_warned


@pytest.mark.no_gpu
def test_second_derivatives_that_the_workload_takes_must_be_right(tmp_path):
    main = """\
import layers, torch
a, b = (torch.randn(6, 16, requires_grad=True) for _ in range(2))
(slope,) = torch.autograd.grad(layers.gate(a, b).square().sum(), a, create_graph=True)
slope.square().sum().backward()
"""
    with harness_for(tmp_path, {"layers.py": LAYERS, "main.py": main}, site=["gate"]) as harness:
        candidate = harness.judge(harness.edited("layers.py", "def gate(a, b):\n    return torch.relu(a) * b\n", FUSED))
    assert candidate.correct is False and "second order" in candidate.ruling.reason


@pytest.mark.gpu
def test_every_tool_measures_on_a_gpu_and_the_best_draft_is_judged(tmp_path, server):
    main = """\
        import torch
        from layers import gate

        a, b, dy = (torch.randn(8192, 4096, device="cuda", dtype=torch.bfloat16).requires_grad_() for _ in range(3))
        for _ in range(200):
            torch.autograd.grad(gate(a, b), (a, b), dy.detach())
    """
    repo = make_repo(tmp_path, {"layers.py": LAYERS, "main.py": main})
    server.script += [
        Calls(HYPOTHESIS, ("edit", {"edits": [{"file": "layers.py", "new": FUSED}]})),
        Calls(("tune", {}), ("probe", {"probe": {"sizes": {"8192": 1000}}})),
        Calls(("counters", {"counters": "kernels"}), ("counters", {"counters": "lines"})),
    ]
    result = kernelhone(repo, "optimize", "--model", "m", *COMMAND, KERNELHONE_DRAFTS="1")
    print(result.stderr, *(server.told(turn) for turn in range(1, len(server.requests))), sep="\n\n")
    assert "× as fast as the version to beat" in server.told(1) and "µs: `gate_kernel" in server.told(1)
    assert "Tuning: " in server.told(2) and "Your draft takes" in server.told(2)
    assert answer(result)["verdict"] == "accepted" and "× in its microbenchmark" in result.stderr
    assert "dram_bytes" in server.told(3) and "% of `gate_kernel`, layers.py:" in server.told(3)


def test_torch_compile_is_one_line_for_each_function(tmp_path):
    write(tmp_path, {"layers.py": LAYERS})
    roots = [Symbol(file="layers.py", name=name) for name in ("Norm.forward", "gate")]
    sites = [Site(root=root, kind="function", kernels=[], parameters=[], launches=0) for root in roots]
    expected = LAYERS.replace(
        "    def forward(self, x):\n        var", "    @torch.compile\n    def forward(self, x):\n        var"
    )
    assert with_decorators(Codebase(tmp_path), sites) == {
        "layers.py": expected.replace("def gate", "@torch.compile\ndef gate").encode()
    }


@pytest.mark.no_gpu
def test_model_can_search_an_installed_package_and_is_told_when_its_kernel_never_ran(tmp_path, server):
    write(tmp_path / "site-packages", {"layers/__init__.py": f"# Generated, so do not edit.\n\n\n{LAYERS}"})
    repo = make_repo(tmp_path / "app", {"main.py": MAIN})
    guarded = FUSED.replace("if is_plain and", "if a.is_cuda and is_plain and")
    edit = ("edit", {"edits": [{"file": "layers/__init__.py", "new": guarded}]})
    server.script += [Calls(("search", {"search": "^def gate"}), HYPOTHESIS, edit), Calls(("stop", {"stop": "enough"}))]
    words = ["--package", "layers", "--site", "gate", "--", f"PYTHONPATH={tmp_path / 'site-packages'}", *COMMAND[2:]]
    kernelhone(repo, "optimize", "--model", "m", *words, KERNELHONE_DRAFTS="1")
    told = str(server.requests[-1])
    assert "Generated, so do not edit" in told and "layers/__init__.py:17: def gate" in told
    assert "never run `gate_kernel`" in told
