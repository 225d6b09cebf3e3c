import pytest

from kernelhone.errors import InputError
from kernelhone.kernels.profiling.sites import SiteFinder
from kernelhone.kernels.profiling.timing_mode import TimingMode, read_metric
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.sandbox.protocol import Trace
from kernelhone.settings import Settings

SCRIPT = b"""\
def op(x):
    kernel[1](x)
def step(x):
    for layer in range(8):
        op(x)
for epoch in range(2):
    for batch in batches:
        step(batch)
while True:
    graph.replay()
op(x)
"""


def clock(tmp_path, lines, repeats, replayed=0, benched=0, **settings):
    """The clock chosen for one launch with this stack. `repeats` is by the line of each loop or function."""
    stack = [{"file": "a.py", "line": line} for line in lines]
    launch = {"kernel": {"file": "a.py", "name": "kernel"}, "device_name": "kernel", "stack": stack, "count": 100}
    trace = Trace(
        interpreter=None, launches=[launch], replays=[{"stack": [{"file": "a.py", "line": 10}], "count": replayed}],
        packages={}, escaped=[], benched=benched, torch_compiled=False, compile_error="", peak_device_bytes=0,
        device_times={}, busy_us=0, idle_us=0,
    )  # fmt: skip
    code = Codebase(tmp_path, {"a.py": SCRIPT})
    timing_mode = TimingMode(code, SiteFinder(code, ["a.py"], set()), [trace], Settings(**settings))
    source = code["a.py"]
    nodes = [
        source.definition(mark.symbol.name) if mark.loop is None else source.loops(mark.symbol.name)[mark.loop]
        for mark in timing_mode.marks
    ]
    return timing_mode.clock(
        {number: repeats.get(node.lineno, 0) for number, node in enumerate(nodes)}, was_stopped=False
    )


def test_step_is_the_outermost_loop_that_repeats_enough(tmp_path):
    assert "20 steps of the loop at a.py:7" in clock(tmp_path, [8, 5, 2], {6: 2, 7: 20, 4: 160}).description


def test_graph_replays_are_the_steps_where_they_do_the_work(tmp_path):
    assert "a.py:9" in clock(tmp_path, [8, 5, 2], {7: 20, 9: 50}, replayed=90).description


def test_calls_of_the_site_are_the_steps_where_the_loop_is_a_librarys(tmp_path):
    assert "100 steps of `op`" in clock(tmp_path, [11, 2], {1: 100}).description


def test_workload_that_does_not_repeat_is_timed_whole(tmp_path):
    assert clock(tmp_path, [11, 2], {1: 1}).mode == "command"


def test_benchmark_script_is_timed_by_the_call(tmp_path):
    assert clock(tmp_path, [8, 5, 2], {7: 20}, benched=95).mode == "calls"


def test_named_step_wins(tmp_path):
    assert "of `step`" in clock(tmp_path, [8, 5, 2], {7: 20, 3: 20}, benched=95, step="step").description
    with pytest.raises(InputError, match="--step missing"):
        clock(tmp_path, [8, 5, 2], {}, step="missing")


@pytest.mark.parametrize(
    ("output", "figure"),
    [("t=900\nt=10\nt=12\n", 12), ("t=1,250.5", 1250.5), ("t=3e-2", 0.03), ("t=0", None), ("t=nan", None), ("", None)],
)
def test_metric_is_the_median_of_what_is_printed(output, figure):
    assert read_metric(r"t=(\S+)", output) == figure
