"""Keeps a chat's profile, with its workers, for as long as it describes the repository."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelhone.agent import handover, runs, single_file
from kernelhone.agent.chat import terms
from kernelhone.agent.chat.history import ChatHistory
from kernelhone.agent.session import Session
from kernelhone.evidence import Site
from kernelhone.sandbox.process import isolation
from kernelhone.sandbox.repo import checkout
from kernelhone.sandbox.repo.snapshot import fingerprint
from kernelhone.settings import Settings, load_settings


@dataclass
class _Kept:
    """A session, and all that its profile was made from. `name` is the one function that it was made for, if any."""

    session: Session
    name: str
    settings: dict[str, Any]
    files: dict[Path, object]
    packages: dict[Path, object]


class KeptProfile:
    def __init__(self, history: ChatHistory, log: runs.Log) -> None:
        self._history, self._log = history, log
        self._kept: _Kept | None = None

    def session(self, name: str = "") -> Session:
        """A session with the function of that name as a site or, without a name, with the whole workload's sites."""
        chat, cwd = self._history.chat, self._history.cwd
        settings = load_settings(self._history.home, chat.flags)
        basis = settings.model_dump(exclude=terms.FIELDS)
        files = fingerprint(checkout.find_repo(single_file.locate(cwd, chat.command).folder))
        if kept := self._kept:
            is_current = (kept.settings, kept.files, kept.packages) == (basis, files, _packages(kept.session))
            has_the_site = name == kept.name or (not kept.name and site_named(kept.session, name))
            if is_current and has_the_site and handover.is_possible(kept.session.ledger):
                kept.session.amend({field: getattr(settings, field) for field in terms.FIELDS})
                return kept.session
            if not is_current:
                self._log("the files or the settings have changed since the last profile")
        self.close()
        flags = chat.flags | ({"site": [name]} if name else {})
        request = runs.Request("profile", cwd, chat.command, flags, is_for_a_model=_isolates_a_model(settings))
        session = Session(request, self._log)
        self._kept = _Kept(session, name, basis, files, _packages(session))
        return session

    def session_with(self, name: str) -> Session:
        """The kept session if it holds that site or kernel, and otherwise one of the whole workload."""
        kept = self._kept
        sites = kept.session.profile.sites if kept else []
        is_held = any(site.captures and name in (site.id, *(symbol.name for symbol in site.symbols)) for site in sites)
        return self.session(kept.name if kept and is_held else "")

    def stop_workers(self) -> None:
        if self._kept:
            self._kept.session.stop_workers()

    def close(self) -> None:
        kept, self._kept = self._kept, None
        if kept:
            kept.session.close()


def site_named(session: Session, name: str) -> Site | None:
    """The captured site that has that name or id, if there is exactly one."""
    found = [site for site in session.profile.sites if site.captures and name in (site.id, site.root.name)]
    return found[0] if len(found) == 1 else None


def _isolates_a_model(settings: Settings) -> bool:
    return settings.uses_model and settings.isolation and not isolation.means().lack


def _packages(session: Session) -> dict[Path, object]:
    """The state of the installed packages that the session has copied, since they lie outside the repository."""
    paths = [Path(package.copied_from) for package in session.ledger.run().packages.values() if package.copied_from]
    files = [file for path in paths for file in (path, *path.rglob("*.py")) if file.is_file()]
    return {file: file.stat().st_mtime_ns for file in files}
