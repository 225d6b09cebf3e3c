import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelhone.errors import DraftError
from kernelhone.kernels.source.apply_edit import Edit, apply
from kernelhone.kernels.tuning.markers import settled

NAMES = st.sampled_from(["f", "g", "h", "größe"])


def run(content):
    exec(compile(content, "ops.py", "exec"), names := {})
    return names


@given(
    st.lists(NAMES, unique=True, min_size=1),
    NAMES,
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_definition_replaces_its_namesake_and_nothing_else(names, name, line_end, encoding):
    text = "import os\n" + "".join(f"\n\n# On {old}.\ndef {old}():\n    return 0\n" for old in names)
    content = text.replace("\n", line_end).encode(encoding)
    edited = apply(Edit(file="ops.py", new=f"import math\ndef {name}():\n    return math.e\n"), content)
    results = {function: run(edited)[function]() > 0 for function in {*names, name}}
    assert results == {function: function == name for function in results}
    assert edited[:3] == content[:3] and edited.count(b"\n") == edited.count(line_end.encode())
    assert all(f"# On {old}.".encode() in edited for old in names)


def test_class_keeps_the_methods_that_are_left_out():
    content = b"class A:\n    def f(self):\n        return 1\n\n    def g(self):\n        return 2\n"
    made = run(
        apply(
            Edit(file="ops.py", new="class A:\n  def g(self):\n    return self.h()\n  def h(self):\n    return 3\n"),
            content,
        )
    )["A"]()
    assert (made.f(), made.g()) == (1, 3)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"old": "b = 1", "new": ""}, "occurs 0 times"),
        ({"old": "a = 1", "new": ""}, "occurs 2 times"),
        ({"new": "def f(:"}, "does not parse"),
        ({"new": "print(1)"}, "not a definition"),
    ],
)
def test_edit_that_does_not_fit_says_why(edit, words):
    with pytest.raises(DraftError, match=words):
        apply(Edit(file="ops.py", **edit), b"a = 1\na = 1\n")


MEMBERS = b"""class Norm(Function):
    @staticmethod
    def forward(ctx, x):
        def inner():
            pass

A, B = 1, 2
if A:
    def f(): pass
else:
    def f(): pass
"""


@pytest.mark.parametrize(
    ("new", "words"),
    [
        ("    @staticmethod\n    def forward(ctx, x): pass", "`forward` belongs inside `Norm`"),
        ("def forward(ctx, x): pass", "`forward` belongs inside `Norm`"),
        ("@staticmethod\ndef backward(ctx, x): pass", "belongs inside a class"),
        ("def inner(): pass", "belongs inside `forward`"),
        ("class Norm(Module):\n    def forward(self): pass", "bases or decorators of `Norm`"),
        ("@final\nclass Norm(Function):\n    pass", "bases or decorators of `Norm`"),
        ("A = 3", "together with other names"),
        ("def f(): return 1", "the file defines `f` more than once"),
        ("C = 1\nC = 2", "it defines `C` more than once"),
    ],
)
def test_definition_with_no_clear_place_is_refused(new, words):
    with pytest.raises(DraftError, match=words):
        apply(Edit(file="ops.py", new=new), MEMBERS)


def test_function_may_share_a_methods_name_if_the_edit_uses_it():
    new = "def forward(x):\n    return 7\nclass Norm(Function):\n    def forward(x):\n        return forward(x)\n"
    assert run(apply(Edit(file="ops.py", new=new), b"Function = object\n" + MEMBERS))["Norm"].forward(0) == 7


ONE, TWO = (f"def f():\n    return {number}\n" for number in (1, 2))
TENFOLD, HUNDREDFOLD = (f"f = times({factor})(f)\n" for factor in (10, 100))


@pytest.mark.parametrize(
    ("present", "new", "result"),
    [
        ("", TWO + TENFOLD, 20),
        (ONE, TWO + TENFOLD, 20),
        (ONE, TENFOLD, 10),
        (ONE + TENFOLD, TWO, 20),
        (ONE + TENFOLD, HUNDREDFOLD, 100),
        (ONE + TENFOLD, TWO + HUNDREDFOLD, 200),
    ],
)
def test_function_and_the_assignment_that_wraps_it_are_replaced_apart(present, new, result):
    content = f"times = lambda factor: lambda g: lambda: factor * g()\n{present}result = f()\n".encode()
    edited = apply(Edit(file="ops.py", new=new), content)
    assert run(edited)["result"] == result and edited.count(b"def f") == 1


def test_comprehensions_variable_is_no_definition():
    edited = apply(Edit(file="ops.py", new="SIZES = [2 * n for n in (1, 2)]\nn = 5"), b"SIZES = [n for n in (1, 2)]\n")
    assert (run(edited)["SIZES"], run(edited)["n"]) == ([2, 4], 5)


@given(
    st.lists(st.lists(st.integers(-5, 5000), min_size=1, max_size=8), min_size=1, max_size=4),
    st.sampled_from(["", "'µ×', "]),
)
def test_markers_become_their_first_numbers(configs, lead):
    markers = ", ".join(f"tune({', '.join(map(str, numbers))})" for numbers in configs)
    (result,) = settled({"ops.py": f"def f():\n    return [{lead}{markers}]  # tune(1)\n".encode()}).values()
    assert run(result)["f"]()[1 if lead else 0 :] == [numbers[0] for numbers in configs]
    assert result.endswith(b"# tune(1)\n") and "tune" not in ast.unparse(ast.parse(result))


def test_files_own_tune_is_left_alone():
    draft = {"ops.py": b"from x import tune\ndef f():\n    return tune(1, 2)\n"}
    assert settled(draft) == draft


@pytest.mark.parametrize("marker", ["tune()", "tune(n)", "tune(1.5)", "tune(1,\n2)", "tune(*sizes)"])
def test_bad_marker_is_refused(marker):
    with pytest.raises(DraftError, match="tune"):
        settled({"ops.py": f"def f():\n    return {marker}\n".encode()})
