"""A guard keeps a change to the range of sizes in which it was not seen to lose."""

from dataclasses import dataclass, field, replace

# As a last resort a guard may name one size as small as a head dimension, which is a model's and not a batch's.
_MAX_EXACT_SIZE = 512


@dataclass(frozen=True)
class TimedShape:
    """One timed shape. `terms` holds the value of each host expression that a guard could test there."""

    terms: dict[str, int]
    loses: bool
    needed: bool
    # The timing shows no gain, and may hide a small loss.
    unclear: bool = False


@dataclass(frozen=True)
class Guard:
    """A test on the host.

    `bounds` come from timings. `conditions` are code that must hold for the change to be valid, or to apply.
    """

    bounds: dict[str, tuple[int | None, int | None]] = field(default_factory=dict)
    conditions: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.bounds or self.conditions)

    def __str__(self) -> str:
        return " and ".join([*(_range(term, *ends) for term, ends in self.bounds.items()), *self.conditions])

    def admits(self, terms: dict[str, int]) -> bool:
        return all(
            (low is None or terms[term] >= low) and (high is None or terms[term] <= high)
            for term, (low, high) in self.bounds.items()
        )

    def choose(self, new: str, old: str) -> str:
        """Code that gives `new` where the guard holds, and `old` elsewhere."""
        if self and (new, old) == ("True", "False"):
            return str(self)
        return f"{new} if {self} else {old}" if self else new


def _range(term: str, low: int | None, high: int | None) -> str:
    if low is None or high is None:
        return f"{term} <= {high}" if low is None else f"{term} >= {low}"
    return f"{term} == {low}" if low == high else f"{low} <= {term} <= {high}"


def narrow(shapes: list[TimedShape]) -> Guard | None:
    """A guard, if there is one, that admits every needed shape and no losing one. Its bounds are timed sizes."""
    guard = _narrow([replace(shape, loses=shape.loses or (shape.unclear and not shape.needed)) for shape in shapes])
    if guard is None:
        guard = _narrow(shapes)
    if guard is None:
        guard = _narrow(shapes, _MAX_EXACT_SIZE)
    return guard and _rounded(guard, [shape for shape in shapes if shape.needed and guard.admits(shape.terms)])


def _rounded(guard: Guard, needed: list[TimedShape]) -> Guard:
    """Tightens a bound such as 127, which is there only because that size was timed, to a power of two."""
    bounds = {}
    for term, (low, high) in guard.bounds.items():
        values = [shape.terms[term] for shape in needed]
        round_low = up if low and (up := 1 << (low - 1).bit_length()) <= min(values) else low
        round_high = down if high and (down := 1 << high.bit_length() - 1) >= max(values) else high
        bounds[term] = (low, high) if round_low == round_high else (round_low, round_high)
    return Guard(bounds, guard.conditions)


def _narrow(shapes: list[TimedShape], max_exact_size: int = 0) -> Guard | None:
    needed = [shape for shape in shapes if shape.needed and not shape.loses]
    if not needed:
        return None
    shared = [term for term in needed[0].terms if all(term in shape.terms for shape in shapes)]
    # Where two terms always have the same value, only the first, which is the plainer, is kept.
    columns = {term: [shape.terms[term] for shape in shapes] for term in shared}
    terms = [term for position, term in enumerate(shared) if columns[term] not in map(columns.get, shared[:position])]
    guard = Guard()
    while losers := [shape for shape in shapes if shape.loses and guard.admits(shape.terms)]:
        inside = [shape for shape in shapes if guard.admits(shape.terms) and not shape.loses]
        options = [_excluding(guard, term, loser, inside, max_exact_size) for loser in losers for term in terms]
        options = [option for option in options if option and all(option.admits(shape.terms) for shape in needed)]
        if not options:
            return None
        guard = _best(options, inside, losers)
    # Bounds on several terms can pin one shape as surely as an equation.
    admitted = {tuple(shape.terms[term] for term in terms) for shape in shapes if guard.admits(shape.terms)}
    is_a_range = len(guard.bounds) < 2 and all(low != high for low, high in guard.bounds.values())
    return guard if len(admitted) > 1 or is_a_range else None


def _best(options: list[Guard], harmless: list[TimedShape], losers: list[TimedShape]) -> Guard:
    """The option that admits the most harmless shapes, and then the fewest losing ones."""

    def admitted(guard: Guard, shapes: list[TimedShape]) -> int:
        return len([shape for shape in shapes if guard.admits(shape.terms)])

    return max(options, key=lambda guard: (admitted(guard, harmless), -admitted(guard, losers)))


def _excluding(guard: Guard, term: str, loser: TimedShape, inside: list[TimedShape], max_exact_size: int) -> Guard:
    """The guard with one bound moved past the loser, or an empty one where that would leave one large exact size."""
    value, (low, high) = loser.terms[term], guard.bounds.get(term, (None, None))
    values = [shape.terms[term] for shape in inside]
    if all(shape.terms[term] > value for shape in inside if shape.needed):
        low = min(size for size in values if size > value)
    elif min(values) < value:
        high = max(size for size in values if size < value)
    else:
        return Guard()
    return Guard() if low == high and (low or 0) > max_exact_size else Guard(guard.bounds | {term: (low, high)})
