from types import SimpleNamespace

import pytest

from kernelhone.agent.skill_signals import read_signals
from kernelhone.evidence import Launch, Site, Symbol
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.skills.loader import read_skills, triggered
from tests.repos import ROOT, write

SKILLS = ROOT / "kernelhone/skills"
PROFILE = SimpleNamespace(
    device=SimpleNamespace(can_time=True), host_bound=False, uses_graphs=False, uses_torch_compile=False
)
HEADER = "import triton\nimport triton.language as tl\n\n@triton.jit\ndef kernel(a, b, c, d, n, BLOCK: tl.constexpr):\n    i = tl.arange(0, BLOCK)\n"


def skills_with_examples(folder, file, kernels):
    """The skills with worked examples that load for a site that launches these kernels."""
    symbols = [Symbol(file=file, name=name) for name in kernels]
    launches = [Launch(kernel=symbol, caller=None, grid=[1], scalars={}, tensors={}) for symbol in symbols]
    site = Site(root=Symbol(file=file, name="site"), kind="function", kernels=symbols, parameters=[], launches=0)
    view = SimpleNamespace(site=site, code=Codebase(folder), launches={"call": launches})
    loaded = triggered(read_skills(None), read_signals(view, PROFILE, "safe", []))
    return [skill.name for skill, _ in loaded if any(skill.file.parent.glob("references/*.py"))]


@pytest.mark.parametrize(
    ("file", "kernels"),
    [
        ("gpu-attention/references/attention_forward.py", ["_attention_forward_kernel"]),
        ("gpu-attention/references/attention_backward.py", ["_key_value_gradient_kernel"]),
        ("gpu-attention/references/decode_attention.py", ["_split_kernel", "_merge_kernel"]),
        ("gpu-recurrences/references/gated_linear_attention.py", ["_chunk_kernel"]),
        ("gpu-matmul/references/persistent_matmul.py", ["_persistent_matmul_kernel"]),
        ("gpu-matmul/references/grouped_matmul.py", ["_grouped_matmul_kernel"]),
        ("gpu-matmul/references/int4_matmul.py", ["_int4_matmul_kernel", "_add_splits_kernel"]),
        ("gpu-losses-and-norms/references/cross_entropy.py", ["_cross_entropy_kernel"]),
        ("gpu-losses-and-norms/references/rms_norm.py", ["_rms_norm_forward_kernel", "_rms_norm_backward_kernel"]),
        ("gpu-pytorch-fusion/references/gated_activation.py", []),
    ],
)
def test_site_like_an_example_loads_only_that_examples_skill(file, kernels):
    assert skills_with_examples(SKILLS, file, kernels) == [file.split("/")[0]]


SCATTER = "    tl.atomic_add(a + tl.load(b + i), tl.load(c + i))"
GATHER = "    tl.store(a + i, tl.load(c + tl.load(b + i)))"
STEPS = """
    h = tl.zeros((BLOCK,), tl.float32)
    for t in range(n):
        h = h * tl.load(a + t * BLOCK + i) + tl.load(b + t * BLOCK + i)
        tl.store(c + t * BLOCK + i, h)
"""
ADVANCING_POINTERS = """
    for t in range(n):
        tl.store(b + i, tl.load(a + i) * 2)
        a += BLOCK
        b += BLOCK
"""
SET_UNDER_A_FLAG = """
    for t in range(n):
        x = tl.load(a + t * BLOCK + i)
        if d:
            y = x * x
        if d:
            x = x + y
        tl.store(b + t * BLOCK + i, x)
"""
ATTENTION_WITHOUT_DOTS = """
    tile = i[:, None] * BLOCK + i[None, :]
    s = tl.sum(tl.load(a + i)[None, :] * tl.load(b + tile), 1)
    p = tl.exp(s - tl.max(s, 0))
    tl.store(d + i, tl.sum(p[:, None] * tl.load(c + tile), 0) / tl.sum(p, 0))
"""
MATMUL_WITH_ACTIVATION = """
    tile = i[:, None] * BLOCK + i[None, :]
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for t in range(n):
        acc = tl.dot(tl.load(a + t + tile), tl.load(b + t + tile), acc)
    acc = acc * tl.sigmoid(acc)
    tl.store(c + tile, acc)
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (SCATTER, ["gpu-scatter"]),
        (GATHER, []),
        (STEPS, ["gpu-recurrences"]),
        (ADVANCING_POINTERS, []),
        (SET_UNDER_A_FLAG, []),
        (ATTENTION_WITHOUT_DOTS, ["gpu-attention"]),
        (MATMUL_WITH_ACTIVATION, ["gpu-matmul"]),
    ],
    ids=["scatter", "gather", "steps", "pointers", "flag", "attention without dots", "matmul with activation"],
)
def test_skill_follows_what_the_code_does(tmp_path, body, expected):
    write(tmp_path, {"ops.py": HEADER + body})
    assert skills_with_examples(tmp_path, "ops.py", ["kernel"]) == expected
