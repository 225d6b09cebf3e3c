import pytest

from kernelhone.kernels.constants.config_lists import own_list
from kernelhone.kernels.source.codebase import Codebase


@pytest.mark.parametrize(
    ("before", "given", "elsewhere", "is_own"),
    [
        ("TABLE = [A, B]", "TABLE", "", True),
        ("TABLE: list = [A, B]", "TABLE", "", True),
        ("def table():\n    'The configurations.'\n    return [A, B]", "table()", "", True),
        ("TABLE = [A, B]\nother = autotune(TABLE)", "TABLE", "", False),
        ("TABLE = [A, B]", "TABLE", "from ops import TABLE\nother = autotune(TABLE)", False),
        ("TABLE = SHARED = [A, B]", "TABLE", "", False),
        ("TABLE = [A, B]\nif hip:\n    TABLE = [A]", "TABLE", "", False),
        ("TABLE = [(64, 2)]", "as_configs(TABLE)", "", False),
        ("def table():\n    if hip:\n        return [A]\n    return [A, B]", "table()", "", False),
        ("@as_configs\ndef table():\n    return [(64, 2)]", "table()", "", False),
    ],
)
def test_list_takes_a_configuration_only_if_this_autotuner_alone_gets_it(tmp_path, before, given, elsewhere, is_own):
    (tmp_path / "ops.py").write_text(f"{before}\n@autotune({given})\ndef kernel():\n    pass\n")
    (tmp_path / "more.py").write_text(elsewhere)
    code = Codebase(tmp_path)
    found = own_list(code, "ops.py", code["ops.py"].definition("kernel").decorator_list[0].args[0])
    assert bool(found) is is_own
