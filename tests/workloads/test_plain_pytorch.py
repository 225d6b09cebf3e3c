"""A workload with no Triton has the functions that fusion could help as its sites."""

import sys

import pytest

from kernelhone.agent.compile_offer import with_decorators
from kernelhone.evidence import Site, Symbol
from kernelhone.kernels.source.codebase import Codebase
from tests.models import HYPOTHESIS, Calls
from tests.repos import answer, kernelhone, make_repo, write

pytestmark = pytest.mark.no_gpu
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
    at = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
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
        gate_kernel[(triton.cdiv(a.numel(), 256),)](a, b, a, y, y, a.numel(), False)
        return y

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        da, db = torch.empty_like(a), torch.empty_like(b)
        gate_kernel[(triton.cdiv(a.numel(), 256),)](a, b, dy.contiguous(), da, db, a.numel(), True)
        return da, db

def gate(a, b):
    if a.shape == b.shape and a.dtype == b.dtype and a.is_contiguous() and b.is_contiguous():
        return Gate.apply(a, b)
    return torch.relu(a) * b
"""
COMMAND = ["--json", "--", sys.executable, "main.py"]


def test_functions_and_modules_are_ranked_by_what_fusion_could_save(tmp_path):
    repo = make_repo(tmp_path, {"layers.py": LAYERS, "main.py": MAIN})
    profile = answer(kernelhone(repo, "profile", *COMMAND))
    assert [site["root"]["name"] for site in profile["sites"]] == ["Norm.forward", "gate"]
    # In each of four steps, the result of relu is written and read back, and the backward pass costs twice as much again.
    assert profile["sites"][1]["fusible_bytes"] == 4 * 2 * 3 * (6 * 16 * 4)
    assert all(site["captures"] for site in profile["sites"]) and profile["clock"]["steps"] == 4


def test_layers_of_an_installed_package_are_found_too(tmp_path):
    write(tmp_path / "site-packages", {"layers/__init__.py": LAYERS})
    repo = make_repo(tmp_path / "app", {"main.py": MAIN})
    words = ["profile", "--json", "--", f"PYTHONPATH={tmp_path / 'site-packages'}", sys.executable, "main.py"]
    assert answer(kernelhone(repo, *words))["sites"][0]["root"] == {
        "file": "layers/__init__.py",
        "name": "Norm.forward",
    }


@pytest.mark.slow
def test_model_writes_a_forward_and_a_backward_kernel(tmp_path, server):
    repo = make_repo(tmp_path, {"layers.py": LAYERS, "main.py": MAIN})

    def reply(request):
        if "site `gate`" not in str(request):
            return Calls(("stop", {"stop": "another time"}))
        return Calls(HYPOTHESIS, ("edit", {"edits": [{"file": "layers.py", "new": FUSED}]}), ("submit", {}))

    server.script += [reply] * 2
    (candidate,) = answer(kernelhone(repo, "optimize", "--model", "m", *COMMAND, KERNELHONE_DRAFTS="1"))["candidates"]
    assert (candidate["verdict"], candidate["correct"]) == ("unmeasured", True), candidate["reason"]
    assert "requires_grad" in server.told(1) and "return gate(self.up(" in str(server.requests)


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
