import operator

from hypothesis import given
from hypothesis import strategies as st

from kernelhone.evidence import Launch, Symbol
from kernelhone.kernels.ir.range_analysis import overflowing_offset

OPERATIONS = {"addi": operator.add, "muli": operator.mul, "subi": operator.sub}


def offset_in(body, programs=1, index=None, **scalars):
    ttir = "module {\n  tt.func public @k(%x: !tt.ptr<f32>) {\n" + "\n".join(body) + "\n    tt.return\n  }\n}\n"
    launch = Launch(kernel=Symbol(file="a.py", name="k"), caller=None, grid=[programs], scalars=scalars, tensors={})
    return overflowing_offset(ttir, launch, index, ["x"])


@given(
    st.integers(1, 1 << 20),
    st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(1, 1 << 14))),
    st.integers(0, 6),
)
def test_overflow_is_found_exactly_where_32_bits_wrap(programs, steps, widen_at):
    body, value, kind, wraps = ["%v0 = tt.get_program_id x : i32"], programs - 1, "i32", False
    for number, (name, constant) in enumerate(steps):
        kind = "i64" if number >= widen_at else kind
        body += [
            f"%c{number} = arith.constant {constant} : {kind}",
            f"%v{number + 1} = arith.{name} %v{number}, %c{number} : {kind} loc(#loc3)",
        ]
        value = OPERATIONS[name](value, constant)
        wraps |= kind == "i32" and not -(1 << 31) <= value < 1 << 31
    body += [f"%p = tt.addptr %x, %v{len(steps)} : !tt.ptr<f32>, {kind}"]
    assert offset_in(body, programs) == (abs(value) if wraps else None)


def test_offset_that_grows_in_a_loop_is_taken_at_its_last_iteration():
    body = [
        "%c0 = arith.constant 0 : i32",
        "%c1 = arith.constant 1 : i32",
        "%r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%q = %x, %o = %c0) -> (!tt.ptr<f32>, i32)  : i32 {",
        "%p = tt.addptr %q, %o : !tt.ptr<f32>, i32",
        "%next = arith.addi %o, %stride : i32",
        "scf.yield %q, %next : !tt.ptr<f32>, i32",
        "}",
    ]
    assert offset_in(body, n=2048, stride=1 << 20) is None
    assert offset_in(body, n=2049, stride=1 << 20) == 1 << 31


def test_branch_not_taken_and_unknown_values_are_not_blamed():
    squared = ["%o = arith.muli %a, %a : i32", "%p = tt.addptr %x, %o : !tt.ptr<f32>, i32"]
    guarded = ["%small = arith.cmpi slt, %a, %limit : i32", "scf.if %small {", *squared, "} else {", "}"]
    assert [offset_in(guarded, a=1 << 16, limit=limit) for limit in (100, 1 << 17)] == [None, 1 << 32]
    loaded = ["%a = tt.load %x : !tt.ptr<i32>", *squared]
    assert [offset_in(loaded, index=index) for index in (None, 1 << 16)] == [None, 1 << 32]
    # A tensor that the site makes for itself holds no index of the caller's.
    assert offset_in(["%a = tt.load %scratch : !tt.ptr<i32>", *squared], index=1 << 16) is None
