"""What a line asks for, as far as that can be told with no model."""

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator

from kernelhone.agent.proposers.edits_to_proposal import validated
from kernelhone.agent.proposers.tools import calls
from kernelhone.errors import InputError
from kernelhone.evidence import Model
from kernelhone.records import Condition, Invariant, Metric

COMMANDS = {
    "profile": "show what limits each site; /profile again runs the workload even if nothing has changed",
    "optimize": "look for a faster patch; /optimize FUNC works on that function alone",
    "verify": "judge your own edit of the working tree against HEAD; /verify REF against that commit or branch",
    "diff": "show the latest change",
    "apply": "write it into your files, after asking",
    "undo": "take the latest change back, after asking",
    "records": "show the latest run's candidates, with their records and evidence",
    "code": "show generated code: /code [KERNEL] [ttir|ttgir|ptx|sass] [LINE]",
    "time": "time another shape: /time [SITE] OLD=NEW[,OLD=NEW]",
    "skills": "list the skills; /skills NAME shows one",
    "set": "show the settings; /set shapes|tolerance|budget|tests VALUE changes one",
    "constraints": "show what the judge enforces for you; /constraints add|lift CONSTRAINT or /constraints clear",
    "resume": "go on with a run that was stopped",
    "help": "show this list",
    "quit": "leave; so does Ctrl-D",
}
_PHRASES = {
    r"(undo|revert)( (that|it|this|the last change))?": "undo",
    r"apply( (that|it|this|the change))?": "apply",
    r"show( me)? the diff": "diff",
}
_ASKS_FOR_A_PROFILE = r"\bwhy\b.*\bslow|\bprofil|\bbottleneck"
# These must match the whole line, since whatever else it says, such as a constraint, would be ignored.
_ASKS_FOR_SPEED = (r"make (.+?) (?:go |run )?faster", r"speed (.+) up", r"(?:speed up|optimi[sz]e)((?: .+)?)")
_CONDITION = re.compile(
    r"(?P<metric>\w+) *(?P<relation>[<>=!]+) *(?P<value>[-+.\de]+)?(?P<of_baseline> *[×x*]? *baseline)?"
    r"(?: in (?P<kernel>[\w.]+))?"
)
Setting = Literal["shapes", "tolerance", "budget", "tests"]


def _as_typed(value: Any) -> Any:
    """A model may write a number or a list where the user would type words."""
    if isinstance(value, list):
        return " ".join(map(str, value))
    return str(value) if isinstance(value, int | float) else value


class Action(Model):
    """One step of a chat. `name` is a function, a site, a skill or a commit. A `change` replaces the free search.

    The last four fields change the chat's constraints and settings before the step is taken.
    """

    do: Literal[
        "profile",
        "optimize",
        "verify",
        "diff",
        "apply",
        "undo",
        "records",
        "ask",
        "code",
        "time",
        "skills",
        "set",
        "constraints",
        "resume",
        "help",
    ]
    name: str = ""
    change: str = ""
    # The user's own words for a function, which need not be its name.
    subject: str = ""
    ask: calls.Question | None = None
    invariants: list[Invariant] = []
    conditions: list[Condition] = []
    # Each is an invariant, a condition, or a metric that stands for all conditions on it.
    lift: list[str] = []
    settings: dict[Setting, Annotated[str, BeforeValidator(_as_typed)]] = {}

    @property
    def lifts_all(self) -> bool:
        return (self.do, self.name) == ("constraints", "clear")

    @property
    def changes_terms(self) -> bool:
        return bool(self.invariants or self.conditions or self.lift or self.settings or self.lifts_all)


def read_line(line: str, has_model: bool) -> Action | None:
    """Returns the action that the line asks for, or None if the line is for the model to answer."""
    if line.startswith("/"):
        return _read_command(*_first_word(line[1:]))
    words = re.sub(r"^((can|could) you )?(please )?|,? please\??$", "", line.lower().strip(" .!"))
    for pattern, do in _PHRASES.items():
        if re.fullmatch(pattern, words):
            return Action.model_validate({"do": do})
    if has_model:
        return None
    for pattern in _ASKS_FOR_SPEED:
        if match := re.fullmatch(pattern, words.rstrip("?")):
            return Action(do="optimize", subject=match[1].strip())
    if re.search(_ASKS_FOR_A_PROFILE, words):
        return Action(do="profile")
    raise InputError(
        "that needs a model, and none is configured",
        "Start with --model, or see /help. Without a model, only /constraints sets a constraint.",
    )


def _first_word(text: str) -> tuple[str, str]:
    word, _, rest = text.partition(" ")
    return word, rest.strip()


def _read_command(word: str, rest: str) -> Action:
    if word not in COMMANDS or word == "quit":
        raise InputError(f"there is no command /{word} {rest}".strip(), f"The commands are: /{', /'.join(COMMANDS)}.")
    if word == "constraints" and rest not in ("", "clear"):
        return _read_constraint(*_first_word(rest))
    if word == "set" and rest:
        name, value = _first_word(rest)
        if name not in get_args(Setting):
            raise InputError(f"a chat cannot set `{name}`", f"It can set: {', '.join(get_args(Setting))}.")
        return Action.model_validate({"do": "set", "settings": {name: value}})
    return Action.model_validate({"do": word, "name": rest})


def _read_constraint(verb: str, text: str) -> Action:
    if verb == "lift" and text:
        return Action(do="constraints", lift=[text])
    if (verb, text) == ("add", "same_bits"):
        return Action(do="constraints", invariants=["same_bits"])
    match = _CONDITION.fullmatch(text) if verb == "add" else None
    if not (match and match["metric"] in get_args(Metric) and (match["value"] or match["of_baseline"])):
        raise InputError(
            f"cannot read `/constraints {verb} {text}`",
            "Examples: /constraints add same_bits, /constraints add peak_bytes <= baseline, /constraints lift atomics\n"
            f"The metrics are: {', '.join(get_args(Metric))}.",
        )
    fields = match.groupdict() | {"value": match["value"] or 1, "of_baseline": bool(match["of_baseline"])}
    return Action(do="constraints", conditions=[validated(Condition, fields, "the constraint")])
