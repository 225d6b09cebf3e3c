"""The Python API takes a callable with example inputs, also one that a notebook has defined."""

import subprocess
import sys
import textwrap

import pytest

import kernelhone
from tests import repos
from tests.repos import git, write

pytestmark = pytest.mark.no_gpu
SHELL = """\
import sys
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in sys.argv[1:]:
    (outcome := shell.run_cell(cell, store_history=True)).raise_error()
print(shell.display_formatter.format(outcome.result)[0]["text/markdown"])
"""


def notebook(folder, *cells):
    """Runs cells in IPython, and returns the Markdown that the last one shows."""
    command = [sys.executable, "-c", SHELL, *map(textwrap.dedent, cells)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_function_of_the_repository_is_judged_on_its_examples(add_repo):
    write(add_repo, {"ops.py": repos.ADD.replace("x + y, mask", "x - y, mask")})
    cell = """\
        import kernelhone, torch
        from ops import add
        x = torch.randn(300)
        kernelhone.verify(None, add, inputs=[(x, x), {"x": x[:7], "y": x[7:14]}], against="HEAD")
    """
    shown = notebook(add_repo, cell)
    assert "rejected" in shown and "```text" in shown
    assert git(add_repo, "status", "--short") == " M ops.py\n"


@pytest.mark.slow
def test_cells_become_a_module_and_the_result_shows_its_patch(tmp_path):
    model = """\
        SCALE, UNUSED = 0.5, open(__import__("os").devnull)

        class Twice(torch.nn.Module):
            def forward(self, x):
                return add(x, x) * SCALE
    """
    shown = notebook(
        tmp_path, repos.ADD, model, "import kernelhone\nkernelhone.optimize(Twice(), inputs=(torch.randn(512),))"
    )
    assert "unmeasured" in shown and "```diff" in shown and "+++ b/notebook.py" in shown


def test_function_outside_any_repository_is_profiled_in_a_copy(tmp_path):
    write(tmp_path, {"ops.py": repos.ADD})
    cell = "import kernelhone, torch, ops\nkernelhone.profile(ops.add, inputs=(torch.ones(64), torch.ones(64)))"
    assert "add_kernel" in notebook(tmp_path, cell)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: kernelhone.profile(3), "`command` must be"),
        (lambda: kernelhone.profile(["python", 3]), "`command` must be"),
        (lambda: kernelhone.profile("main.py", repo=None), "`repo` must be"),
        (lambda: kernelhone.profile("main.py", settings={"budget": 3}), "`settings` must be"),
        (lambda: kernelhone.profile("main.py", progress=True), "`progress` must be"),
        (lambda: kernelhone.profile("main.py", inputs=(1,)), "for a callable"),
        (lambda: kernelhone.profile(len), "needs `inputs`"),
        (lambda: kernelhone.profile(lambda x: x, inputs=(1,)), "cannot be saved"),
        (lambda: kernelhone.verify(None, "main.py"), "either a patch or `against`"),
        (lambda: kernelhone.Settings(policy="quick"), "bad setting `policy`"),
    ],
)
def test_bad_argument_is_an_input_error(call, cause):
    with pytest.raises(kernelhone.InputError, match=cause):
        call()


def test_alias_of_a_method_and_the_newest_class_without_methods_are_written_out(tmp_path):
    options = "import dataclasses\n\n@dataclasses.dataclass\nclass Options:\n    scale: int = {}\n"
    code = """\
        class Scaling:
            @classmethod
            def apply(cls, x):
                return x * Options().scale

        scaled = Scaling.apply
    """
    show = """\
        from IPython.display import Markdown
        from kernelhone.kernels.callables.definitions import module_of

        exec(module_of(["scaled"]), module := {"__name__": "os"})
        Markdown(str(module["scaled"](7)))
    """
    assert notebook(tmp_path, options.format(2), code, options.format(3), show).split()[-1] == "21"


def test_local_wrapper_is_judged_in_the_repository_with_the_callers_import_path(tmp_path):
    repo = repos.make_repo(tmp_path / "repo", {"lib/ops.py": repos.ADD})
    write(repo, {"lib/ops.py": repos.ADD.replace("x + y, mask", "x - y, mask")})
    write(tmp_path, {"elsewhere/scales.py": "SCALE = 2\n", "elsewhere/colorsys.py": "raise ImportError\n"})
    cell = """\
        import sys, kernelhone, torch
        sys.path += ["lib", "../elsewhere"]
        import colorsys, ops, scales

        def step(x):
            return ops.add(x, x + colorsys.ONE_THIRD) * scales.SCALE

        kernelhone.verify(None, step, inputs=(torch.randn(300),), against="HEAD")
    """
    assert "Verdict: rejected" in notebook(repo, cell)
    assert git(repo, "status", "--short") == " M lib/ops.py\n"
