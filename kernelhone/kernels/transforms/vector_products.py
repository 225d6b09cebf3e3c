"""Turns the product of a vector and a matrix, written as a sum, into a matmul of several such vectors."""

import ast
from dataclasses import dataclass
from typing import Any

import sympy

from kernelhone.kernels.analysis import operations
from kernelhone.kernels.analysis.dataflow import Flow
from kernelhone.kernels.analysis.facts import Access
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.source.ast_builders import argument, expression, operand
from kernelhone.kernels.source.module import calls, last_name
from kernelhone.kernels.transforms.vectorize import Vectorizer

_SUMMED_AXES = {"(None, :)": ("1", "-1"), "(:, None)": ("0",)}


@dataclass(frozen=True)
class VectorProduct:
    """`sum(vector[None, :] * matrix, 1)` or its transpose, perhaps times scalars. `load` reads the matrix."""

    vector: ast.expr
    matrix: ast.expr
    scalars: list[ast.expr]
    sums_rows: bool
    load: Access


def _factors(flow: Flow, node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return _factors(flow, node.left) + _factors(flow, node.right)
    is_widened = isinstance(node, ast.Call) and last_name(node) in operations.CASTS and "float32" in ast.unparse(node)
    return _factors(flow, flow.operands(node).args[0]) if is_widened and isinstance(node, ast.Call) else [node]


def vector_products(flow: Flow, index: sympy.Symbol) -> dict[ast.Call, VectorProduct]:
    """The sums in which a vector that depends on the index meets a matrix of 16-bit floats that does not."""
    found = {}
    for call in (call for call in calls(flow.kernel.body, "sum") if call in flow.values):
        whole = flow.operands(call)
        factors, axis = _factors(flow, whole.args[0]) if whole.args else [], argument(whole, 1, "axis")
        tiles = sorted((node for node in factors if flow[node].shape), key=lambda node: index in flow[node].sources)
        match tiles:
            case [matrix, ast.Subscript(vector, ast.Tuple(entries))] if axis and len(flow[call].shape) == 1:
                is_summed = ast.unparse(axis) in _SUMMED_AXES.get(f"({', '.join(map(ast.unparse, entries))})", ())
                is_shared = index in flow[vector].sources and index not in flow[matrix].sources
                if is_summed and is_shared and (load := flow.narrow_load(flow[matrix].formula)):
                    scalars = [node for node in factors if not flow[node].shape]
                    found[call] = VectorProduct(vector, matrix, scalars, ast.unparse(axis) == "0", load)
    return found


class ProductVectorizer(Vectorizer):
    """Adds the new axis, and writes each product as a `dot`. `narrow` names the dtype of the matrices."""

    def __init__(self, flow: Flow, patch: PatchBuilder, index: sympy.Symbol, count: str, narrow: str) -> None:
        super().__init__(flow, patch, index, count, rank=1)
        self._products, self._narrow = vector_products(flow, index), narrow

    def _is_narrow_already(self, product: VectorProduct) -> bool:
        load, tensors = self.flow.narrow_load(self.flow[product.vector].formula), self.flow.launch.tensors
        return bool(load and tensors[load.base].dtype == tensors[product.load.base].dtype)

    def _keeps_its_precision(self, product: VectorProduct) -> bool:
        """Whether the vector was loaded in the matrix's dtype, or holds a softmax's weights, which lie in [0, 1].

        Weights are rounded only in plain attention. Beside any other product, their errors may no longer cancel.
        """
        computed = [other for other in self._products.values() if not self._is_narrow_already(other)]
        kinds = {self.flow.terms.get(self.flow[other.vector].formula, ("", ()))[0] for other in computed}
        return product not in computed or kinds <= {"exp", "exp2"}

    def operation(self, old: ast.AST, new: Any, active: str) -> Any:
        if not (isinstance(old, ast.Call) and (product := self._products.get(old))):
            return super().operation(old, new, active)
        is_narrow = self._keeps_its_precision(product)
        dtype = self._narrow if is_narrow else f"{self.language}float32"
        vector, matrix = (
            f"{operand(self.value(side, active))}.to({dtype})" for side in (product.vector, product.matrix)
        )
        matrix = matrix if product.sums_rows else f"{self.language}trans({matrix})"
        # By default, the tensor cores would round fp32 operands to ten bits.
        precision = "" if is_narrow else ', input_precision="tf32x3"'
        dot = f"{self.language}dot({vector}, {matrix}{precision})"
        return expression(" * ".join([dot, *(operand(self.value(scalar, active)) for scalar in product.scalars)]))
