"""The candidate record, and what the judge adds to it."""

from typing import Any, Literal

from pydantic import FiniteFloat, model_validator

from kernelhone.evidence import Model, Probe, Symbol

Verdict = Literal["accepted", "rejected", "inconclusive", "unmeasured"]
Status = Literal["proposed", "supported", "weakened", "rejected", "reopenable"]
Gate = Literal["scope", "falsifier", "correctness", "time_alone", "mechanism", "end_to_end"]
Invariant = Literal[
    "semantic",
    "numerical",
    "boundary",
    "bounds",
    "ownership",
    "alignment",
    "layout",
    "ordering",
    "synchronization",
    "aliasing",
    "portability",
    "same_bits",
]
Metric = Literal[
    "launches",
    "programs",
    "warps_in_flight",
    "num_warps",
    "num_stages",
    "registers",
    "spill_bytes",
    "shared_bytes",
    "requested_bytes",
    "vector_bytes",
    "matrix_instructions",
    "async_copies",
    "barriers",
    "atomics",
    "eviction_hints",
    "layout_conversions",
    "sass_instructions",
    "sass_vector_bytes",
    "sass_matrix_instructions",
    "sass_async_copies",
    "sass_spills",
    "sass_barriers",
    "sass_atomics",
    "dram_bytes",
    "active_warps",
    "cycles",
    "memory_stalls",
    "barrier_stalls",
    "bank_conflicts",
    "peak_bytes",
    "tensor_operations",
    "recompiles",
]


class Condition(Model):
    """A claim that the judge can run, such as `spill_bytes == 0` or `programs >= 4 × baseline`."""

    metric: Metric
    relation: Literal["<", "<=", "==", "!=", ">=", ">"]
    value: FiniteFloat
    of_baseline: bool = False
    kernel: str | None = None

    def __str__(self) -> str:
        value = f"{self.value:g}"
        if self.of_baseline:
            value = "baseline" if self.value == 1 else f"{value} × baseline"
        return f"{self.metric} {self.relation} {value}" + (f" in {self.kernel}" if self.kernel else "")


class Effect(Model):
    metric: Literal["device_time", "host_time"]
    ratio: FiniteFloat | None
    scope: str


class Record(Model):
    """Written before the judge runs the change. The candidate is refuted if its `falsifier` holds."""

    observed_mapping: str
    evidence_scope: str
    assumptions: list[str]
    preconditions: list[str]
    bad_relation: str
    preserved_invariants: list[Invariant]
    degrees_of_freedom: list[str]
    changed_relation: str
    predicted_evidence: list[Condition]
    predicted_effect: Effect
    new_cost: str
    verification: list[str]
    guard_and_fallback: str
    falsifier: Condition
    status: Status = "proposed"


class UserRequest(Model):
    """What the user asked for in their own words, and the constraints in them that the judge enforces."""

    text: str = ""
    invariants: list[Invariant] = []
    conditions: list[Condition] = []


class Interval(Model):
    """Baseline time over candidate time, with its 95% bounds."""

    ratio: float
    low: float
    high: float
    samples: int

    def __str__(self) -> str:
        return f"{self.ratio:.3f}× (95%: {self.low:.3f}–{self.high:.3f})"


class ShapeTiming(Model):
    probe: Probe
    baseline_us: float
    candidate_us: float
    candidate_host_us: float
    speedup: Interval
    # Each turn's microseconds, before and after.
    pairs: list[tuple[float, float]] = []
    # Both sides run the same launches on this shape, as they do outside a guard. `speedup` then only compares the two
    # workers' processes.
    is_unchanged: bool = False


class Correctness(Model):
    probes: int
    undefined_probes: int
    oracles: list[str]
    # These two describe the workload's own calls. A result with the baseline's own bits has no error measured.
    worst_error: float
    has_same_bits: bool = False

    @property
    def error_in_words(self) -> str:
        if self.has_same_bits:
            return "none, as the results have the baseline's own bits"
        return f"{self.worst_error:.2g}" if self.worst_error else "none was measured"


class Counterexample(Model):
    """The smallest input found on which a candidate is wrong. `probe` is what `verify --probe` takes."""

    inputs: str
    fault: str
    probe: str
    command: str = ""


class EndToEnd(Model):
    mode: str
    description: str
    pairs: list[tuple[float, float]]
    speedup: Interval


class Offer(Model):
    """A candidate that passed every gate, and is less precise than the policy allows. Only the user can accept it."""

    candidate: int
    title: str
    max_error: float
    # Its error on the workload's own calls.
    worst_error: float
    alone: Interval | None
    # Both this timing and the patch include the wins that it was built on.
    end_to_end: EndToEnd | None = None
    built_on: list[int] = []
    patch: str = ""
    # The `kernelhone verify` that would accept the patch.
    command: str = ""

    def __str__(self) -> str:
        speed = "not timed"
        if self.end_to_end:
            speed = _faster(self.end_to_end.speedup, "end to end")
            if self.built_on:
                speed += ", together with the earlier wins"
        elif self.alone:
            speed = f"{_faster(self.alone, 'in its microbenchmark')}, and not timed end to end"
        return f"{speed}; {price(self.max_error, self.worst_error)}"


class CompileOffer(Model):
    """`@torch.compile` on eager functions. It was checked only on the workload's own calls, so it is never accepted."""

    sites: list[str]
    end_to_end: EndToEnd
    patch: str

    def __str__(self) -> str:
        names = ", ".join(f"`{site.rpartition(':')[2]}`" for site in self.sites)
        return f"torch.compile on {names} makes the command {_faster(self.end_to_end.speedup, 'end to end')}"


def _faster(speedup: Interval, where: str) -> str:
    return f"{speedup.ratio:.2f}× faster {where} (95%: {speedup.low:.3f}–{speedup.high:.3f})"


def growth_order(peak_bytes: tuple[int, int]) -> tuple[bool, int, int]:
    """Orders peaks before and after a change by their growth. Any that changed comes after those that did not."""
    old, new = peak_bytes
    return new != old, new - old, old


def megabytes(size_bytes: float) -> str:
    size_mb = size_bytes / (1 << 20)
    return f"{size_mb:.1f} MB" if size_mb >= 1 else f"{size_mb:.2g} MB"


def price(max_error: float, worst_error: float) -> str:
    """The flags that a less precise candidate needs, and its error."""
    return f"needs `--policy fast --max-error {max_error}`; on your own inputs the error is {worst_error:.2g}"


class GateResult(Model):
    """How a candidate ended, and at which gate."""

    verdict: Verdict
    gate: Gate
    reason: str


class Origin(Model):
    """The proposer, the rewrite (`move`) and the config (`choice`) that made a candidate."""

    proposer: str
    move: str
    choice: dict[str, int] = {}
    # The host function whose launch a built-in rewrite changed.
    function: str = ""


class Candidate(Model):
    """One record and one diff. `files` maps each edited file to the SHA-256 of its new contents."""

    number: int
    site: str | None
    title: str
    origin: Origin
    record: Record | None
    diff: str
    files: dict[str, str]
    # Every changed file as its proposer wrote it, with the numbers left to the tuner. Empty if it is not to be tuned.
    draft: dict[str, str] = {}
    tuning: str = ""
    required: list[Condition] = []
    symbols: list[Symbol] = []
    checked_sites: list[str] = []
    passed: list[Gate] = []
    ruling: GateResult | None = None
    correct: bool | None = None
    correctness: Correctness | None = None
    # Set if it differs from the baseline only by rounding, but by more than the policy allows. Policy `fast` accepts
    # it with this `max_error`. Until then `correct` stays None.
    needed_max_error: float | None = None
    offer: Offer | None = None
    counterexample: Counterexample | None = None
    source_sha256: dict[str, str] = {}
    timings: list[ShapeTiming] = []
    # The speed-up in the microbenchmark.
    alone: Interval | None = None
    # The memory that a call takes at its peak, in the baseline and with the candidate, for the call that grows most.
    peak_bytes: tuple[int, int] | None = None
    # It stops a kernel from being compiled or tuned for each value of a size that the workload varies.
    removes_recompiles: bool = False
    observed: list[str] = []
    refuted_predictions: list[str] = []
    warnings: list[str] = []
    unchecked: list[str] = []
    # The lines of `unchecked` that are there because the budget ran out before it had its verdict.
    left_for_later: list[str] = []
    reopen_when: str = ""
    has_unmeasured_prediction: bool = False
    # Its verdict is open because no probe reached a branch that it adds or edits.
    has_unreached_branch: bool = False
    was_cancelled: bool = False

    @model_validator(mode="before")
    @classmethod
    def _read_older_candidate(cls, stored: Any) -> Any:
        """Candidates that were stored before `has_unmeasured_prediction` existed say it only in this sentence."""
        if isinstance(stored, dict) and any(
            str(note).startswith("its prediction") for note in stored.get("unchecked", [])
        ):
            return {"has_unmeasured_prediction": True} | stored
        return stored

    @property
    def is_pending(self) -> bool:
        return not (self.ruling or self.is_win)

    @property
    def is_win(self) -> bool:
        """Whether the candidate passed every gate before the end-to-end one, and is as precise as the policy asks."""
        return "mechanism" in self.passed and self.needed_max_error is None

    @property
    def is_finalist(self) -> bool:
        """Whether it is a win or an offer, so that what was not checked about it qualifies the run's result."""
        return self.is_win or self.offer is not None
