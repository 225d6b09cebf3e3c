"""The terms on which a chat's changes are judged: its constraints, and the settings that it may change."""

import shlex
from dataclasses import dataclass
from typing import Any, Self

from kernelhone import redaction
from kernelhone.agent.chat.commands import Action, Setting
from kernelhone.agent.chat.history import ChatHistory
from kernelhone.errors import InputError
from kernelhone.records import UserRequest
from kernelhone.sandbox.repo.command import Command
from kernelhone.settings import COMMAND_SETTINGS, Settings, load_settings

# The fields of `Settings` behind a chat's own four names. A profile depends on none of them.
FIELDS = {"shapes", "policy", "max_error", "budget", "test"}


def listed(constraints: UserRequest) -> list[str]:
    return [*constraints.invariants, *map(str, constraints.conditions)]


def described(settings: Settings) -> dict[Setting, str]:
    """Each setting as the user would type it."""
    shapes = [",".join(f"{old}={new}" for old, new in sizes.items()) for sizes in settings.shapes]
    return {
        "shapes": " ".join(shapes) or "none",
        "tolerance": f"{settings.max_error:g}" if settings.max_error else settings.policy,
        "budget": f"{settings.budget:g}s",
        "tests": settings.test or "none",
    }


def _flags(name: Setting, value: str) -> dict[str, Any]:
    """The flags that a value stands for. Those that are None go back to the repository's own settings."""
    if not value.isprintable():
        raise InputError(f"the value of `{name}` must be one line of text")
    given = None if value in ("", "none") else value
    if name == "tolerance":
        is_policy = given in (None, "exact", "safe")
        return {"policy": given, "max_error": None} if is_policy else {"policy": "fast", "max_error": given}
    if name == "shapes":
        return {"shapes": given and given.split()}
    return {"test" if name == "tests" else name: given}


def _constraints_after(known: UserRequest, action: Action) -> UserRequest:
    def is_named(constraint: str, name: str) -> bool:
        return name.replace(" ", "") in (constraint.replace(" ", ""), constraint.split()[0])

    for name in action.lift:
        if not any(is_named(constraint, name) for constraint in listed(known)):
            raise InputError(f"`{name}` is not a constraint", f"The constraints: {'; '.join(listed(known)) or 'none'}.")
    lifted = listed(known) if action.lifts_all else action.lift

    def stays(constraint: object) -> bool:
        return not any(is_named(str(constraint), name) for name in lifted)

    conditions = [*filter(stays, known.conditions), *action.conditions]
    return UserRequest(
        invariants=list(dict.fromkeys([*filter(stays, known.invariants), *action.invariants])),
        conditions=list({str(condition): condition for condition in conditions}.values()),
    )


@dataclass
class Terms:
    constraints: UserRequest
    flags: dict[str, Any]
    settings: Settings

    @classmethod
    def after(cls, action: Action, history: ChatHistory) -> Self:
        """The chat's terms as the action would leave them. It raises if they are not valid."""
        changes = {flag: text for name, value in action.settings.items() for flag, text in _flags(name, value).items()}
        redaction.remember_commands(*map(changes.get, COMMAND_SETTINGS))
        flags = {name: value for name, value in (history.chat.flags | changes).items() if value is not None}
        settings = load_settings(history.home, flags)
        if changes.get("test"):
            Command.parse(shlex.split(changes["test"]), history.cwd)
        stored = settings.model_dump(mode="json", include=set(flags))
        return cls(_constraints_after(history.chat.constraints, action), stored, settings)

    def differences(self, present: Self) -> list[str]:
        """What changes if these terms replace the present ones, a sentence for each."""
        old, new, before = listed(present.constraints), listed(self.constraints), described(present.settings)
        return [
            *(f"Enforce {constraint} from now on." for constraint in new if constraint not in old),
            *(f"Stop enforcing {constraint}." for constraint in old if constraint not in new),
            *(f"Set {name} to `{value}`." for name, value in described(self.settings).items() if value != before[name]),
        ]
