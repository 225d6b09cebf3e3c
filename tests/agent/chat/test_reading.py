"""What a chat makes of a line with no model."""

import pytest

from kernelhone.agent.chat import naming, terms
from kernelhone.agent.chat.commands import read_line
from kernelhone.agent.chat.history import Chat, ChatHistory
from kernelhone.errors import InputError
from kernelhone.evidence import Symbol
from tests.publish import ledgers


def terms_after(folder, *lines):
    history = ChatHistory(folder, Chat(id="a", cwd=".", command=["true"]))
    for line in lines:
        new = terms.Terms.after(read_line(line, has_model=False), history)
        history.chat.constraints, history.chat.flags = new.constraints, new.flags
    return new


@pytest.mark.parametrize(
    "line",
    [
        "bit-exact is not required",
        "is it bit-exact?",
        "why are there no atomics?",
        "make it faster, keep it bit-exact",
        "is it faster?",
    ],
)
def test_free_text_is_the_models_to_read(line):
    assert read_line(line, has_model=True) is None
    with pytest.raises(InputError, match="only /constraints sets a constraint"):
        read_line(line, has_model=False)


@pytest.mark.parametrize(
    "constraint",
    ["same_bits", "spill_bytes == 0", "peak_bytes <= baseline", "registers < 0.5 × baseline in add_kernel"],
)
def test_constraint_is_added_and_lifted_as_it_is_shown(tmp_path, constraint):
    lines = ["/constraints add atomics==0", *[f"/constraints add {constraint}"] * 2]
    assert sorted(terms.listed(terms_after(tmp_path, *lines).constraints)) == ["atomics == 0", constraint]
    for lifted, left in ((f"lift {constraint}", ["atomics == 0"]), ("lift atomics", [constraint]), ("clear", [])):
        assert terms.listed(terms_after(tmp_path, *lines, f"/constraints {lifted}").constraints) == left


def test_setting_goes_back_to_the_repositorys_own(tmp_path):
    (tmp_path / "kernelhone.toml").write_text('budget = "2m"\n')
    lines = ["/set budget 1h", "/set tolerance 1e-3", "/set shapes 8=16,4=2 8=32"]
    changed = terms.described(terms_after(tmp_path, *lines).settings)
    assert changed == {"shapes": "8=16,4=2 8=32", "tolerance": "0.001", "budget": "3600s", "tests": "none"}
    restored = terms_after(tmp_path, *lines, "/set budget", "/set tolerance", "/set shapes none")
    assert (restored.flags, restored.settings.budget) == ({}, 120)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/constraints add speed > 2", "The metrics are"),
        ("/constraints add registers <=", "cannot read"),
        ("/constraints add registers =< 64", "relation"),
        ("/constraints lift atomics", "is not a constraint"),
        ("/set isolation false", "cannot set `isolation`"),
        ("/set tolerance 2", "less than 1"),
        ("/set shapes 1024", "CAPTURED=NEW"),
        ("/set tests no-such-program", "no-such-program"),
    ],
)
def test_bad_constraint_or_setting_is_refused(tmp_path, line, words):
    with pytest.raises(InputError, match=words):
        terms_after(tmp_path, line)


def function_for(line):
    profile = ledgers.profile()
    names = ("RMSNormFunction", "fused_add_rms_norm", "layer_norm", "_geglu_forward")
    profile.sites = [ledgers.site_and_kernel(name, 10, 1e6)[0] for name in names]
    profile.callers = [Symbol(file="layers.py", name="Block.forward")]
    subject = read_line(line, has_model=False).subject
    return None if naming.is_the_whole(subject) else naming.find_function(subject, profile).name


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("make rms norm faster", "RMSNormFunction"),
        ("Can you speed up the LayerNorm kernel, please?", "layer_norm"),
        ("optimize geglu", "_geglu_forward"),
        ("make block.forward run faster", "Block.forward"),
        ("make it faster", None),
        ("speed my kernels up", None),
        ("optimize", None),
    ],
)
def test_request_keeps_to_the_function_that_it_names(line, name):
    assert function_for(line) == name


@pytest.mark.parametrize(
    ("line", "words"),
    [("make the norm faster", "several functions"), ("make softmax faster", "no site"), ("optimize glu", "no site")],
)
def test_request_that_names_no_one_function_starts_nothing(line, words):
    with pytest.raises(InputError, match=words):
        function_for(line)
