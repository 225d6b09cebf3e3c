"""One Python file as a table of symbols. It is parsed, never imported."""

import ast
import functools
import importlib.util
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NoReturn

from kernelhone import limits
from kernelhone.errors import InputError

MODULE = "<module>"
Function = ast.FunctionDef | ast.AsyncFunctionDef
LoopNode = ast.For | ast.While


def decode(content: bytes, file: str) -> str:
    """The file's text as Python reads it: in its declared encoding, and with newlines for its line ends."""
    try:
        return importlib.util.decode_source(content)
    except (SyntaxError, UnicodeError) as error:
        raise InputError(f"cannot decode {file}: {error}", "Save it as UTF-8, or declare its encoding.") from None


def span(node: Any) -> range:
    """The lines of a node, with those of its decorators."""
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    return range(first, node.end_lineno + 1)


def last_name(node: ast.AST) -> str:
    """The last part of a name: `load` for each of `load`, `tl.load` and `tl.load(...)`."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def first_name(node: ast.AST) -> str:
    """The first part of a dotted name: `tl` for both `tl` and `tl.math.exp`. It is empty for any other node."""
    return first_name(node.value) if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def calls(node: ast.AST, *names: str) -> list[ast.Call]:
    found = [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)]
    return [call for call in found if not names or last_name(call) in names]


def loads(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Load)}


def stores(node: ast.AST) -> set[str]:
    if isinstance(node, Function | ast.ClassDef):
        return {node.name}
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store)}


def parameters(function: Function) -> list[str]:
    return [parameter.arg for parameter in [*function.args.posonlyargs, *function.args.args]]


def is_kernel(node: ast.AST | None) -> bool:
    return isinstance(node, ast.FunctionDef) and any(last_name(decorator) == "jit" for decorator in node.decorator_list)


def is_launch(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)


def is_text(statement: ast.stmt) -> bool:
    """Whether the statement is a docstring, or another bare constant."""
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def all_statements(tree: ast.Module) -> Iterator[ast.AST]:
    """The statements at every depth, in the order in which they are written."""
    pending: list[ast.AST] = [tree]
    while pending:
        yield (node := pending.pop())
        blocks = (getattr(node, field, ()) for field in ("body", "handlers", "cases", "orelse", "finalbody"))
        pending += reversed([child for block in blocks for child in block])


def adopt_wrappers(tree: ast.Module) -> dict[ast.FunctionDef, list[ast.Assign]]:
    """Makes `kernel = wrap(kernel)` at the top of a file one of the kernel's decorators. Returns those statements."""
    functions, found = dict[str, ast.FunctionDef](), defaultdict(list)
    for statement in tree.body:
        match statement:
            case ast.FunctionDef(name):
                functions[name] = statement
            case ast.Assign([ast.Name(name)], ast.Call(wrap, [ast.Name(given)], options) as call) if given == name:
                if (function := functions.get(name)) and (is_kernel(function) or last_name(wrap) == "jit"):
                    decorator = ast.copy_location(ast.Call(wrap, [], options), call) if options else wrap
                    function.decorator_list.insert(0, decorator)
                    found[function].append(statement)
    return dict(found)


class SourceFile:
    """A file's symbols. A method is one of its own, `Class.method`. Statements that bind no name are `<module>`."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.tree = limits.parse_python(content)
        self.wrappers = adopt_wrappers(self.tree)
        self.symbols: dict[str, list[ast.AST]] = defaultdict(list)
        self.imports: dict[str, list[tuple[int, str, str | None]]] = defaultdict(list)
        self.fingerprints: dict[str, list[str]] = defaultdict(list)
        self._add(self.tree.body, "", "")
        self.symbols, self.imports = dict(self.symbols), dict(self.imports)

    def _bind(self, name: str, node: ast.AST, condition: str, fingerprint: str | None = None) -> None:
        self.symbols[name].append(node)
        self.fingerprints[name].append(condition + (fingerprint or ast.dump(node)))

    def _add(self, statements: list[ast.stmt], owner: str, condition: str) -> None:
        for statement in statements:
            if isinstance(statement, Function):
                self._bind(f"{owner}.{statement.name}".lstrip("."), statement, condition)
            elif isinstance(statement, ast.ClassDef):
                name = f"{owner}.{statement.name}".lstrip(".")
                header = [*statement.bases, *statement.keywords, *statement.decorator_list]
                self._bind(name, statement, condition, str([ast.dump(part) for part in header]))
                self._add(statement.body, name, condition)
            elif is_text(statement) or isinstance(statement, ast.Pass):
                continue
            elif owner:
                self.fingerprints[owner].append(ast.dump(statement))
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                self._add_import(statement, condition)
            elif isinstance(statement, ast.If) and "__name__" not in loads(statement.test):
                self._add(statement.body, owner, f"{condition} if {ast.dump(statement.test)}")
                self._add(statement.orelse, owner, f"{condition} unless {ast.dump(statement.test)}")
            elif isinstance(statement, ast.Try):
                handled = [inner for handler in statement.handlers for inner in handler.body]
                self._add([*statement.body, *handled, *statement.orelse, *statement.finalbody], owner, condition)
            else:
                assigns = isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign)
                for name in sorted(stores(statement)) if assigns and stores(statement) else [MODULE]:
                    self._bind(name, statement, condition)

    def _add_import(self, statement: ast.Import | ast.ImportFrom, condition: str) -> None:
        for alias in statement.names:
            name = alias.asname or alias.name.partition(".")[0]
            target: tuple[int, str, str | None] = (0, alias.name if alias.asname else name, None)
            if isinstance(statement, ast.ImportFrom):
                target = (statement.level, statement.module or "", alias.name)
            if target not in self.imports[name]:
                self.imports[name].append(target)
                self._bind(name, statement, condition, str(target))

    def definition(self, name: str) -> Function | ast.ClassDef | None:
        found = [node for node in self.symbols.get(name, []) if isinstance(node, Function | ast.ClassDef)]
        return found[-1] if found else None

    def symbol_at(self, line: int) -> str:
        holders = [name for name, nodes in self.symbols.items() if any(line in span(node) for node in nodes)]
        return max(holders, key=lambda name: name.count("."), default=MODULE)

    def function_at(self, line: int) -> Function | None:
        """The innermost function around a line, which may be nested in a symbol."""
        found = [node for node in self._functions if line in span(node)]
        return max(found, key=lambda node: node.lineno, default=None)

    @functools.cached_property
    def _functions(self) -> list[Function]:
        return [node for node in ast.walk(self.tree) if isinstance(node, Function)]

    def kernel(self, name: str) -> ast.FunctionDef | None:
        found = [node for node in self._functions if node.name == name and isinstance(node, ast.FunctionDef)]
        return max(found, key=is_kernel, default=None)

    def loops(self, name: str) -> list[LoopNode]:
        """The loops in a symbol. Outer loops come before those inside them."""
        return [inner for node in self.symbols.get(name, []) for inner in ast.walk(node) if isinstance(inner, LoopNode)]

    def members(self, name: str) -> Iterator[str]:
        return (symbol for symbol in self.symbols if symbol.startswith(f"{name}."))

    def is_autograd_function(self, name: str) -> bool:
        node = self.definition(name)
        return isinstance(node, ast.ClassDef) and any(last_name(base).endswith("Function") for base in node.bases)


class OversizedFile(SourceFile):
    """A file past a limit has no symbols. It stops a run only when asked about code that the workload ran in it."""

    def __init__(self, file: str, error: limits.LimitError) -> None:
        super().__init__(b"")
        self._cause = f"the workload runs {file}, which cannot be analysed: {error}"

    def _refuse(self) -> NoReturn:
        raise InputError(self._cause, "Move that part of it to a file that neither defines nor launches a kernel.")

    def symbol_at(self, line: int) -> str:
        self._refuse()

    def function_at(self, line: int) -> Function | None:
        self._refuse()

    def kernel(self, name: str) -> ast.FunctionDef | None:
        self._refuse()


@functools.lru_cache(maxsize=512)
def parse(content: bytes) -> SourceFile:
    return SourceFile(content)
