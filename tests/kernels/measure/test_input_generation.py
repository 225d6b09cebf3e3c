from hypothesis import given
from hypothesis import strategies as st

from kernelhone.evidence import Capture, Probe, TensorSpec
from kernelhone.kernels.measure.input_generation import fitted, resized_bytes, with_related_sizes


def capture(*shapes):
    specs = [TensorSpec(shape=shape, strides=[1] * len(shape), dtype="float32", item_bytes=4) for shape in shapes]
    return Capture(id="c", calls=1, tensors=specs)


@given(st.integers(2, 1 << 20), st.integers(16, 1 << 13), st.integers(1 << 16, 1 << 24))
def test_call_is_fitted_to_its_limit_past_a_weight_that_does_not_shrink(rows, width, limit_bytes):
    call = capture([rows, width], [width])
    assert resized_bytes(call, fitted(call, {}, limit_bytes)) <= limit_bytes


def test_packed_width_changes_with_its_size():
    call = capture([10, 128], [10, 64])
    assert with_related_sizes(call, Probe(capture="c", sizes={128: 125, 10: 3})).sizes == {128: 126, 64: 63, 10: 3}
    assert with_related_sizes(capture([10, 128]), Probe(capture="c", sizes={128: 125})) is None
