from kernelhone.evidence import Symbol
from kernelhone.kernels.source.codebase import Codebase
from tests.repos import write

FILES = {
    "src/pkg/__init__.py": "from .ops import run as go\n",
    "src/pkg/sizes.py": "LIMIT = 8\nUNUSED = 1\ndef block(n):\n    return min(n, LIMIT)\n",
    "src/pkg/ops.py": "from . import sizes\nfrom pkg.sizes import *\ndef run(n):\n    return sizes.block(n)\ndef other(UNUSED):\n    return LIMIT + UNUSED\n",
    "main.py": "import pkg\nclass Model:\n    def forward(self):\n        return self.inner()\n    def inner(self):\n        return pkg.go(1)\n    def apart(self):\n        pass\n",
    "broken.py": "def LIMIT(:",
}


def names(symbols):
    return {symbol.name for symbol in symbols}


def test_reach_follows_methods_aliases_and_imports(tmp_path):
    write(tmp_path, FILES)
    reached = names(Codebase(tmp_path).reach([Symbol(file="main.py", name="Model.forward")]))
    assert reached >= {"Model.inner", "run", "block", "LIMIT"}
    assert not reached & {"Model.apart", "other", "UNUSED"}


def test_users_are_found_through_a_star_and_not_through_a_local(tmp_path):
    write(tmp_path, FILES)
    code = Codebase(tmp_path)
    assert names(code.users(Symbol(file="src/pkg/sizes.py", name="LIMIT"))) == {"block", "other"}
    assert not code.users(Symbol(file="src/pkg/sizes.py", name="UNUSED"))


def test_users_are_found_through_every_kind_of_import_and_other_files_are_not_parsed(tmp_path):
    imports = {
        "direct.py": ("from pkg.ops import run", "run"),
        "renamed.py": ("from pkg.ops import run as go", "go"),
        "dotted.py": ("import pkg.ops", "pkg.ops.run"),
        "exported.py": ("from pkg import run", "run"),
        "pkg/relative.py": ("from . import run", "run"),
        "through_a_star.py": ("from stars import run", "run"),
        "through_a_starred_module.py": ("from pkg import *", "ops.run"),
        "through_a_module.py": ("from modules import kernels", "kernels.run"),
    }
    write(tmp_path, {file: f"{line}\ndef user():\n    {call}()\n" for file, (line, call) in imports.items()})
    others = {
        "pkg/ops.py": "def run():\n    pass\nprint()\n",
        "pkg/__init__.py": "from .ops import *\n",
        "stars.py": "from pkg import *\n",
        "modules.py": "import pkg.ops as kernels\n",
        "own.py": "def run():\n    pass\ndef user():\n    run()\n",
        "nested.py": "if __name__ == '__main__':\n    from stars import *\n    run()\n",
        "longer.py": "from pkg.ops import rerun\n",
    }
    write(tmp_path, others)
    code = Codebase(tmp_path)
    assert {user.file for user in code.users(Symbol(file="pkg/ops.py", name="run")) if user.name == "user"} == {
        *imports
    }
    assert not any(
        code.users(Symbol(file="pkg/ops.py", name=name)) for name in code["pkg/ops.py"].symbols if name != "run"
    )
    assert not {"own.py", "longer.py"} & code._parsed.keys()


def test_files_behind_a_star_are_parsed_only_if_they_may_define_the_name(tmp_path):
    model = "def rotate(x):\n    return x\ndef {0}(x):\n    return rotate(x)\n"
    files = {f"zoo/{name}.py": model.format(name) for name in ("cat", "dog", "emu")}
    files |= {"zoo/__init__.py": "from .cat import *\nfrom .dog import *\nfrom .emu import *\n"}
    write(tmp_path, files | {"main.py": "import zoo\ndef run():\n    return zoo.cat_food, zoo.dog(1)\n"})
    code = Codebase(tmp_path)
    assert names(code.reach([Symbol(file="main.py", name="run")])) == {"run", "zoo", "dog", "rotate"}
    assert names(code.users(Symbol(file="zoo/dog.py", name="rotate"))) == {"dog"}
    assert not {"zoo/cat.py", "zoo/emu.py"} & code._parsed.keys()


def test_what_lies_behind_a_decorator_of_host_code_can_be_left_out(tmp_path):
    helpers = "def log():\n    pass\ndef traced(f):\n    log()\ndef configs():\n    return SIZES\nSIZES = []\n"
    kernel = "@triton.autotune(configs())\n@triton.jit\ndef kernel():\n    pass\n"
    write(tmp_path, {"ops.py": f"import triton\n{helpers}{kernel}@traced\ndef run():\n    kernel[1]()\n"})
    code, roots = Codebase(tmp_path), [Symbol(file="ops.py", name="run")]
    assert names(code.reach(roots) - code.reach_short_of_decorators(roots)) == {"log"}
