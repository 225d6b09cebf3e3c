"""The models of an input domain: the inputs that a site is meant to take."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

# The value of an argument that is no tensor. A dtype is written as `torch.float16`, and an enum's member by its name.
Option = bool | int | float | str | None
FloatKind = Literal["any", "positive", "negative", "unit", "probabilities", "log_probabilities", "unit_norm", "sorted"]
# The last four describe one division of a size into segments.
IntegerKind = Literal["data", "flags", "indices", "permutation", "lengths", "counts", "offsets", "starts", "ends"]
Kind = FloatKind | IntegerKind | Literal["fixed"]
SEGMENTS = ("counts", "offsets", "starts", "ends")
# What a probe does to an integer tensor. A number puts that special value in some of its places.
Pattern = (
    Literal["shorter", "longer", "empty", "full", "uneven"]
    | Literal["shuffled", "repeated", "edges", "mostly special", "all special"]
    | Literal["counting from 1", "counting from 2", "large"]
    | Literal["flipped", "all", "none"]
    | int
)
# These patterns leave a kernel, or some of its programs, nothing to work on.
EMPTYING: set[Pattern] = {"empty", "none", "all special"}


class TensorDomain(BaseModel):
    """The values that one tensor of a call may hold. `name` is the expression that reaches it, as in `meta.slots`."""

    model_config = ConfigDict(extra="forbid")

    name: str
    kind: Kind = "any"
    requires_grad: bool = False
    # The sizes whose product limits its integers, or that its segments add up to.
    bound: list[int] = []
    # Integers with a meaning of their own, such as -1 for padding.
    special: list[int] = []
    # Where its indices were seen to differ from each other, and whether they need not.
    distinct: Literal["nowhere", "rows", "everywhere"] = "nowhere"
    may_repeat: bool = False
    is_sorted: bool = False
    # Its longest length or segment, which another argument may state.
    longest: int | None = None
    # The other tensors whose indices may name the same places, as the sources and the targets of a move do.
    may_overlap: list[int] = []
    # Whether it is data that a kernel widens, which says that its sums may not fit its own dtype.
    is_widened: bool = False
    # The indices that may be its targets, if it is logits. If it is hidden states, the weight that makes it logits.
    targets: int | None = None
    head: int | None = None
    # The other expressions that reach this same tensor, and the earlier tensors that held the same integers.
    aliases: list[str] = []
    equals: list[int] = []


class GivenTensor(TensorDomain):
    """A tensor that a probe passes where the workload passed None, or one that it passed under another name too."""

    shape: list[int]
    dtype: str
    # The index of that other tensor, whose captured values it starts from.
    copies: int | None = None

    def __str__(self) -> str:
        return f"{self.name}={self.dtype}[{'×'.join(map(str, self.shape))}]"
