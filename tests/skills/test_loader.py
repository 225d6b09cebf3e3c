import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelhone.errors import InputError
from kernelhone.kernels.rewrites.table import REWRITES
from kernelhone.skills.loader import read_skills, triggered
from kernelhone.skills.triggers import Signals, Trigger
from tests.repos import write

ALWAYS = ["gpu-performance-evidence", "gpu-code-optimizer"]


def loaded(folder=None, **signals):
    return {skill.name: why for skill, why in triggered(read_skills(folder), Signals(**signals))}


def test_evidence_loads_first_and_nothing_loads_without_its_trigger():
    assert list(loaded(measured=True, limit="memory", roof_fraction=0.95)) == [*ALWAYS, "gpu-memory-fusion-layout"]


def test_reason_holds_the_figure_that_fired():
    assert loaded(limit="memory", spill_bytes=96)["gpu-kernel-execution"] == "spill_bytes > 0 (spill_bytes is 96)"


def test_every_rewrite_is_called_for_by_a_skill():
    skills = read_skills(None)
    assert len(skills) == 13
    assert {name for skill in skills for name in skill.rewrites} == REWRITES.keys()


def test_users_skill_loads_as_windows_saves_it(tmp_path):
    text = (
        "---\nname: ours\ndescription: Größen.\nlicense: MIT\nmetadata:\n  trigger: has_dot\n  author: us\n---\nBody\n"
    )
    write(tmp_path, {"ours/SKILL.md": text.replace("\n", "\r\n").encode("utf-8-sig")})
    assert "ours" in loaded(tmp_path, has_dot=True)
    assert "ours" not in loaded(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# No front matter", "front matter"),
        ("---\nname: [\n---\n", "bad skill"),
        ("---\nname: ours\n---\n", "`description`"),
        ("---\nname: other\ndescription: d\n---\n", "not that of its folder"),
        ("---\nname: ours\ndescription: d\nmetadata: {trigger: speed > 1}\n---\n", "`speed` is no signal"),
        ("---\nname: ours\ndescription: d\nmetadata: {trigger: limit > 1}\n---\n", "cannot be compared"),
        ("---\nname: ours\ndescription: d\nmetadata: {trigger: 'print(1)'}\n---\n", "is not a signal"),
        ("---\nname: ours\ndescription: d\nmetadata: {rewrites: magic}\n---\n", "`magic` is no rewrite"),
    ],
)
def test_bad_skill_is_named_with_its_cause(tmp_path, text, cause):
    write(tmp_path, {"ours/SKILL.md": text})
    with pytest.raises(InputError, match=cause) as error:
        read_skills(tmp_path)
    assert "ours/SKILL.md" in str(error.value)


CONDITIONS = st.recursive(
    st.sampled_from(["has_dot", "has_loop", "candidates > 1", "limit == 'memory'", "widest_block <= 64"]),
    lambda inner: (
        st.builds("not ({})".format, inner)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=5,
)


@given(
    CONDITIONS,
    st.builds(
        Signals, has_dot=st.booleans(), candidates=st.integers(0, 3), limit=st.sampled_from(["memory", "launch"])
    ),
)
def test_trigger_means_what_it_would_in_python(text, signals):
    assert bool(Trigger(text).why(signals)) == eval(text, signals.model_dump())
