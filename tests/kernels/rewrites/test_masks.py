"""The rewrites that decide a mask for a whole tile, on kernels that are only read, or run on NumPy's arrays."""

import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kernelhone.evidence import Compiled, Device, Launch, Line, Site, Symbol, TensorSpec
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.kernel import Kernel
from kernelhone.kernels.analysis.online_softmax import online_softmax
from kernelhone.kernels.launch.site_view import SiteView
from kernelhone.kernels.rewrites.table import REWRITES
from kernelhone.kernels.source.codebase import Codebase
from tests.kernels.rewrites.checks import first_edit
from tests.repos import replaced

SOURCE = """\
def launch(x, y, lengths, n, w):
    k[(8,)](x, y, lengths, n, w, FLAG=True, BM=32, BN=16, G=2)


@triton.jit
def exp(x):
    return tl.exp(x.to(tl.float32))


@triton.jit
def k(x, y, lengths, n, w, FLAG: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, G: tl.constexpr):
    pid = tl.program_id(0)
    length = tl.load(lengths + pid)
    rows = pid * BM + tl.arange(0, BM)
{body}
"""
SOFTMAX = """\
peak, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
count = 0
for start in range(0, n, BN):
    cols = start + tl.arange(0, BN)
    s = tl.dot(tl.load(x + rows[:, None] + cols[None, :]), tl.load(x + cols[:, None] + cols[None, :]))
    seen = rows[:, None] >= cols[None, :]
    s = tl.where(seen, s, -float("inf"))
    new = tl.maximum(peak, tl.max(s, 1))
    p = tl.exp(s - new[:, None])
    total = total * tl.exp(peak - new) + tl.sum(p, 1)
    peak = new
tl.store(y + rows, total + count)"""
MASKING, SEEN, LAST = 's = tl.where(seen, s, -float("inf"))', "rows[:, None] >= cols[None, :]", "peak = new"
CAUSAL_END = "tl.minimum(n, pid * BM + BM)"
WINDOW = "rows[:, None] - cols[None, :] < w"
KERNEL = Symbol(file="k.py", name="k")
FLOATS = TensorSpec(shape=[256, 256], strides=[256, 1], dtype="float32", item_bytes=4)
LAUNCH = Launch(
    kernel=KERNEL,
    caller=Line(file="k.py", line=2),
    grid=[8],
    scalars={"n": 256, "w": 40, "BM": 32, "BN": 16, "G": 2},
    constants={"FLAG": True},
    tensors={"x": FLOATS, "y": FLOATS, "lengths": FLOATS.model_copy(update={"dtype": "int32"})},
).model_copy(update={"compiled": Compiled.model_construct(num_warps=4, num_stages=3)})


@pytest.fixture(scope="module")
def rewritten(tmp_path_factory):
    """The source after each of these rewrites that applies."""
    base = tmp_path_factory.mktemp("masks")
    site, device = Site.model_construct(root=KERNEL, kernels=[KERNEL]), Device.model_construct(generation=None)

    def rewrite(source, *names):
        for name in names:
            view = SiteView(Codebase(base, {"k.py": source.encode()}), site, device, {"capture": [LAUNCH]}, {})
            for found in REWRITES[name](view):
                source = first_edit(found)["k.py"].decode()
        return source

    return rewrite


def source_of(body, *replacements):
    return SOURCE.format(body=textwrap.indent(replaced(body, *replacements), "    "))


@pytest.mark.parametrize(
    ("replacements", "shown"),
    [
        pytest.param((MASKING, "s += tl.where(seen, 0, -1e6)"), CAUSAL_END, id="a finite fill"),
        pytest.param((MASKING, 's = tl.where(~seen, float("-inf"), s) * w'), CAUSAL_END, id="inverted, then scaled"),
        pytest.param(("tl.exp(peak - new)", "exp(peak * w - new * w)"), CAUSAL_END, id="a library's own exp"),
        pytest.param((MASKING, f"if FLAG:\n        {MASKING}"), f"{CAUSAL_END} if FLAG else n", id="under a flag"),
        pytest.param((LAST, f"if FLAG:\n        s += 1\n    {LAST}"), f"{CAUSAL_END}\n", id="beside a flag"),
        pytest.param((SEEN, "(cols < length)[None, :]"), "tl.minimum(n, length)", id="a loaded length"),
        pytest.param((SEEN, WINDOW), "tl.maximum(pid * BM + 1 - w, 0) // BN", id="a window"),
        pytest.param(
            (SEEN, WINDOW, "    p = ", '    new = tl.where(new > -float("inf"), new, 0.0)\n    p = '),
            "range(n_skipped * BN, n, BN)",
            id="a window that guards against empty rows",
        ),
        pytest.param(
            ("s - new[:, None]", 's - tl.where(new == -float("inf"), 0.0, new)[:, None]'),
            CAUSAL_END,
            id="a guard against empty rows",
        ),
        pytest.param((LAST, f"{LAST}\n    tl.atomic_add(y + cols, tl.sum(p, 0))"), CAUSAL_END, id="an atomic of zeros"),
        pytest.param(
            (
                SEEN,
                WINDOW,
                "tl.load(x + cols[:, None] + cols[None, :])",
                "tl.load(x)\n        ",
                LAST,
                f"{LAST}\n    x = tl.advance(x, (0, BN))",
            ),
            "x = tl.advance(x, (0, n_skipped * BN))",
            id="a block pointer",
        ),
    ],
)
def test_loop_is_narrowed_however_its_mask_is_spelled(rewritten, replacements, shown):
    after = rewritten(source_of(SOFTMAX, *replacements), "skipped-tiles")
    assert shown in after
    assert rewritten(after, "skipped-tiles") == after


@pytest.mark.parametrize(
    "replacements",
    [
        pytest.param((MASKING, "s = tl.where(seen, s, 0.0)"), id="masked scores still have weight"),
        pytest.param((MASKING, "s += tl.where(seen, 0, -10.0)"), id="a small penalty"),
        pytest.param(
            (MASKING, "s += tl.where(seen, 0, -1e6)", SEEN, "cols < length"), id="a finite fill of empty rows"
        ),
        pytest.param((MASKING, "s += tl.where(seen, 0, -1e6)", SEEN, WINDOW), id="a finite fill outside a window"),
        pytest.param((MASKING, f"{MASKING} * -w"), id="a negative scale"),
        pytest.param((SEEN, f"({SEEN}) | (cols[None, :] % 64 == 0)"), id="global columns"),
        pytest.param((SEEN, "rows[:, None] * w >= cols[None, :]"), id="a factor of unknown sign"),
        pytest.param((SEEN, "cols[None, :] < tl.load(x + pid)"), id="a float bound"),
        pytest.param((SEEN, "cols[None, :] < n"), id="the loop's own bound"),
        pytest.param((LAST, f"{LAST}\n    count += 1"), id="iterations are counted"),
        pytest.param((LAST, f'{LAST}\n    count += tl.where(new == -float("inf"), 1, 0)'), id="empty ones are counted"),
        pytest.param((LAST, f"{LAST}\n    total *= 0.5"), id="the sum decays"),
        pytest.param((LAST, f"{LAST}\n    tl.store(y + cols, tl.sum(p, 0))"), id="zeros are stored"),
        pytest.param((MASKING, f"if length > 0:\n        {MASKING}"), id="a test at run time"),
        pytest.param((MASKING, f"if not FLAG:\n        {MASKING}"), id="a flag that is off"),
        pytest.param(
            (SEEN, WINDOW, "tl.sum(p, 1)", "tl.sum(p, 1) * G", LAST, f"{LAST}\n    G = G * 2"),
            id="a later iteration needs the skipped ones",
        ),
    ],
)
def test_loop_keeps_its_range_where_a_masked_tile_may_matter(rewritten, replacements):
    source = source_of(SOFTMAX, *replacements)
    assert rewritten(source, "skipped-tiles") == source


@pytest.mark.parametrize(("keys", "is_narrowed"), [("rows", True), ("(rows + w)", False)])
def test_loop_over_queries_starts_at_the_diagonal_if_a_finite_fill_leaves_each_a_key(rewritten, keys, is_narrowed):
    backward = (
        *(SEEN, f"cols[None, :] >= {keys}[:, None]", MASKING, "s = tl.where(seen, s, -1e9)"),
        *("tl.maximum(peak, tl.max(s, 1))", "tl.load(x + cols)", "new[:, None]", "new[None, :]"),
        *(" * tl.exp(peak - new)", "", LAST, "pass"),
    )
    assert ("n_skipped = pid * BM // BN" in rewritten(source_of(SOFTMAX, *backward), "skipped-tiles")) == is_narrowed


@pytest.mark.parametrize("names", [("skipped-tiles", "edge-tiles"), ("edge-tiles", "skipped-tiles")])
def test_tiles_are_skipped_and_edges_are_masked_in_either_order_and_only_once(rewritten, names):
    after = rewritten(source_of(SOFTMAX), *names)
    assert CAUSAL_END in after and "if start + BN - 1 > pid * BM:" in after
    assert rewritten(after, *names) == after


@pytest.mark.parametrize(
    "replacements",
    [
        pytest.param((SEEN, f"({SEEN}) & (tl.load(lengths + cols) > 0)[None, :]"), id="a loaded mask"),
        pytest.param((MASKING, "s = tl.where(seen & (s > 0), s * 2, 0.0)"), id="a test of the data"),
        pytest.param((MASKING, "s += tl.where(seen, 1.0, -1e6)"), id="kept scores change too"),
    ],
)
def test_mask_stays_on_every_tile_where_its_corners_do_not_decide_it(rewritten, replacements):
    source = source_of(SOFTMAX, *replacements)
    assert rewritten(source, "edge-tiles") == source


@pytest.mark.parametrize(
    ("stores", "returns"),
    [
        ("tl.store(y + rows, total, mask=rows < length)", True),
        ("tl.store(y + rows, total, mask=(rows < length) & (rows < n))", True),
        ("tl.store(y + rows, total, mask=rows < n)", False),
        ("tl.store(y + rows, tl.where(rows < length, total, 0.0))", False),
        ("tl.store(y + rows, total, mask=rows < length)\ntl.store(x + pid, 1.0)", False),
    ],
)
def test_program_returns_early_only_if_it_would_store_nothing(rewritten, stores, returns):
    after = rewritten(source_of(SOFTMAX, "tl.store(y + rows, total + count)", stores), "idle-programs")
    assert after.count("if pid * BM >= length:\n        return") == returns
    assert rewritten(after, "idle-programs") == after


@pytest.mark.parametrize(
    ("replacements", "is_split"),
    [
        pytest.param((), True, id="plain"),
        pytest.param(("s - new[:, None]", 's - tl.where(new == -float("inf"), 0.0, new)[:, None]'), True, id="guarded"),
        pytest.param(("tl.sum(p, 1)", "tl.sum(p * p, 1)"), False, id="weights are squared"),
        pytest.param(("tl.sum(p, 1)", "tl.sum(p + 1, 1)"), False, id="a term is not weighted"),
        pytest.param(("tl.exp(peak - new)", "tl.exp2(peak - new)"), False, id="another base"),
        pytest.param(("tl.exp(peak - new)", "tl.exp(peak - new) * 0.5"), False, id="the sum decays"),
        pytest.param(("s - new[:, None]", "s - new[None, :]"), False, id="the maximum of other rows"),
        pytest.param(("tl.max(s, 1)", "tl.max(s, 1) + total"), False, id="the scores follow the sum"),
        pytest.param((LAST, f"{LAST}\n    count = count * 2 + 1"), False, id="another recurrence"),
    ],
)
def test_loop_is_an_online_softmax_only_if_its_shares_can_be_merged(tmp_path, replacements, is_split):
    source = source_of(SOFTMAX, *replacements)
    flow = Flow(Kernel.find(Codebase(tmp_path, {"k.py": source.encode()}), KERNEL), LAUNCH)
    assert bool(online_softmax(flow, flow.loops[0])) == is_split


SUM = """\
total, first = tl.zeros((BM, 1), tl.int32), 0
for {loop}:
    cols = {first} + tl.arange(0, BN)
    i, j = rows[:, None], cols[None, :]
    weights = i * 7 + j * 3 + 1
    weights = tl.where({mask}, weights, 0)
    total += tl.dot(weights, cols[:, None] + 1)
    {advance}
tl.store(y + rows[:, None], total, mask=rows[:, None] < length + w)"""
LOOPS = [
    ("start in range(0, n, BN)", "start"),
    ("start in range(w, n, BN)", "start"),
    ("block in range(tl.cdiv(n, BN))", "block * BN"),
    ("block in range(1, tl.cdiv(n, BN), 2)", "block * BN"),
    ("_ in range(0, n, BN)", "first"),
]
SIDES = [
    ("i", "j"),
    ("i - j", "w"),
    ("j", "length"),
    ("i + length - n", "j + 1"),
    ("tl.abs(i - j)", "w"),
    ("2 * j", "i + w"),
    ("-j", "-(i // G) - w"),
    ("j + i % G", "w"),
    ("j", "tl.minimum(i, length)"),
]
COMPARISONS = st.builds(
    lambda sides, sign, inverted: f"{'~' if inverted else ''}({sides[0]} {sign} {sides[1]})",
    st.sampled_from(SIDES),
    st.sampled_from(["<", "<=", ">", ">="]),
    st.booleans(),
)


def results(source, seed):
    """What the kernel stores in a few launches, whose sizes differ from those that the rewrite saw."""
    random, stored = np.random.default_rng(seed), []
    for _ in range(60):
        pid, length, n, w = (int(random.integers(*span)) for span in ((0, 5), (0, 30), (0, 30), (-4, 12)))
        tl = SimpleNamespace(
            **{name: getattr(np, name) for name in ("arange", "zeros", "where", "dot", "abs", "minimum", "maximum")},
            constexpr=int,
            int32=int,
            cdiv=lambda a, b: int((a + b - 1) / b),
            program_id=lambda axis, pid=pid: pid,
            load=lambda pointer, length=length: length,
            store=lambda pointer, value, mask: stored.extend(zip(pointer[mask], value[mask], strict=True)),
        )
        names = {"tl": tl, "triton": SimpleNamespace(jit=lambda function: function)}
        exec(source, names)
        names["k"](0, 0, 0, n, w, True, *(int(size) for size in 2 ** random.integers(0, 4, size=3)))
    return stored


@settings(max_examples=40)
@example(LOOPS[0], ["(i - j < w)", "(i >= j)"], "&", 0)
@example(LOOPS[3], ["(i < j)", "(j - i > w)"], "|", 0)
@given(st.sampled_from(LOOPS), st.lists(COMPARISONS, min_size=1, max_size=2), st.sampled_from("&|"), st.integers(0, 99))
def test_derived_bounds_keep_every_result_for_any_sizes(rewritten, loop, comparisons, joint, seed):
    advance = "first += BN" if loop[1] == "first" else "pass"
    source = source_of(SUM.format(loop=loop[0], first=loop[1], advance=advance, mask=f" {joint} ".join(comparisons)))
    after = rewritten(source, "skipped-tiles", "edge-tiles", "idle-programs")
    assert results(after, seed) == results(source, seed), after
