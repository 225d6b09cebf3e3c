"""What was observed about a workload: its device, sites, captures and launches."""

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, model_validator

from kernelhone.domain import GivenTensor, Option, Pattern, TensorDomain

Limit = Literal["memory", "compute", "latency", "launch", "unknown"]
Values = Literal[
    "captured",
    "fresh",
    "shifted",
    "negative",
    "distant",
    "far negative",
    "large",
    "huge",
    "tiny",
    "opposed",
    "lopsided",
    "confident",
    "sparse",
    "masked",
    "infinite",
    "nan",
]
Layout = Literal[
    "captured", "padded", "offset", "transposed", "permuted", "spaced", "strided", "expanded", "dense", "wide"
]
Scalar = bool | int | float
# As a probe's `only`, this stands for the gradients that a backward pass receives.
INCOMING_GRADIENTS = -1


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Symbol(Model, frozen=True):
    """A function, class, method or module-level name. `file` is relative to the repository's root."""

    file: str
    name: str

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"


class Line(Model, frozen=True):
    file: str
    line: int


class StepPoint(Model, frozen=True):
    """A place to instrument: the body of a symbol's nth loop, or of the function itself if `loop` is None.

    Unlike a line number, it does not move when other code is edited.
    """

    symbol: Symbol
    loop: int | None = None


class Ceilings(Model):
    """The GPU's peak rates, as measured on it and not as a data sheet gives them."""

    copy_bytes_per_s: float
    matrix_flops_per_s: float
    vector_flops_per_s: float
    # None where PyTorch has no int8 matmul for the device.
    int8_flops_per_s: float | None = None


class Device(Model):
    """The GPU. Without one, `ceilings` is None and the sizes are those of the offline target."""

    name: str
    python_version: str
    torch_version: str
    triton_version: str
    sm_count: int
    warp_size: int
    threads_per_sm: int
    registers_per_sm: int
    shared_bytes_per_sm: int
    l2_bytes: int
    memory_bytes: int
    ceilings: Ceilings | None
    # The major and minor numbers of an NVIDIA GPU's compute capability. Older stored runs have no `minor`.
    generation: int | None = None
    minor: int | None = None
    # An NVIDIA GPU's driver tells these two. The defaults are the H100's.
    programs_per_sm: int = 32
    reserved_shared_bytes: int = 1024

    @property
    def can_time(self) -> bool:
        return self.ceilings is not None


class Interpreter(Model):
    """The Python that the workload ran in, as it stood at the first launch. Paths may hold `{workspace}`."""

    executable: str
    path: list[str]
    argv: list[str]
    cwd: str
    environment: dict[str, str]
    preload: list[str]
    modules: dict[str, str]
    main_package: str | None
    interpreted: bool
    installed: list[str] = []
    slow_imports: list[str] = []


class TensorSpec(Model):
    shape: list[int]
    strides: list[int]
    dtype: str
    item_bytes: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_bytes(self) -> int:
        return math.prod(size for size, step in zip(self.shape, self.strides, strict=True) if step) * self.item_bytes

    @property
    def is_expanded(self) -> bool:
        return self.stored_bytes < self.elements * self.item_bytes

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def __str__(self) -> str:
        return f"{self.dtype}[{'×'.join(map(str, self.shape))}]"


class Compiled(Model):
    """What the compiler made of one launch. Registers and spills are None where no tool can read them."""

    registers: int | None
    spill_bytes: int | None
    shared_bytes: int
    num_warps: int
    num_stages: int
    resident_programs: int
    occupancy: float
    vector_bytes: int
    matrix_instructions: int
    async_copies: int
    barriers: int
    atomics: int
    code_sha256: str
    moved_bytes: int
    requested_bytes: int
    matrix_flops: int
    vector_flops: int
    counts_are_complete: bool
    follows_indices: bool
    # Those of `matrix_flops` whose operands have 8 bits, and those among them whose operands are integers.
    byte_flops: int = 0
    int8_flops: int = 0
    # Those of `matrix_flops` that are in TF32.
    tf32_flops: int = 0
    layout_conversions: int = 0
    eviction_hints: int = 0
    # Counts from the machine code, by metric, where it was disassembled.
    sass: dict[str, int] = {}


class Launch(Model):
    """One launch of a kernel, with its grid and arguments."""

    kernel: Symbol
    caller: Line | None
    grid: list[int]
    scalars: dict[str, int]
    tensors: dict[str, TensorSpec]
    # The launch's other plain arguments, and the module's constants that the kernel reads.
    constants: dict[str, Scalar | str | None] = {}
    # The caller's local variables and attributes of `self`: each tensor with its spec, and each number with None.
    beside: dict[str, TensorSpec | None] = {}
    # Whether `num_warps` is set by the caller, an autotuner or a heuristic.
    is_given_warps: bool = False
    is_autotuned: bool = False
    # The names that the autotuner sets, if it is Triton's own and has a single config with no hook.
    sole_config: list[str] = []
    compiled: Compiled | None = None

    @property
    def programs(self) -> int:
        return math.prod(self.grid)


class Capture(Model):
    """One group of a site's real calls. Its tensors lie in the run's work folder, under `id`."""

    id: str
    calls: int
    tensors: list[TensorSpec]
    # How many calls of the site its process had made before the one that is saved.
    number: int = 0
    restored_globals: list[str] = []
    # Output buffers that were captured with an earlier call's results in them. Replays clear them.
    stale_outputs: list[int] = []
    scalars: dict[str, Scalar] = {}
    launches: list[Launch] = []
    # The domain of each of `tensors`.
    domains: list[TensorDomain] = []
    # Every other argument by the expression that reaches it, with the defaults and what objects hold.
    options: dict[str, Option] = {}
    # The members of each option that is an enum's.
    members: dict[str, list[str]] = {}
    # The arguments that `tensors` and `options` do not describe in full.
    undescribed: list[str] = []

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.stored_bytes for tensor in self.tensors)

    def __str__(self) -> str:
        return str(max(self.tensors, key=lambda tensor: tensor.stored_bytes))


class Probe(Model):
    """A captured call, perhaps with other values, sizes or strides. Both sides build it from the same seed."""

    capture: str
    values: Values = "captured"
    seed: int = 0
    sizes: dict[int, int] = {}
    axes: Literal["all", "outer", "inner"] = "all"
    # Single axes, such as `k.shape[1]`, and integer arguments that get a size of their own.
    dimensions: dict[str, int] = {}
    layout: Layout = "captured"
    # The one tensor that gets the layout or the extreme values.
    only: int | None = None
    # A tensor that held other values, in the same object and memory, during a call just before.
    stale: int | None = None
    # These three are keyed by a tensor's index. `unread` holds ranges of elements, which are filled with NaN.
    patterns: dict[int, Pattern] = {}
    dtypes: dict[int, str] = {}
    unread: dict[int, list[tuple[int, int]]] = {}
    arguments: dict[str, Option] = {}
    given: list[GivenTensor] = []
    # The tensors that require a gradient, if they are not the captured ones.
    trainable: list[int] | None = None
    backward: Literal[
        "once", "twice", "after another call", "from every output", "into an earlier layer", "to the second order"
    ] = "once"
    # The tensors that share the first one's leading sizes get an axis more, or have their first two merged.
    rank: Literal["captured", "higher", "lower"] = "captured"
    # By a tensor's index, the position and the size of an axis that it gets besides its own.
    new_axes: dict[int, tuple[int, int]] = {}
    widened: bool = False
    autotune_config: int | None = None
    # The repository's code is told that the GPU is of this generation.
    generation: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_older_probe(cls, stored: Any) -> Any:
        """Probes that were stored before `patterns` existed give the pattern of the tensor `only` as `lengths`."""
        if not isinstance(stored, dict) or "lengths" not in stored:
            return stored
        fields = dict(stored)
        if (pattern := fields.pop("lengths")) != "captured":
            fields["patterns"] = {fields.pop("only"): pattern}
        return fields

    def changed(self, **changes: Any) -> "Probe":
        """A copy with those fields replaced. Dictionaries are merged, and `given` is added to."""
        for name, value in changes.items():
            if isinstance(value, dict):
                changes[name] = getattr(self, name) | value
            elif name == "given":
                changes[name] = self.given + value
        return self.model_copy(update=changes)

    @property
    def is_captured_shape(self) -> bool:
        return not self.sizes and self.layout == "captured" and not self.widened

    def __str__(self) -> str:
        return self.describe([])

    def describe(self, domains: list[TensorDomain]) -> str:
        """The probe in words, with tensors named as in `domains`."""
        named = [*domains, *self.given] if domains else []
        return ", ".join([f"{self.values} values", *self._changes([domain.name for domain in named])])

    @property
    def changes(self) -> list[str]:
        """How the probe differs from its capture, apart from its values."""
        return self._changes([])

    def _changes(self, names: list[str]) -> list[str]:
        def name(index: int) -> str:
            if index == INCOMING_GRADIENTS:
                return "incoming gradients"
            return names[index] if index < len(names) else f"tensor {index}"

        where = "" if self.axes == "all" else f"{self.axes} "
        parts = [f"{where}size {old} as {new}" for old, new in self.sizes.items()]
        parts += [f"{dimension}={size}" for dimension, size in self.dimensions.items()]
        if self.layout != "captured":
            parts.append(f"{self.layout} layout")
        if self.rank != "captured":
            parts.append(f"{self.rank} rank")
        parts += [f"{name(index)} with a new axis {axis} of {size}" for index, (axis, size) in self.new_axes.items()]
        if self.widened:
            parts.append("widened dtypes")
        if self.only is not None:
            parts.append(f"{name(self.only)} only")
        if self.stale is not None:
            parts.append(f"{name(self.stale)} refilled since the last call")
        parts += [
            f"{name(index)} {pattern if isinstance(pattern, str) else f'holding {pattern}'}"
            for index, pattern in self.patterns.items()
        ]
        parts += [f"{name(index)} as {dtype}" for index, dtype in self.dtypes.items()]
        parts += [f"NaN where the baseline ignores {name(index)}" for index in self.unread]
        parts += [f"{argument}={value}" for argument, value in self.arguments.items()]
        parts += map(str, self.given)
        if self.trainable is not None:
            parts.append(f"gradients for {' and '.join(map(name, self.trainable)) or 'no tensor'}")
        if self.backward != "once":
            parts.append(f"backward {self.backward}")
        if self.autotune_config is not None:
            parts.append(f"autotune config {self.autotune_config}")
        if self.generation is not None:
            parts.append(f"a GPU said to be of generation {self.generation}")
        return parts


class SiteCost(Model):
    """The time of all of a site's captured calls, replayed alone on the GPU."""

    # The site's own Triton kernels, by name.
    kernels_us: dict[str, float]
    # All other work on the GPU, by its origin, such as cuBLAS or PyTorch.
    others_us: dict[str, float]
    host_us: float

    @property
    def device_us(self) -> float:
        return sum(self.kernels_us.values()) + sum(self.others_us.values())

    @property
    def triton_share(self) -> float:
        return sum(self.kernels_us.values()) / self.device_us


class Site(Model):
    """The unit of change. For kind `launch`, `root` is the kernel, and only kernel code may be edited."""

    root: Symbol
    kind: Literal["function", "autograd", "launch"]
    kernels: list[Symbol]
    parameters: list[str]
    launches: int
    # Whether the workload goes backward through it with `create_graph`, as for a gradient penalty.
    takes_second_derivatives: bool = False
    captures: list[Capture] = []
    caveat: str = ""
    reference: Symbol | None = None
    share: float | None = None
    roof_fraction: float | None = None
    limit: Limit = "unknown"
    # Functions that ran inside it though no name leads to them, such as those of a registry.
    indirect: list[Symbol] = []
    cost: SiteCost | None = None
    # For a site with no kernel: the bytes that its eager operations write and read back, which fusion could save.
    fusible_bytes: int = 0
    # For such a site, torch.compile's speed-up in a microbenchmark, if its results agreed.
    compiled_speedup: float | None = None
    # How many of its launches and autotuners start anew for each value of a size that the workload varies.
    recompiles: int = 0
    # Stored runs that have no `cost` give the bytes that PyTorch's own operations move in the site's calls.
    bytes_beside: int = 0
    # Its input domain in words, by argument. It is filled in when a candidate is first checked.
    domain: dict[str, str] = {}
    # Calls that differ from the captures in something that could matter. They are replayed as they were, and not timed.
    other_calls: list[Capture] = []
    # The data files that it reads or looks for, such as tables of configurations, each with the code that does so.
    tables: dict[str, list[Symbol]] = {}

    @property
    def id(self) -> str:
        return str(self.root)

    @property
    def entries(self) -> list[Symbol]:
        """The symbols that the site's code starts from. Its code is these and all that they use."""
        return [self.root, *self.indirect]

    @property
    def symbols(self) -> list[Symbol]:
        """The entries and the launched kernels, which no name in the source need lead to either."""
        return [*self.entries, *self.kernels]

    def capture(self, capture_id: str) -> Capture:
        return next(capture for capture in (*self.captures, *self.other_calls) if capture.id == capture_id)

    @property
    def moved_bytes(self) -> int:
        launches = [(launch, capture.calls) for capture in self.captures for launch in capture.launches]
        return self.fusible_bytes + sum(
            launch.compiled.moved_bytes * calls for launch, calls in launches if launch.compiled
        )


class KernelUse(Model):
    name: str
    file: str
    launches: int
    time_us: float | None = None
    share: float | None = None
    roof_fraction: float | None = None
    limit: Limit = "unknown"


class OtherKernel(Model):
    """A hot kernel that is not the repository's."""

    name: str
    origin: str
    share: float


class Clock(Model):
    """How the workload is timed end to end. In mode `steps`, a step begins whenever one of `marks` is reached."""

    mode: Literal["steps", "calls", "command", "metric"]
    description: str
    marks: list[StepPoint] = []
    steps: int = 0
    # Whether the workload would go on for much longer, and is stopped after `steps`.
    is_stopped: bool = False

    @property
    def marks_to_stop_at(self) -> list[StepPoint]:
        """The marks that an untimed run needs, which is none if it ends by itself."""
        return self.marks if self.is_stopped else []


class Package(Model):
    """An installed package whose imports go to the run's pinned source, in its folder `parent`."""

    parent: str = "."
    # Where it is installed, if the pinned source is a private copy from there and not the repository's own checkout.
    copied_from: str = ""
    # Its distribution and version, where they are known.
    release: str = ""


class Profile(Model):
    """Everything that profiling found out about a workload."""

    device: Device
    interpreter: Interpreter
    sites: list[Site]
    kernels: list[KernelUse]
    others: list[OtherKernel]
    drivers: list[str]
    callers: list[Symbol]
    clock: Clock
    busy_fraction: float | None
    uses_graphs: bool
    uses_torch_compile: bool
    peak_device_bytes: int
    peak_host_bytes: int = 0
    wall_s: float
    device_s: float
    # The tables that code outside the sites reads or looks for, and that may therefore steer the workload.
    shared_tables: list[str] = []
    ranks: int = 1
    # How often the ranks together made each kind of collective.
    collectives: dict[str, int] = {}

    @property
    def host_bound(self) -> bool:
        return self.busy_fraction is not None and self.busy_fraction < 0.6

    def site(self, site_id: str) -> Site:
        return next(site for site in self.sites if site.id == site_id)
