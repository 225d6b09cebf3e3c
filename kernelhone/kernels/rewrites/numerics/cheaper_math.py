"""Replaces divisions, roots and transcendental functions with forms that take fewer instructions."""

import ast
import math
from typing import Any

from kernelhone.errors import require
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.base import Rewrite, at_each_instance
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning
from kernelhone.kernels.source.ast_builders import expression, operand, rebuilt
from kernelhone.kernels.source.module import last_name

NAME = "cheaper-math"
# Their error near 1, or for large angles, is far above the exact functions', but below the rounding of 16 bits.
_APPROXIMATE = {"safe": {"log", "log2"}, "fast": {"log", "log2", "sin", "cos", "tan", "pow"}}


class CheaperMath(Rewrite):
    name, suffix, keeps_bits = NAME, "cheap", False

    def __init__(self, site_view: SiteView, instance: LaunchInstance) -> None:
        super().__init__(site_view, instance)
        floats = {name: tensor for name, tensor in self.launch.tensors.items() if tensor.is_float}
        require(floats, "the kernel takes no float tensor")
        largest = max(floats, key=lambda name: floats[name].stored_bytes)
        require(all(tensor.item_bytes <= 4 for tensor in floats.values()), "the kernel takes fp64 tensors")
        self._is_narrow = floats[largest].item_bytes <= 2
        self._parents = {
            child: node for node in ast.walk(self.call_site.kernel.body) for child in ast.iter_child_nodes(node)
        }
        self._form_names: dict[str, None] = {}
        self._forms: dict[ast.expr, str] = {}
        for statement in (statement for statement in self.flow.known if hasattr(statement, "value")):
            self._collect(statement)
        require(self._forms, "no expression has a cheaper form that the policy allows")
        self.conditions.append(
            f"{operand(self.host_argument(largest))}.element_size() <= {2 if self._is_narrow else 4}"
        )

    def _collect(self, node: ast.AST) -> None:
        """Notes the outermost expressions in the node that have a cheaper form."""
        if isinstance(node, ast.expr) and self._cheaper(node, node) is not node:
            self._forms[node] = ast.unparse(rebuilt(node, self._cheaper))
        else:
            for child in ast.iter_child_nodes(node):
                self._collect(child)

    def _cheaper(self, old: ast.AST, new: Any) -> Any:
        """The cheaper form of a tile's expression, or else `new`. A scalar's arithmetic costs too little to matter."""
        is_vector = old in self.flow.values and self.flow[old].shape
        if old in self.instance.left_out or not (is_vector and (found := self._form(old, new))):
            return new
        self._form_names[found[0]] = None
        return expression(found[1])

    def _form(self, old: ast.AST, new: Any) -> tuple[str, str] | None:
        """The name and the code of the expression's cheaper form, if it has one."""
        language, name = self.language, last_name(old)
        match old:
            case ast.BinOp(_, ast.Div(), ast.Call(args=[_]) as root) if last_name(root) == "sqrt":
                factor = "" if ast.unparse(old.left) in ("1", "1.0") else f"{operand(new.left)} * "
                return "rsqrt", f"{factor}{language}rsqrt({ast.unparse(new.right.args[0])})"
            case ast.BinOp(left, ast.Div(), right) if self._is_shared(right, left):
                return "reciprocals", f"{operand(new.left)} * (1.0 / {operand(new.right)})"
            case ast.Call(args=[ast.BinOp(left, ast.Mult(), right)]) if name == "exp" and self._is_shared(right, left):
                tile, scale = operand(new.args[0].left), operand(new.args[0].right)
                return (
                    "exp2",
                    f"{language}exp2({tile} * ({language}cast({scale}, {language}float32) * {math.log2(math.e)}))",
                )
            case ast.Call(args=[_]) if name == "tanh" and self._is_added_to_one(old):
                return "tanh by sigmoid", f"2 * {language}sigmoid(2 * {operand(new.args[0])}) - 1"
            case ast.Call(ast.Attribute(), [_, *_]) if name in _APPROXIMATE.get(self.site_view.policy, ()):
                if self._is_narrow or self.site_view.policy == "fast":
                    given = ", ".join(map(ast.unparse, new.args))
                    return f"fast {name}", f"{language}extra.cuda.libdevice.fast_{name}f({given})"
        return None

    def _is_shared(self, factor: ast.expr, tile: ast.expr) -> bool:
        """Whether the factor is broadcast over the tile. A constant does not count, since the compiler folds it."""
        factor_rank, tile_rank = (sum(size != "1" for size in self.flow[node].shape) for node in (factor, tile))
        return factor_rank < tile_rank and not self.flow.is_static(factor)

    def _is_added_to_one(self, node: ast.AST) -> bool:
        """Whether a tanh is used only as in `1 + t` or `1 - t * t`.

        Near 0 the cheaper form has only absolute accuracy, which is all that those keep.
        """
        match self._parents.get(node):
            case ast.BinOp(ast.Constant(1), ast.Add() | ast.Sub(), _) | ast.BinOp(_, ast.Add(), ast.Constant(1)):
                return True
            case ast.BinOp(ast.Name(left), ast.Mult(), ast.Name(right)) as square if left == right:
                return self._is_added_to_one(square)
            case ast.Assign([ast.Name(name) as target]):
                uses = [use for use in self.flow.kernel.uses_of(name) if use is not target]
                return all(isinstance(use.ctx, ast.Load) and self._is_added_to_one(use) for use in uses)
        return False

    def needs_a_guard(self, config: Config) -> bool:
        """It only drops instructions. Under a guard on sizes, a row would round otherwise in another batch."""
        return False

    def apply(self, config: Config, patch: PatchBuilder) -> None:
        cheap = patch.tunable_constant("CHEAP_MATH", "True", "False")
        for node, form in self._forms.items():
            code = f"{form} if {cheap} else {ast.unparse(node)}"
            patch.kernel.replace(node, code if isinstance(self._parents[node], ast.stmt) else f"({code})")

    def title(self, config: Config) -> str:
        return f"cheaper arithmetic: {', '.join(self._form_names)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation="Each element takes the slow form of a division or a function, which competes with the loads.",
            preconditions=["The kernel computes in fp32", "The judge holds the error to the policy"],
            changed_relation=f"Arithmetic: {', '.join(self._form_names)}.",
            predicted_evidence=[self.expects("sass_instructions", "<")],
            new_cost="Other rounding, and one more compiled variant.",
        )


def find(site_view: SiteView) -> Findings:
    return at_each_instance(site_view, CheaperMath)
