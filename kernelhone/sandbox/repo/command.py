"""The user's command: checked, then pointed at a workspace."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kernelhone.errors import InputError
from kernelhone.sandbox.repo.mirror import place_in

_NODES = re.compile(r"--(?:nnodes|num[-_](?:machines|nodes))[= ](\S+)")


def split_variables(command: list[str]) -> tuple[dict[str, str], list[str]]:
    """The variables that the command's leading words set, and its other words."""
    words = command[1:] if command[:1] == ["env"] and not "".join(command[1:2]).startswith("-") else command
    variables = {}
    while words and (assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0], re.DOTALL)):
        variables[assignment[1]], words = assignment[2], words[1:]
    return variables, words


@dataclass(frozen=True)
class Command:
    words: list[str]
    variables: dict[str, str]

    @classmethod
    def parse(cls, command: list[str], cwd: Path) -> Self:
        """Leading `NAME=value` words are taken here, so that a PYTHONPATH among them does not displace our hook."""
        variables, words = split_variables(command)
        if not words:
            raise InputError(
                "no workload command was given", "Put it after `--`: kernelhone profile -- python train.py"
            )
        launcher = re.search(r"torchrun|torch\.distributed|deepspeed|accelerate", " ".join(words[:3]))
        if launcher and any(nodes != "1" for nodes in _NODES.findall(" ".join(words))):
            raise InputError(
                f"`{shlex.join(command)}` runs on several machines, which kernelhone does not support",
                "Give it a command whose ranks all run on this one.",
            )
        program = str(cwd / words[0]) if os.sep in words[0] else words[0]
        if not shutil.which(program, path=variables.get("PATH")):
            advice = "Give the command as separate words, without quotes around it." if " " in words[0] else ""
            raise InputError(f"command not found, or not executable: {words[0]}", advice)
        return cls(words, variables)

    def words_in(self, repo: Path, cwd: Path, workspace: Path) -> list[str]:
        """In a mirror, paths lead to the workspace, so that writes to them are copied. Programs stay where they are."""
        if workspace == repo:
            return self.words
        root = workspace.parents[len(repo.parts) - 2] if repo.name else workspace

        def moved(word: str) -> str:
            flag, equals, value = word.partition("=") if "=" in word else ("", "", word)
            path, colons, test = value.partition("::")
            absolute = Path(os.path.normpath(cwd / path))
            existing = next(step for step in (absolute, *absolute.parents) if os.path.exists(step))
            if os.sep not in path or not existing.name or absolute.parts[1] in ("dev", "proc", "sys"):
                return word
            folder = existing if existing.is_dir() else existing.parent
            absolute = folder.resolve() / absolute.relative_to(folder)
            is_program = os.path.isfile(absolute) and os.access(absolute, os.X_OK)
            is_pinned = place_in(root, absolute).resolve().is_relative_to(root)
            is_mirrored = place_in(root, folder.resolve()).exists() and (is_pinned or not is_program)
            if is_mirrored and not os.path.isabs(path):
                return word
            return f"{flag}{equals}{place_in(root, absolute) if is_mirrored else absolute}{colons}{test}"

        return [moved(word) for word in self.words]
