"""What the source says about a site's arguments: its own code, its other callers, and the repository's tests."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterator

from kernelhone.domain import Option
from kernelhone.evidence import Site, Symbol
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import Function, calls, last_name, stores

_DTYPE_WORDS = {
    "float32": "float32|fp32",
    "float16": "float16|fp16|half",
    "bfloat16": "bfloat16|bf16",
    "float64": "float64|fp64",
    "int32": "int32",
    "int64": "int64",
}
_ONE_DTYPE = rf"[`'\"]*(?:torch\.)?\b(?:{'|'.join(_DTYPE_WORDS.values())})\b[`'\"]*"
# A list of dtypes, in code or in prose, as in `(torch.float16, torch.float32)` or "fp16, bf16 or fp32".
_DTYPE_LIST = re.compile(rf"{_ONE_DTYPE}(?:(?:\s*[,/]\s*|,?\s+(?:and|or)\s+){_ONE_DTYPE})+", re.IGNORECASE)
_CONVERTS = re.compile(r"\.to\((?:tl|torch)\.float32\)|\.float\(\)|element_ty")
_EXPONENTIATES = re.compile(r"exp2?\(|softmax|cross_entropy")
_FLATTENS = re.compile(r"(?:view|reshape)\(-1|flatten\(|numel\(\)|shape\[:-1\]")
_HANDLES_NAN = re.compile(r"isnan|nan_to_num|isfinite|propagate_nan|\bNaNs?\b|\b(\w+) [!=]= \1\b")
_ASKS_FOR_CONTIGUOUS = re.compile(r"\b(?:all|every|both)\b[^.]*\b(?:are|is|must be) contiguous", re.IGNORECASE)
_BROADCASTS = re.compile(r"broadcast|per.tensor|one (element|value)|\b1 or \w|\w or 1\b", re.IGNORECASE)
_ENDS_EARLY = re.compile(r"(after|past|beyond) (its|the) (last|end)", re.IGNORECASE)
_NEGATIVE_INDEX = re.compile(
    r"(?<![\w\])] )(?<![\w=])-1\b(?!\])|negative (id|ind|slot|entr|label|target|expert)", re.IGNORECASE
)
_INDEX_PAST_THE_END = re.compile(
    r"out.of.range|outside (of )?(the range )?\[|\b(ids?|index|indices)\b[^.]*\b(or more|or above|>=)", re.IGNORECASE
)
_POSITIVE = re.compile(r"positive|non-?negative|in [(\[]0,|>=? 0\b", re.IGNORECASE)
_SPEAKS_OF_INFINITY = re.compile(r"\binf(s|inity|inities|inite)?\b|\b(non-?|not )finite", re.IGNORECASE)
_NAMED_SPECIAL = re.compile(r"ignore|pad\w*_(id|ind|slot|tok)|sentinel|null", re.IGNORECASE)
_QUOTED = re.compile(r"[\"'](\w+)[\"']")
_CALLER_DEPTH = 2


def key_of(expression: str) -> str:
    """The word by which code refers to an argument, whatever its case: `softcap` for `params.softcap`."""
    return str(re.findall(r"\w+", expression)[-1]).lower()


class SourceEvidence:
    def __init__(self, code: Codebase, site: Site) -> None:
        self._site = site
        self._own = _definitions(code, code.reach(site.entries))
        callers = {site.root}
        for _ in range(_CALLER_DEPTH):
            callers |= {user for symbol in callers for user in code.users(symbol)}
        self._callers = _definitions(code, callers - {site.root})
        self._wrappers = _definitions(code, {caller for caller in callers if caller.file == site.root.file})
        # A class in the site's file may describe an argument, though the site never names it.
        classes = [node for node in code[site.root.file].tree.body if isinstance(node, ast.ClassDef)]
        documented = [
            node for node in [*self._own, *self._callers, *classes] if isinstance(node, Function | ast.ClassDef)
        ]
        self._docstrings = list(filter(None, map(ast.get_docstring, documented)))
        self._values = defaultdict[str, list[Option]](list)
        self._groups: list[list[Option]] = []
        self._annotations: dict[str, str] = {}
        self._is_passed_contiguous: dict[str, bool] = {}
        # For each parameter, the names under which its callers know it.
        self._passed_as = defaultdict[str, list[str]](list)
        for definition in [*self._own, *self._callers]:
            for node in ast.walk(definition):
                self._read(node)
                if isinstance(node, ast.Call) and self._calls_the_site(node):
                    self._read_arguments(node, definition)

    def values(self, expression: str, current: Option) -> list[Option]:
        """The constants that the argument is compared with, declared with or given somewhere."""
        found = list(self._values[key_of(expression)])
        if isinstance(current, float):
            # The public function, which states the default, may have another name for it.
            outer = [value for name in self._passed_as[expression] for value in self._values[name]]
            found += [value for value in outer if type(value) in (int, float)]
        if isinstance(current, str):
            # Code may test it under another name. The strings that it is tested for then stand beside this one.
            groups = [*self._groups, *self._values.values(), *self._quoted_in_docstrings()]
            found += [value for group in groups if current in group for value in group if isinstance(value, str)]
        return list({repr(value): value for value in found}.values())

    def may_be_none(self, expression: str) -> bool:
        return None in self._values[key_of(expression)] or bool(re.search("None|Optional", self.annotation(expression)))

    def annotation(self, expression: str) -> str:
        return self._annotations.get(key_of(expression), "")

    def is_read(self, expression: str) -> bool:
        """Whether the site's code could read it. An object holds much that a site never looks at."""
        holder = re.sub(r"(\[[^][]*\])+$", "", expression)
        if holder != expression and not key_of(expression).isdigit() and key_of(expression) in self._words:
            return True
        return holder.isidentifier() or key_of(holder) in self._words

    @functools.cached_property
    def _text(self) -> str:
        return "\n".join(map(ast.unparse, self._own))

    @functools.cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self._text.lower()))

    def dtypes_listed_with(self, dtype: str) -> set[str]:
        """The dtypes that an assert, a docstring or a test names in one list with this one."""
        text = "\n".join([self._text, *map(ast.unparse, self._callers)])
        lists = [
            {name for name, words in _DTYPE_WORDS.items() if re.search(rf"\b(?:{words})\b", found, re.IGNORECASE)}
            for found in _DTYPE_LIST.findall(text)
        ]
        return {name for listed in lists if dtype in listed for name in listed}

    @property
    def converts_its_inputs(self) -> bool:
        """Whether the code converts dtypes, which it would not need to if it took only one."""
        return bool(_CONVERTS.search(self._text))

    def is_always_contiguous(self, expression: str) -> bool:
        """Whether a docstring asks for that, or every caller sees to it."""
        if expression.startswith("self.") and "_parameters" not in expression:
            # An object allocates its own tables and buffers.
            return True
        is_handled = re.search(rf"\b{key_of(expression)}\.(contiguous|stride)\(", self._text, re.IGNORECASE)
        is_documented = any(_ASKS_FOR_CONTIGUOUS.search(text) for text in self._docstrings)
        # A public function that takes other layouts may have callers outside the repository.
        is_private = self._site.root.name.startswith("_")
        is_ensured = self._is_passed_contiguous.get(expression, False)
        return (is_ensured and is_private) or (not is_handled and (is_documented or is_ensured))

    def may_broadcast(self, expression: str) -> bool:
        """Whether the code means to take this tensor with an axis of one in place of a longer one."""
        name = re.escape(key_of(expression))
        pattern = (
            rf"\b{name}\b[^\n]*(?:\.expand|broadcast|(?:numel\(\)|shape\[-?\d\]|size\(-?\d\)) (?:in \(1,|[=>!]=? 1\b))"
        )
        return bool(re.search(pattern, self._text, re.IGNORECASE)) or self._is_said_of(expression, _BROADCASTS)

    def speaks_of_padding(self, expression: str) -> bool:
        return self._is_said_of(expression, _ENDS_EARLY)

    def _is_said_of(self, expression: str, pattern: re.Pattern[str]) -> bool:
        """Whether a paragraph of a docstring names the argument and matches the pattern."""
        paragraphs = (paragraph for text in self._docstrings for paragraph in re.split(r"\n\s*\n", text))
        return any(pattern.search(paragraph) and key_of(expression) in paragraph.lower() for paragraph in paragraphs)

    def special_indices(self, expression: str, options: dict[str, Option], end: int | None) -> set[int]:
        """The values with a meaning of their own that the host code or a docstring gives an index tensor."""
        compared = [value for value in self._values[key_of(expression)] if type(value) is int]
        found = {value for value in compared if value < 0}
        found |= {value for name, value in options.items() if type(value) is int and _NAMED_SPECIAL.search(name)}
        tests_sign = re.search(rf"\b{re.escape(key_of(expression))}(\[[^\]]*\])? (<|>=) 0\b", self._text, re.IGNORECASE)
        if tests_sign or any(_NEGATIVE_INDEX.search(text) for text in self._docstrings):
            found.add(-1)
        if end and any(_INDEX_PAST_THE_END.search(text) for text in self._docstrings):
            found.add(end)
        return found

    def is_said_to_be_positive(self, expression: str) -> bool:
        return self._is_said_of(expression, _POSITIVE)

    def is_said_to_be_finite(self, expression: str) -> bool:
        """Whether a docstring asks for that, as in "finite fp16 logits", and none has a use for infinities."""
        name, text = re.escape(key_of(expression)), " ".join(" ".join(self._docstrings).split())
        before = rf"\b(?<!one )(?<!some )finite (?:(?:{_ONE_DTYPE}|or|and),? )*`?{name}\b"
        after = rf"\b{name}`? (?:is|are|must be) (?:all )?finite\b"
        return bool(re.search(f"{before}|{after}", text, re.IGNORECASE)) and not _SPEAKS_OF_INFINITY.search(text)

    @property
    def flattens_leading_axes(self) -> bool:
        return bool(_FLATTENS.search(self._text))

    @property
    def may_take_a_softmax(self) -> bool:
        return bool(_EXPONENTIATES.search(self._text))

    @property
    def handles_nan(self) -> bool:
        return bool(_HANDLES_NAN.search(self._text))

    def _quoted_in_docstrings(self) -> list[list[Option]]:
        return [_QUOTED.findall(paragraph) for text in self._docstrings for paragraph in re.split(r"\n\s*\n", text)]

    def _read(self, node: ast.AST) -> None:
        if isinstance(node, ast.Compare):
            parts = [node.left, *node.comparators]
            for part in parts:
                self._note(last_name(part), *(other for other in parts if other is not part))
        elif isinstance(node, ast.keyword) and node.arg:
            self._note(node.arg, node.value)
        elif isinstance(node, ast.arguments):
            positional = [*node.posonlyargs, *node.args]
            pairs = [*zip(positional[::-1], node.defaults[::-1], strict=False)]
            for argument, default in [*pairs, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]:
                self._note(argument.arg, *filter(None, [default]))
        elif isinstance(node, ast.arg | ast.AnnAssign) and node.annotation:
            name = node.arg if isinstance(node, ast.arg) else last_name(node.target)
            if "constexpr" not in (annotation := ast.unparse(node.annotation)):
                self._annotations.setdefault(name.lower(), annotation)
        elif isinstance(node, ast.Match):
            self._note(last_name(node.subject), *(getattr(case.pattern, "value", node) for case in node.cases))
        elif isinstance(node, ast.Tuple | ast.List | ast.Set | ast.Dict):
            self._groups.append(list(self._constants(node)))
        elif isinstance(node, ast.Call) and last_name(node) == "parametrize" and len(node.args) > 1:
            names = [name for text in self._constants(node.args[0]) for name in re.findall(r"\w+", str(text))]
            for row in getattr(node.args[1], "elts", []):
                for name, value in zip(names, getattr(row, "elts", []) if names[1:] else [row], strict=False):
                    self._note(name, value)

    def _calls_the_site(self, call: ast.Call) -> bool:
        root = self._site.root.name.rpartition(".")[2]
        return root in (last_name(call), last_name(getattr(call.func, "value", call)))

    def _read_arguments(self, call: ast.Call, caller: ast.AST) -> None:
        assignments = [
            node for node in ast.walk(caller) if isinstance(node, ast.Assign) and calls(node, "contiguous", "view")
        ]
        made_contiguous = {name for assignment in assignments for name in stores(assignment)}
        # A script's own tensors say nothing about those of other callers.
        is_a_wrapper = isinstance(caller, Function) and caller in self._wrappers
        for name, argument in zip(self._site.parameters, call.args, strict=False):
            self._note(name, argument)
            is_cast = isinstance(argument, ast.Call) and last_name(argument) == "float"
            for passed in getattr(argument, "args", []) if is_cast else [argument]:
                self._passed_as[name].append(last_name(passed).lower())
            is_contiguous = is_a_wrapper and (last_name(argument) in {"contiguous", *made_contiguous})
            self._is_passed_contiguous[name] = is_contiguous and self._is_passed_contiguous.get(name, True)

    def _note(self, name: str, *values: ast.AST) -> None:
        if name:
            self._values[name.lower()] += [constant for value in values for constant in self._constants(value)]

    def _constants(self, node: ast.AST | None, depth: int = 0) -> Iterator[Option]:
        """The constants that an expression is or lists, through the names of module-level constants too."""
        if isinstance(node, ast.Constant) and isinstance(node.value, bool | int | float | str | None):
            yield node.value
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            yield from (-value for value in self._constants(node.operand) if isinstance(value, int | float))
        elif isinstance(node, ast.Attribute) and last_name(node.value) == "torch" and node.attr in _DTYPE_WORDS:
            yield f"torch.{node.attr}"
        elif isinstance(node, ast.Name) and depth < 2:
            for value in self._module_constants.get(node.id, []):
                yield from self._constants(value, depth + 1)
        else:
            is_wrapper = isinstance(node, ast.Call) and last_name(node) == "constexpr"
            for part in getattr(node, "args" if is_wrapper else "keys" if isinstance(node, ast.Dict) else "elts", []):
                yield from self._constants(part, depth)

    @functools.cached_property
    def _module_constants(self) -> dict[str, list[ast.AST | None]]:
        found = defaultdict[str, list[ast.AST | None]](list)
        for node in (node for node in self._own if isinstance(node, ast.Assign | ast.AnnAssign)):
            found[last_name(node.targets[0] if isinstance(node, ast.Assign) else node.target)].append(node.value)
        return found


def _definitions(code: Codebase, symbols: set[Symbol]) -> list[ast.AST]:
    return [node for symbol in sorted(symbols, key=str) for node in code[symbol.file].symbols.get(symbol.name, [])]
