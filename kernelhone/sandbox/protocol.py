"""The messages that the sandbox's processes receive and send back. All are JSON, and replies are validated."""

from typing import Literal

from pydantic import BaseModel, FiniteFloat

from kernelhone.domain import Option, TensorDomain
from kernelhone.evidence import Interpreter, Launch, Line, Probe, Scalar, Symbol, TensorSpec


class TracedLaunch(BaseModel):
    kernel: Symbol
    device_name: str
    stack: list[Line]
    count: int


class TracedReplay(BaseModel):
    """Replays of a CUDA graph from one call stack. `count` is in launches of the repository's kernels."""

    stack: list[Line]
    count: int


class TracedFusion(BaseModel):
    """The bytes that eager operations hand to each other through memory, by the innermost stack that runs both."""

    stack: list[Line]
    saved_bytes: int


class TracedCollective(BaseModel):
    name: str
    stack: list[Line]
    count: int


class InstalledPackage(BaseModel):
    """A package outside the repository."""

    path: str
    release: str
    launches: int = 0
    saved_bytes: int = 0


class DeviceTime(BaseModel):
    count: int = 0
    time_us: float = 0


class Trace(BaseModel):
    """What one process of a profiling run reports."""

    interpreter: Interpreter | None
    launches: list[TracedLaunch]
    replays: list[TracedReplay]
    packages: dict[str, str]
    escaped: list[str]
    benched: int
    torch_compiled: bool
    compile_error: str
    peak_device_bytes: int
    device_times: dict[str, DeviceTime]
    busy_us: float
    idle_us: float
    # The stacks that read or looked for each of the repository's data files.
    reads: dict[str, list[list[Line]]] = {}
    # The environment variables that the repository's code read.
    variables: dict[str, str] = {}
    installed: dict[str, InstalledPackage] = {}
    fusions: list[TracedFusion] = []
    collectives: list[TracedCollective] = []
    ranks: int = 1


class CapturedTensor(BaseModel):
    shape: list[int]
    strides: list[int]
    dtype: str
    item_bytes: int


class CapturedGroup(BaseModel):
    """A saved call. `global_names` are the module-level data that were saved with it."""

    id: str
    calls: int
    number: int
    tensors: list[CapturedTensor]
    global_names: list[str]


class Sketch(BaseModel):
    """A few numbers that stand for a tensor. Two tensors are about as far apart as their random `projections` are."""

    non_finite: int
    norm: FiniteFloat
    projections: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    # The epsilon of the dtype, or 0 for integers.
    epsilon: FiniteFloat
    # If it is of the change to an input, the projections of what that input holds afterwards.
    afterwards: tuple[FiniteFloat, ...] = ()


class Sketches(BaseModel):
    """A call's results, and its change to each input that it modified."""

    results: dict[str, Sketch]
    changes: dict[str, Sketch] = {}


class CallSummary(Sketches):
    """What one live call got and gave, or its backward pass. `inputs` and `layout` are checksums."""

    number: int
    backward: bool = False
    inputs: dict[str, int]
    # Whether the checksums cover every element, and not a sample.
    inputs_are_whole: bool
    # It covers the results' shapes and dtypes, and the results that are not tensors.
    layout: int
    # Whether a result lies in the memory of an earlier call's result.
    overwrites: bool = False
    raised: str = ""


class SiteCalls(BaseModel):
    """One site's calls in one process. `changing_globals` are the module's scalars that differ between calls."""

    count: int
    timed: list[CapturedGroup]
    others: list[CapturedGroup]
    changing_globals: list[str]
    takes_second_derivatives: bool = False
    summaries: list[CallSummary]


class Captures(BaseModel):
    """What one process of a capturing run reports. `steps` counts how often each instrumented line ran."""

    # Its place in the order in which the workload's Pythons started.
    process: int
    sites: dict[str, SiteCalls]
    failures: dict[str, str]
    steps: dict[int, int]
    overhead_s: float


class Outcome(BaseModel):
    """One run of the workload. `refused` is the last path that it was not allowed to write."""

    failure: str
    refused: str = ""
    unsupported: str = ""
    output: str = ""
    output_tail: str = ""
    wall_s: float = 0
    peak_host_bytes: int = 0
    isolated: bool = False
    hooked: bool = False
    # Whether it was stopped, once enough of it had been seen.
    was_stopped: bool = False
    traces: list[Trace] = []
    captures: list[Captures] = []


class Turn(BaseModel):
    """One turn of a timed run. `elapsed_s` is by the orchestrator's own clock."""

    kind: Literal["arrived", "step", "warmed", "calls", "left"]
    steps: int
    compile_s: float
    call_s: float = 0
    escaped: list[str] = []
    elapsed_s: float = 0


class TimedRun(BaseModel):
    turns: list[Turn]
    output: str
    failure: str


class Call(BaseModel):
    """A request to replay one probe of a site."""

    root: Symbol
    kind: str
    parameters: list[str]
    restored_globals: list[str]
    domains: list[TensorDomain]
    probe: Probe
    reference: Symbol | None = None
    stale_outputs: list[int] = []
    # Whether the baseline launches no Triton kernel there.
    is_plain: bool = False


class SourceSpan(BaseModel, frozen=True):
    """A statement or an expression of a source file, as lines and columns. A `term` is to be evaluated there."""

    file: str
    start: tuple[int, int]
    end: tuple[int, int]
    term: str = ""


class Fault(BaseModel):
    kind: Literal["code", "compile", "uncheckable", "lost"]
    message: str
    # The name of the class of the exception that caused it.
    exception: str = ""


class Artifact(BaseModel):
    registers: int | None
    spill_bytes: int | None
    shared_bytes: int
    num_warps: int
    num_stages: int
    ttir: str
    assembly: str
    ttgir: str
    sass: str


class AutotuneConfig(BaseModel):
    """One `triton.Config`. `pre_hook` is the name of its hook, if it has one."""

    values: dict[str, Scalar | str | None]
    options: dict[str, int | None]
    pre_hook: str


class CompiledLaunch(Launch):
    artifact: Artifact | None = None
    # The launch options that it is given, and the configurations of its autotuner.
    options: dict[str, int] = {}
    configs: list[AutotuneConfig] = []
    # The index of the call's tensor that each argument is, or is a view of.
    inputs: dict[str, int] = {}


class Compilation(BaseModel):
    launches: list[CompiledLaunch]
    autotune_configs: int
    fault: Fault | None

    @property
    def was_given_up(self) -> bool:
        """Whether a kernel took too long to compile, or its turn did not come in time."""
        return self.was_put_off or bool(self.fault and self.fault.exception == "TimeoutError")

    @property
    def was_put_off(self) -> bool:
        return bool(self.fault and self.fault.exception == "NotBegunError")


class DryRunResult(BaseModel):
    """A call's host code, run without its kernels. `variants` name what Triton would compile or tune for it."""

    launches: list[CompiledLaunch]
    variants: list[str]
    reached: set[int]
    terms: dict[int, int]
    fault: Fault | None


class Frame(BaseModel):
    """The variables that one of the repository's functions held when it returned, with the globals that it names."""

    function: Line
    integers: dict[str, int]
    dictionaries: dict[str, dict[str, int]]
    tensors: dict[str, TensorSpec]


class HostRun(BaseModel):
    """A call's host code, run without its kernels. A function's frame comes after those of the functions it calls."""

    launches: list[CompiledLaunch]
    frames: list[Frame]
    fault: Fault | None


class Cost(BaseModel):
    """One call's time in each kernel, by its name on the GPU, and the host's time to queue them."""

    kernels_us: dict[str, float]
    host_us: float


class OperationTime(BaseModel):
    """The GPU's time in all of a call's uses of one tensor operation on inputs of those shapes."""

    name: str
    shapes: list[list[int]]
    count: int
    time_us: float


class Gpu(BaseModel, frozen=True):
    """A compute capability, with the name of one GPU that has it."""

    name: str
    major: int
    minor: int
    shared_bytes_per_block: int

    def __str__(self) -> str:
        return f"sm_{self.major}{self.minor} ({self.name})"


class PlannedBuild(BaseModel):
    """What another GPU would compile for a launch. `key` holds the GPU, the types, the constants and the options."""

    kernel: Symbol
    key: str


class ObservedTensor(BaseModel):
    """The values of one captured tensor. Masks, such as -inf, are left out of `lowest` and `highest`."""

    name: str
    aliases: list[str] = []
    requires_grad: bool
    lowest: float = 0
    highest: float = 0
    is_sorted: bool = False
    # Of floats, what every row adds up to one in.
    normalised: Literal["", "probabilities", "log_probabilities", "unit_norm"] = ""
    # Of integers, the first rows, with a bounded number of elements in all.
    rows: list[list[int]] = []


class ObservedInputs(BaseModel):
    tensors: list[ObservedTensor]
    options: dict[str, Option]
    scalars: dict[str, Scalar]
    members: dict[str, list[str]]
    undescribed: list[str]


class Expectation(BaseModel):
    """The baseline's run of a probe. `undefined` says why the probe is no valid input, if it is not."""

    undefined: str
    kernels: list[Symbol] = []
    written_bytes: int = 0
    # Whether it strayed outside a tensor or left results unwritten, as opposed to running well or raising.
    strays: bool = False
    changes_inputs: bool = False
    does_not_compile: bool = False
    # Whether its results hold a NaN, which the workload's own do not, or more infinities than its inputs.
    has_nan: bool = False
    spreads_infinity: bool = False
    result_shapes: list[list[int]] = []
    # The sum of each result's magnitudes, which shows whether a change to the call had any effect.
    result_sums: list[float] = []

    @property
    def is_sound(self) -> bool:
        """Whether the probe is an input that the baseline was written for, as far as its run can show."""
        return not (self.undefined or self.strays or self.has_nan)


class Results(BaseModel):
    """Where a candidate's tensors lie in shared memory, and what else it left behind."""

    byte_ranges: dict[str, tuple[int, int]]
    facts: dict[str, str]
    strides: dict[str, list[int]]
    in_bounds: bool
    reads_in_bounds: bool
    race_free: bool
    side_effects: list[str]


class Replayed(BaseModel):
    results: Results
    kernels: list[Symbol]
    reached: set[int] = set()


class Comparison(BaseModel):
    undefined: str = ""
    fault: str = ""
    oracles: list[str] = []
    worst_error: float = 0
    # Whether some result was compared and did not have the baseline's bits.
    has_other_bits: bool = False
    # Whether a lower precision would explain the fault, and how many times the limit its error is.
    is_rounding: bool = False
    excess: float = 0


class Repeated(BaseModel):
    """What repeating a call shows: results that are overwritten or that vary, and whether a repeat launches nothing."""

    overwritten: set[str]
    unsteady: set[str]
    idle: bool


class Times(BaseModel):
    device_us: list[float]
    host_us: list[float]
    launches: list[CompiledLaunch] = []
    elapsed_s: float = 0


class LibraryCall(BaseModel):
    name: str
    flops: int | None
    moved_bytes: int
    is_narrow: bool
    time_us: float | None


class LibraryUse(BaseModel):
    """A call's use of vendor libraries. `conversions` counts copies and casts, and `others` any other real work."""

    calls: list[LibraryCall]
    conversions: int
    others: int
