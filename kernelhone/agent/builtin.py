"""The default proposer: the rewrites that the loaded skills call for, tuned by measurement. It needs no key."""

from collections.abc import Callable

from kernelhone.agent.proposer import Brief, Proposal
from kernelhone.errors import SandboxError
from kernelhone.evals.judge.alone import loses
from kernelhone.kernels.guards import Guard
from kernelhone.kernels.moves import Choice, Move
from kernelhone.kernels.rewrites import rewrites
from kernelhone.kernels.tuner import Tuned, Tuner
from kernelhone.ledger import Pass
from kernelhone.records import Candidate, Effect, Origin, Record

NAME = "built-in"
_MAX_ATTEMPTS = 2
_OPTIONS = ("num_warps", "num_stages")


class BuiltinProposer:
    def propose(self, brief: Brief) -> Proposal | Pass:
        subject = brief.subject
        called_for = dict.fromkeys(name for skill in brief.skills for name in skill.rewrites)
        # Structure first, since the best options move with it.
        names = sorted(called_for, key=lambda name: name == "launch-options")
        moves = [move for name in names for move in rewrites()[name](subject)] if subject.site.kind != "launch" else []
        if not brief.profile.device.can_time:
            # With nothing to time, a second change to a kernel would be a guess built on a guess.
            won = [each.origin.move for each in brief.candidates if each.in_bundle]
            moves = [move for move in moves if not any(key.endswith(f" in {move.host.function.name}") for key in won)]
        for move in moves:
            history = [candidate for candidate in brief.candidates if candidate.origin.move == move.key]
            if not any(each.move == move.key for each in brief.passes) and _worth_trying(history):
                return self._attempt(brief, move, history)
        why = "every rewrite that fits was tried" if moves or brief.candidates else "no built-in rewrite fits it"
        return Pass(site=subject.site.id, why=subject.site.caveat if subject.site.kind == "launch" else why)

    def _attempt(self, brief: Brief, move: Move, history: list[Candidate]) -> Proposal | Pass:
        avoid = _ruled_out(move, history)
        tuned: Tuned | str
        if brief.profile.device.can_time:
            brief.say(f"tuning {move.key}")
            lost_on = [timing.probe for candidate in history for timing in filter(loses, candidate.timings)]
            try:
                tuned = Tuner(
                    brief.lab, brief.incumbent, move, brief.settings.shapes, avoid, lost_on, brief.out_of_time
                ).tune()
            except SandboxError as error:
                tuned = f"tuning failed: {error}"
        elif guesses := [guess for guess in move.guesses if not avoid(guess)]:
            tuned = Tuned(guesses[0], Guard(), speedup=None, screened=0)
        else:
            tuned = "there is nothing else to try without timing"
        if isinstance(tuned, str):
            return Pass(site=move.subject.site.id, move=move.key, why=tuned)
        origin = Origin(proposer=NAME, move=move.key, choice=tuned.choice)
        title = move.title(tuned.choice) + _where(move)
        return Proposal(title, origin, _record(move, tuned), move.edit(tuned.choice, tuned.guard))


def _where(move: Move) -> str:
    """Enough to tell this launch from the site's others."""
    places = move.subject.places()
    beside = [place for place in places if place.host.function is move.host.function]
    name = move.launch.kernel.name if len(beside) > len(move.places) else move.host.function.name
    return f" in {name}" if len(places) > 1 else ""


def _worth_trying(history: list[Candidate]) -> bool:
    """Again only if the last failure says what to do differently."""
    if not history:
        return True
    last = history[-1]
    mendable = (
        last.correct is False or any(map(loses, last.timings)) or bool(last.ruling and last.ruling.gate == "falsifier")
    )
    return mendable and not last.in_bundle and len(history) < _MAX_ATTEMPTS


def _ruled_out(move: Move, history: list[Candidate]) -> Callable[[Choice], bool]:
    failed = [each for each in history if each.ruling and each.ruling.gate in ("falsifier", "correctness")]
    # A wrong result means that a size we took to be free is not, or that the rewrite's preconditions fail here.
    wrong = [each.origin.choice for each in failed if each.correct is False]
    blamed = {
        name for choice in wrong for name in choice if name not in _OPTIONS and choice[name] != move.current.get(name)
    }

    def avoid(choice: Choice) -> bool:
        repeated = any(choice == each.origin.choice for each in failed)
        return repeated or any(choice[name] != move.current.get(name) for name in blamed)

    return avoid


def _record(move: Move, tuned: Tuned) -> Record:
    site, device, launch, compiled = move.subject.site, move.subject.device, move.launch, move.compiled
    shapes = ", ".join(dict.fromkeys(map(str, site.captures)))
    roof = (
        ""
        if site.roof_fraction is None
        else f" The site is at {site.roof_fraction:.0%} of its roofline ({site.limit})."
    )
    measured = (
        f"{tuned.screened} variants timed on captured calls" if device.can_time else "compiled offline; nothing timed"
    )
    return Record(
        observed_mapping=(
            f"`{launch.kernel.name}` runs {launch.programs} programs of {compiled.num_warps} warps, with "
            f"{compiled.registers} registers, {compiled.spill_bytes} bytes spilled and {compiled.shared_bytes} bytes "
            f"of shared memory: {compiled.occupancy:.0%} occupancy, {compiled.vector_bytes}-byte accesses.{roof}"
        ),
        evidence_scope=f"`{site.root.name}` on {shapes}; {device.name}, Triton {device.triton_version}; {measured}.",
        assumptions=["Other devices were not measured", *["The numbers are a guess"] * (not device.can_time)],
        preserved_invariants=["semantic", "numerical", "boundary", "bounds", "layout", "aliasing"],
        predicted_effect=Effect(
            metric="device_time", ratio=tuned.speedup, scope=f"the calls of `{site.root.name}` that it reaches"
        ),
        verification=[
            "captured, redrawn, resized and restrided calls",
            "time alone over a spread of shapes",
            "the command",
        ],
        guard_and_fallback=(
            f"Where `{tuned.guard}`; elsewhere the old values."
            if tuned.guard
            else "No guard: it applies to every call."
        ),
        **move.reasoning(tuned.choice),
    )
