"""Puts the skills into another agent's skills folder, with one that teaches it kernelhone's own commands."""

from pathlib import Path

from kernelhone import atomic
from kernelhone.agent.prompts import render
from kernelhone.agent.proposers.prompt_context import record_format
from kernelhone.errors import InputError
from kernelhone.skills.loader import Skill


def install(skills: list[Skill], folder: Path, force: bool) -> list[Path]:
    """Writes the skills and returns their paths. Unless `force` is set, a different file in the way stops them all."""
    files = {folder / skill.name / "SKILL.md": skill.file.read_bytes() for skill in skills}
    for skill in skills:
        files |= {
            folder / skill.name / "references" / name: file.read_bytes() for name, file in skill.references.items()
        }
    files[folder / "kernelhone" / "SKILL.md"] = (
        render("skill", record_format=record_format(is_whole=True)) + "\n"
    ).encode()
    try:
        for file, content in files.items():
            if not force and file.exists() and file.read_bytes() != content:
                raise InputError(f"{file} exists and differs, so nothing was installed", "Replace it with --force.")
    except OSError as error:
        raise InputError(f"cannot install the skills in {folder}: {error.strerror}") from None
    atomic.write_all(files)
    return list(files)
