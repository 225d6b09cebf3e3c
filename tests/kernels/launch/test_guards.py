from hypothesis import given
from hypothesis import strategies as st

from kernelhone.kernels.launch.guards import Guard, TimedShape, narrow
from kernelhone.kernels.tuning.width_ranges import TimedWidth, within_sizes, within_widths

SIZES = st.sampled_from([1, 64, 512, 4096, 32768])
SHAPES = st.lists(
    st.builds(TimedShape, st.fixed_dictionaries({"rows": SIZES, "cols": SIZES}), st.booleans(), st.booleans()),
    max_size=9,
)


@given(SHAPES)
def test_guard_admits_what_is_needed_and_nothing_that_loses(shapes):
    if (guard := narrow(shapes)) is None:
        return
    for shape in shapes:
        admitted = eval(str(guard) or "True", dict(shape.terms))
        assert admitted == guard.admits(shape.terms)
        assert not admitted if shape.loses else admitted or not shape.needed
    assert all(low != high or low <= 512 for low, high in guard.bounds.values())


def timed_shape(rows, cols, loses=False, needed=False):
    return TimedShape({"rows": rows, "cols": cols}, loses, needed)


def test_edges_are_the_last_shapes_that_did_not_lose():
    shapes = [
        timed_shape(32768, 1024, needed=True),
        timed_shape(8192, 1024),
        timed_shape(256, 1024, True),
        timed_shape(16384, 2048),
        timed_shape(8192, 8192, True),
    ]
    guard = narrow(shapes)
    assert guard.bounds == {"rows": (8192, None), "cols": (None, 2048)}


def test_change_that_never_loses_needs_no_guard():
    assert str(narrow([timed_shape(8, 8, needed=True), timed_shape(1, 8)])) == ""


def test_one_exact_shape_is_no_guard():
    assert narrow([timed_shape(8, 8, needed=True), timed_shape(8, 4, True), timed_shape(8, 16, True)]) is None


def test_one_small_width_is_a_guard_if_other_sizes_may_vary():
    def guard_around(width):
        gaining = [timed_shape(4096, width, needed=True), timed_shape(1024, width)]
        return narrow([*gaining, timed_shape(4096, width // 2, True), timed_shape(4096, width * 2, True)])

    assert (str(guard_around(128)), guard_around(2048)) == ("cols == 128", None)


def test_two_names_for_one_size_cannot_pin_it_between_them():
    sizes = [(8, False, True), (4, True, False), (16, True, False)]
    assert (
        narrow([TimedShape({"n": size, "x.shape[-1]": size}, loses, needed) for size, loses, needed in sizes]) is None
    )


def test_shape_too_short_to_show_a_loss_is_left_out_where_a_guard_can():
    gaining = [timed_shape(4096, 64, needed=True), timed_shape(1024, 64)]
    assert str(narrow([*gaining, TimedShape({"rows": 32, "cols": 64}, False, False, unclear=True)])) == "rows >= 1024"


def test_shape_too_short_to_show_a_loss_does_not_cost_the_change():
    same_sizes = TimedShape({"rows": 4096, "cols": 64}, False, False, unclear=True)
    shapes = [timed_shape(4096, 64, needed=True), timed_shape(1024, 64), timed_shape(32, 64, loses=True), same_sizes]
    assert str(narrow(shapes)) == "rows >= 1024"


@given(SHAPES, st.lists(st.booleans(), min_size=9, max_size=9))
def test_ending_a_guard_near_its_widths_keeps_every_timed_shape_on_its_side(shapes, are_flat):
    if (guard := narrow(shapes)) is None:
        return
    timed = [
        TimedWidth(None if is_flat else shape.terms["cols"], shape.terms, {shape.terms["cols"]})
        for shape, is_flat in zip(shapes, are_flat, strict=False)
    ]
    ended = within_widths(guard, timed)
    assert [ended.admits(shape.terms) for shape in shapes] == [guard.admits(shape.terms) for shape in shapes]


def test_guard_keeps_a_flat_call_that_is_longer_than_any_row():
    shapes = [TimedWidth(width, {"n": n}, {n}) for width, n in ((256, 256), (1024, 1024), (None, 3000))]
    assert str(within_widths(Guard(), shapes)) == "256 <= n <= 4096"


def test_dispatch_ends_near_each_size_that_no_gain_varied():
    def terms(batch, channels, side):
        return {"x.shape[0]": batch, "x.shape[1]": channels, "x.shape[2]": side, "x.element_size()": 2}

    guard = Guard({"x.shape[0]": (None, 1), "x.shape[1]": (32, None)})
    gains = [terms(1, 512, 8), terms(1, 2048, 8), terms(1, 4, 224)]
    assert str(within_sizes(guard, gains)) == "x.shape[0] <= 1 and x.shape[1] >= 32 and x.shape[2] <= 16"
