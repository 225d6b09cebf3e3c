"""Repositories that put code of their own between `kernel[grid](...)` and Triton."""

import pytest

from kernelhone.errors import DeclinedError
from kernelhone.kernels.constants.places import ConfigEntry, Keyword
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.rewrites.config import launch_options
from tests.harness import harness_for
from tests.repos import HEADER, replaced

WRAPPERS = """\
import triton
from triton.runtime.autotuner import Autotuner

_run = Autotuner.run


def locked(tuner, *args, **kwargs):
    return _run(tuner, *args, **kwargs)


Autotuner.run = locked


class Remembering(Autotuner):
    def run(self, *args, **kwargs):
        return self.launch(args, kwargs)

    def launch(self, args, kwargs):
        return super().run(*args, **kwargs)


def remembered(configs):
    return lambda kernel: Remembering(kernel, kernel.arg_names, configs, [], None, None)


class Counted:
    def __init__(self, kernel):
        self.kernel, self.count = kernel, 0

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            self.count += 1
            return self.kernel[grid](*args, **kwargs)

        return launch
"""
CONFIGS = "[triton.Config({}, num_warps=warps) for warps in (2, 8)]"
DECORATORS = {
    "patched": f"@triton.autotune({CONFIGS}, key=[])",
    "subclassed": f"@remembered(configs={CONFIGS})",
    "closure": "@Counted",
    "called": "",
    "assigned": "",
    "tuned_apart": "",
    "unpacked": "",
}


WRAPPED_LATER = {
    "called": [f"triton.autotune({CONFIGS}, key=[])"],
    "assigned": ["triton.jit", "triton.heuristics({'BLOCK': lambda args: args['BLOCK']})"],
}


def operation(name):
    tuned = "\n".join(f"{name}_kernel = {wrap}({name}_kernel)" for wrap in WRAPPED_LATER.get(name, []))
    if name == "tuned_apart":
        tuned = f"if triton:\n    {name}_kernel = triton.autotune({CONFIGS}, key=[])({name}_kernel)"
    arguments = "*[x, y], x.numel()" if name == "unpacked" else "x, y, x.numel()"
    return f"""
{DECORATORS[name]}
{"" if name == "assigned" else "@triton.jit"}
def {name}_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


{tuned}


def {name}(x):
    y = torch.empty_like(x)
    {name}_kernel[(triton.cdiv(x.numel(), 64),)]({arguments}, BLOCK=64)
    return y
"""


OPS = f"{HEADER}\nfrom wrappers import Counted, remembered\n" + "".join(map(operation, DECORATORS))
MAIN = "import ops, torch\n" + "".join(f"ops.{name}(torch.randn(200, device=ops.DEVICE))\n" for name in DECORATORS)


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with harness_for(
        tmp_path_factory.mktemp("wrapped"), {"wrappers.py": WRAPPERS, "ops.py": OPS, "main.py": MAIN}
    ) as it:
        yield it


@pytest.mark.parametrize("name", ["patched", "subclassed", "closure", "called", "assigned"])
def test_launch_belongs_to_the_function_that_wrote_it(harness, name):
    (instance,) = harness.site_view(name).instances
    assert instance.call_site.function.name == name and {"x", "y"} <= instance.launch.beside.keys()
    assert harness.site(name).indirect == []


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("patched", ConfigEntry),
        ("subclassed", ConfigEntry),
        ("closure", Keyword),
        ("called", ConfigEntry),
        ("assigned", Keyword),
        ("tuned_apart", ConfigEntry),
        ("unpacked", Keyword),
    ],
)
def test_launch_is_given_warps_only_if_no_autotuner_gives_them(harness, name, kind):
    (rewrite,) = launch_options.find(harness.site_view(name))
    assert [type(place) for place in rewrite.constants["num_warps"].places] == [kind]


@pytest.mark.parametrize("name", ["subclassed", pytest.param("called", marks=pytest.mark.slow)])
def test_new_configuration_of_an_autotuner_that_is_no_plain_decorator_is_judged(harness, name):
    (rewrite,) = launch_options.find(harness.site_view(name))
    assert harness.judge(rewrite.edit(rewrite.seeds[0], Guard())).correct


def copied(harness, name):
    builder = PatchBuilder(harness.site_view(name).instances[0].call_site, Guard(), suffix="copy")
    builder.parameter("UNUSED", "7")
    return builder.finish(harness.profile.device)


@pytest.mark.parametrize("name", ["assigned", pytest.param("called", marks=pytest.mark.slow)])
def test_copy_of_a_kernel_is_wrapped_as_the_kernel_is(harness, name):
    sources = copied(harness, name)
    assert sources["ops.py"].decode().count(f"\n{name}_kernel_copy = ") == len(WRAPPED_LATER[name])
    assert harness.launches(name, sources)[0].scalars["UNUSED"] == 7
    assert harness.judge(sources).correct


def test_kernel_that_is_wrapped_under_a_condition_is_not_copied(harness):
    with pytest.raises(DeclinedError, match="not defined once"):
        copied(harness, "tuned_apart")


@pytest.mark.parametrize("name", ["patched", "subclassed", "closure", "called", "assigned"])
def test_tuner_reaches_a_variant_of_the_wrapped_kernel(harness, name):
    edited = replaced(OPS, operation(name), replaced(operation(name), "2 * tl.load", "tl.exp(at * 1.0) * tl.load"))
    (old,), (new,) = harness.launches(name), harness.launches(name, {"ops.py": edited.encode()})
    assert old.compiled.code_sha256 != new.compiled.code_sha256
