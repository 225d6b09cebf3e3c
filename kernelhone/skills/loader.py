"""Reads skills in the Agent Skills format, and picks those whose trigger fires."""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml
from pydantic import BaseModel, Field, ValidationError

from kernelhone import limits
from kernelhone.errors import InputError
from kernelhone.kernels.rewrites.table import REWRITES
from kernelhone.skills.triggers import Signals, Trigger

FIRST = ("gpu-performance-evidence", "gpu-code-optimizer")
_SUFFIXES = (".md", ".py")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|\Z)(.*)", re.DOTALL)


class _Metadata(BaseModel):
    trigger: str | None = None
    rewrites: str = ""


class _FrontMatter(BaseModel):
    name: str = Field(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*$", max_length=64)
    description: str = Field(min_length=1, max_length=1024)
    metadata: _Metadata = _Metadata()


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    body: str
    trigger: Trigger | None
    rewrites: list[str]
    file: Path

    @property
    def references(self) -> dict[str, Path]:
        """The documents and worked examples in its `references/` folder, by name. They are read only on demand."""
        files = sorted(file for file in self.file.parent.glob("references/*") if file.suffix in _SUFFIXES)
        # A link could lead to a key, and a repository's own settings may name its skills.
        plain = (
            file
            for file in files
            if file.is_file() and file.resolve().parent == self.file.resolve().parent / "references"
        )
        return {file.name: file for file in plain if file.stat().st_size <= limits.MAX_DOCUMENT_BYTES}


def read_skills(extra: Path | None) -> list[Skill]:
    """Reads the packaged skills and the user's. A user's skill replaces a packaged one of the same name."""
    files = sorted(Path(__file__).parent.glob("*/SKILL.md"))
    if extra is not None:
        if not (users_files := sorted([*extra.glob("*/SKILL.md"), *extra.glob("SKILL.md")])):
            raise InputError(f"the skills folder {extra} holds no NAME/SKILL.md")
        files += users_files
    skills = {skill.name: skill for skill in map(_read, files)}
    return sorted(skills.values(), key=lambda skill: FIRST.index(skill.name) if skill.name in FIRST else len(FIRST))


def listing(skills: list[Skill]) -> str:
    return "\n".join(f"{skill.name}: {skill.description}" for skill in skills)


def triggered(skills: list[Skill], signals: Signals) -> list[tuple[Skill, str]]:
    """The skills that load for these signals, each with the reason."""
    reasons = [(skill, skill.trigger.why(signals) if skill.trigger else "always") for skill in skills]
    return [(skill, why) for skill, why in reasons if why]


def _read(file: Path) -> Skill:
    try:
        limits.check_size(file.stat().st_size, limits.MAX_DOCUMENT_BYTES)
        if not (parts := _FRONT_MATTER.fullmatch(file.read_text(encoding="utf-8-sig"))):
            raise ValueError("it must begin with YAML front matter between two `---` lines")
        front = _FrontMatter.model_validate(limits.parse_front_matter(parts[1]))
        if front.name != file.parent.resolve().name:
            raise ValueError(f"its name `{front.name}` is not that of its folder")
        names = front.metadata.rewrites.replace(",", " ").split()
        if unknown := [name for name in names if name not in REWRITES]:
            raise ValueError(f"`{unknown[0]}` is no rewrite; the rewrites are {', '.join(REWRITES)}")
        trigger = Trigger(front.metadata.trigger) if front.metadata.trigger else None
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"bad skill {file}: `{'.'.join(map(str, fault['loc'])) or 'front matter'}`: {fault['msg']}"
        ) from None
    except (ValueError, OSError, yaml.YAMLError) as error:
        raise InputError(f"bad skill {file}: {' '.join(str(error).split())}") from None
    return Skill(front.name, front.description, parts[2], trigger, names, file)


def documents_in(folder: Path) -> list[Path]:
    """Every file below the folder that a skill could show to a model."""
    return sorted(file for file in folder.rglob("*") if file.suffix in _SUFFIXES and file.is_file())
