"""The script that stands in for a workload, on real Triton."""

import re
import shlex
import subprocess
import sys

import pytest

from kernelhone import profile
from kernelhone.domain import TensorDomain
from kernelhone.evidence import Capture, Site, Symbol, TensorSpec
from kernelhone.publish.standalone import script
from tests.repos import ADD, answer, git, kernelhone, make_repo, write

PRIVATE = """\
import sys

import torch

sys.path.insert(0, "src")
from pkg.ops import DEVICE, add

x = torch.randn(512, device=DEVICE)
add(x, x + 1)
"""
CHECKING = """\
import torch


class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, pair, offsets, slots, dtype, mode):
        assert (x.shape, x.stride(), x.dtype) == ((6, 4), (1, 8), torch.bfloat16)
        assert pair[0].stride() == (0, 1) and torch.allclose(pair[0].sum(-1).cpu(), torch.ones(3)) and pair[1] == 2
        assert offsets.tolist() == [0, 2, 4, 6] and offsets.dtype == torch.int32
        assert len(set(slots.tolist())) == 5 and int(slots.max()) < 6
        assert (dtype, mode) == (torch.float16, "mean")
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        print("backward")
        return gradient, None, None, None, None, None
"""


def site_of(tensors, options, parameters):
    specs = [
        TensorSpec(shape=shape, strides=strides, dtype=dtype, item_bytes=4) for shape, strides, dtype, _ in tensors
    ]
    domains = [TensorDomain(**domain) for *_, domain in tensors]
    capture = Capture(id="c", calls=1, tensors=specs, domains=domains, options=options)
    root = Symbol(file="ops.py", name="Op")
    return Site(root=root, kind="autograd", kernels=[], parameters=parameters, launches=1, captures=[capture])


def test_script_keeps_strides_domains_and_options_and_goes_backward(tmp_path):
    tensors = [
        ([6, 4], [1, 8], "bfloat16", {"name": "x", "requires_grad": True}),
        ([3, 4], [0, 1], "float32", {"name": "pair[0]", "kind": "probabilities"}),
        ([4], [1], "int32", {"name": "offsets", "kind": "offsets", "bound": [6]}),
        ([5], [1], "int64", {"name": "slots", "kind": "indices", "bound": [6], "distinct": "everywhere"}),
    ]
    options = {"pair[1]": 2, "dtype": "torch.float16", "mode": "mean"}
    site = site_of(tensors, options, ["x", "pair", "offsets", "slots", "dtype", "mode"])
    write(tmp_path, {"ops.py": CHECKING, "reproduce.py": script({"ops.py": "ops"}, [site])})
    done = subprocess.run([sys.executable, "reproduce.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "backward" in done.stdout) == (0, True), done.stderr


@pytest.mark.parametrize(
    ("domain", "module"),
    [({"name": "x.weight"}, "ops"), ({"name": "x", "kind": "fixed"}, "ops"), ({"name": "x"}, "__main__")],
    ids=["an object", "values that are not known", "a site in the script"],
)
def test_no_script_is_made_for_a_call_that_cannot_be_written_out(domain, module):
    assert script({"ops.py": module}, [site_of([([4], [1], "float32", domain)], {}, ["x"])]) == ""


@pytest.mark.no_gpu
def test_dry_run_without_a_gpu_has_a_body_that_works_in_a_clone_without_the_users_script(tmp_path):
    repo = make_repo(tmp_path / "repo", {"src/pkg/__init__.py": "", "src/pkg/ops.py": ADD})
    write(repo, {"private.py": PRIVATE})
    patch = answer(kernelhone(repo, "optimize", "--json", "--", sys.executable, "private.py"))["patch"]
    assert "only an accepted change is published" in kernelhone(repo, "pr").stderr
    (result,) = answer(kernelhone(repo, "pr", "--dry-run", "--json"))["pull_requests"]
    assert (result["action"], "**not timed**" in result["body"], "Speed-up" in result["body"]) == (
        "skipped",
        True,
        False,
    )

    git(tmp_path, "clone", "--quiet", str(repo), str(clone := tmp_path / "clone"))
    git(clone, "switch", "--quiet", "--create", result["branch"])
    git(clone, "apply", patch), git(clone, "commit", "--quiet", "--all", "-m", "The change")
    *setup, command = re.search(r"```sh\n(.*?)\n```", result["body"], re.DOTALL)[1].splitlines()
    write(clone, {"reproduce.py": re.search(r"```python\n(.*?)```", result["body"], re.DOTALL)[1]})
    subprocess.run(["sh", "-ec", "\n".join(setup)], cwd=clone, check=True)
    words = [sys.executable if word == "python" else word for word in shlex.split(command)[2:]]
    judged = answer(kernelhone(clone, "verify", "--json", *words))
    assert (judged["verdict"], judged["correct"]) == ("unmeasured", True)


@pytest.mark.no_gpu
def test_no_script_is_made_if_it_would_lose_a_keyword_argument_or_a_part_of_one(tmp_path):
    extras = ["lo=(1.0, 2)", "lo=float('-inf')", "lo=(1.0, float('inf'))", "lo=torch.relu", "lo=()", "lo=x"]
    ops = ADD.replace("def add(x, y)", "def add(x, y, *, lo=None, hi=float('inf'))")
    calls = [f"x = torch.randn({64 + 16 * n})\nadd(x, x + 1, {extra})\n" for n, extra in enumerate(extras)]
    repo = make_repo(tmp_path, {"ops.py": ops, "main.py": "import torch\nfrom ops import add\n" + "".join(calls)})
    (site,) = profile([sys.executable, "main.py"], repo=repo).sites
    captures = sorted(site.captures, key=lambda capture: capture.tensors[0].shape)
    plain, *others = (script({"ops.py": "ops"}, [site.model_copy(update={"captures": [one]})]) for one in captures)
    assert "lo=(1.0, 2,)" in plain and others == [""] * 5
