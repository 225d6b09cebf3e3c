"""The arguments of each tool. A model reads these docstrings as the tools' descriptions."""

import functools
import json
from typing import Any, Literal

from pydantic import Field, FiniteFloat
from pydantic.json_schema import SkipJsonSchema

from kernelhone import limits
from kernelhone.agent.proposers.edits_to_proposal import validated
from kernelhone.conversations import ToolCall
from kernelhone.errors import DraftError
from kernelhone.evidence import Layout, Model, Scalar, Values
from kernelhone.kernels.source.apply_edit import Edit
from kernelhone.records import Condition, Effect, Invariant, Record

MAX_CALLS_IN_A_REPLY = 8
_MAX_NOTE = 8000


class SkillCall(Model):
    """Read a skill, or one of its references, such as a worked example."""

    skill: str
    reference: str = ""

    def __str__(self) -> str:
        return f"the skill {self.skill!r}" + (f", {self.reference}" if self.reference else "")


class FileCall(Model):
    """Read a file of the repository as your draft has it. `file` is a path from the repository's root."""

    file: str
    from_line: int = Field(1, ge=1)
    to_line: int | None = Field(None, ge=1)

    def __str__(self) -> str:
        return f"the file {self.file!r}"


class SearchCall(Model):
    """List the lines of the repository that match an extended regular expression, perhaps `under` a path."""

    search: str = Field(min_length=1, max_length=500)
    under: str = "."

    def __str__(self) -> str:
        return f"the lines that match {self.search!r}"


class CodeCall(Model):
    """Read what the compiler makes of a kernel of your draft. `code` is the kernel's name."""

    code: str
    stage: Literal["ttir", "ttgir", "ptx", "sass"] = "ptx"
    from_line: int = Field(1, ge=1)

    def __str__(self) -> str:
        return f"the {self.stage} of {self.code!r}"


class Variation(Model):
    """A captured call, by its number, with sizes changed from old to new, or other values, strides or scalars."""

    call: int = Field(1, ge=1)
    sizes: dict[int, int] = {}
    values: Values = "captured"
    layout: Layout = "captured"
    arguments: dict[str, Scalar] = {}


class ProbeCall(Model):
    """Check and time your draft on another input, as the judge will. An example of `sizes`: {"4096": 1000}."""

    probe: Variation

    def __str__(self) -> str:
        return f"a probe {self.probe.model_dump_json(exclude_defaults=True)}"


class CountersCall(Model):
    """Profile your draft with Nsight Compute: counters for each kernel, or the share of time by source line."""

    counters: Literal["kernels", "lines"]

    def __str__(self) -> str:
        return f"hardware counters by {self.counters}"


class PredictedEffect(Effect):
    """`ratio` is the old time over the new."""

    metric: Literal["device_time", "host_time"] = "device_time"
    ratio: FiniteFloat | None
    scope: str = "the captured calls"


class Hypothesis(Record):
    """What causes the cost, the one change that removes it, and what would show that to be wrong."""

    # The product fills in these, where their author leaves them out.
    observed_mapping: SkipJsonSchema[str] = ""
    evidence_scope: SkipJsonSchema[str] = ""
    verification: SkipJsonSchema[list[str]] = []
    degrees_of_freedom: SkipJsonSchema[list[str]] = []
    status: SkipJsonSchema[Any] = "proposed"

    assumptions: list[str] = []
    preconditions: list[str] = []
    preserved_invariants: list[Invariant] = ["semantic", "numerical", "boundary", "bounds", "layout", "aliasing"]
    predicted_evidence: list[Condition] = []
    predicted_effect: PredictedEffect


class HypothesisCall(Model):
    """Begin an idea. Call this before its first edit, and again whenever you change idea."""

    title: str = Field(min_length=1)
    record: Hypothesis

    def __str__(self) -> str:
        return f"a hypothesis: {self.title}"


class EditCall(Model):
    """Edit your draft, and have it compiled, checked on the captured calls and timed. This takes seconds.

    An edit with `old` replaces that passage, which must occur once in the file. Without `old`, `new` holds whole
    top-level definitions and imports, each of which replaces the one of its name or is added; of a class, give only the
    methods that change. With `restart`, the edits apply to the best source that you have been shown.
    """

    edits: list[Edit]
    restart: bool = False

    def __str__(self) -> str:
        return "a try"


class TuneCall(Model):
    """Settle your draft's `tune` markers by timing or, if it has none, tune the launch options of its new kernels."""

    def __str__(self) -> str:
        return "tuning"


class NoteCall(Model):
    """Replace your notes. When the context fills, earlier turns are dropped, and only these and your draft remain."""

    note: str = Field(max_length=_MAX_NOTE)

    def __str__(self) -> str:
        return "a note"


class SubmitCall(Model):
    """Send your draft to the judge, which takes minutes. If it wins, it becomes the version to beat."""

    title: str = ""
    # A reply in text, or an outside agent, may give a whole candidate at once.
    record: SkipJsonSchema[Hypothesis | None] = None
    edits: SkipJsonSchema[list[Edit]] = []
    restart: SkipJsonSchema[bool] = False


class StopCall(Model):
    """End your work on this site. `stop` says why nothing more is worth trying."""

    stop: str


Question = SkillCall | FileCall | SearchCall | CodeCall | ProbeCall | CountersCall
Step = Question | HypothesisCall | EditCall | TuneCall | NoteCall
Call = Step | SubmitCall | StopCall
TOOLS: dict[str, type[Call]] = {
    "hypothesis": HypothesisCall,
    "edit": EditCall,
    "tune": TuneCall,
    "submit": SubmitCall,
    "skill": SkillCall,
    "file": FileCall,
    "search": SearchCall,
    "code": CodeCall,
    "probe": ProbeCall,
    "counters": CountersCall,
    "note": NoteCall,
    "stop": StopCall,
}


@functools.cache
def schemas() -> list[dict[str, Any]]:
    """The tools as a model's API takes them. Their schemas hold no `$ref`, which some servers refuse."""
    from langchain_core.utils.function_calling import convert_to_openai_function

    return [convert_to_openai_function(arguments) | {"name": name} for name, arguments in TOOLS.items()]


def read_call(call: ToolCall) -> Call:
    if call.name not in TOOLS:
        raise DraftError(f"there is no such tool. The tools are: {', '.join(TOOLS)}")
    try:
        limits.check_size(len(call.arguments), limits.MAX_DOCUMENT_BYTES)
        with limits.parsing():
            document = json.loads(call.arguments.strip() or "{}", strict=False)
        limits.check_document(document)
    except ValueError as error:
        raise DraftError(f"the JSON of `{call.name}` does not parse: {error}") from None
    arguments: Call = validated(TOOLS[call.name], document, f"the call of `{call.name}`")
    return arguments
