"""The function with which a guard tests for the kind of GPU that was timed."""

import ast
import itertools

from kernelhone.evidence import Device
from kernelhone.kernels.source.edits import Edits
from kernelhone.kernels.source.module import SourceFile, is_text, span

_GPU_TEST = """\
def {name}():
    is_nvidia = torch.cuda.is_initialized() and not torch.version.hip
    gpu = is_nvidia and torch.cuda.get_device_properties("cuda")
    return is_nvidia and {test}"""


def gpu_test(device: Device) -> str:
    """The call that a guard makes. torch.compile folds it to a constant.

    It tests the whole compute capability, since the GPUs of one generation differ in their shared memory.
    """
    return f"_is_sm{device.generation}{'x' if device.minor is None else device.minor}()"


def import_torch(source: SourceFile, edits: Edits) -> None:
    if source.imports.get("torch") != [(0, "torch", None)]:
        body = (statement for statement in source.tree.body if not is_text(statement))
        edits.insert_before(
            next(statement for statement in body if "__future__" not in ast.dump(statement)), "import torch"
        )


def define_gpu_test(source: SourceFile, edits: Edits, line: int, device: Device) -> None:
    """Adds the function to a file that calls it at that line, unless it is there already."""
    if (name := gpu_test(device).removesuffix("()")) in source.symbols:
        return
    around = next(statement for statement in source.tree.body if line in span(statement))
    earlier = itertools.takewhile(lambda statement: statement is not around, source.tree.body)
    # The test goes before the first function, so that it stands beside the imports and ahead of every caller.
    first = next((statement for statement in earlier if isinstance(statement, ast.FunctionDef | ast.ClassDef)), around)
    numbers = {"major": device.generation, "minor": device.minor}
    test = " and ".join(f"gpu.{part} == {number}" for part, number in numbers.items() if number is not None)
    edits.define(_GPU_TEST.format(name=name, test=test), first, before=True)
