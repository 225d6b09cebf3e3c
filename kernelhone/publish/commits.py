"""Commits made with git's plumbing, so that the user's index, files and checked-out branch stay as they are."""

import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from kernelhone import storage
from kernelhone.errors import InputError
from kernelhone.ledger import Sources

_SEAL = "Kernelhone-Seal: "
_FILE_MODES = (b"100644", b"100755")


class Repository:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _try(self, *words: str, given: bytes = b"", **variables: str) -> subprocess.CompletedProcess[bytes]:
        environment = os.environ | {"LC_ALL": "C", "GIT_LITERAL_PATHSPECS": "1"} | variables
        done = subprocess.run(["git", *words], cwd=self.folder, env=environment, input=given, capture_output=True)
        storage.check_process(done)
        return done

    def git(self, *words: str, given: bytes = b"", **variables: str) -> bytes:
        if (done := self._try(*words, given=given, **variables)).returncode:
            raise InputError(f"git {words[0]} failed: {' '.join(done.stderr.decode(errors='replace').split())}")
        return done.stdout

    def find(self, name: str) -> str | None:
        found = self._try("rev-parse", "--quiet", "--verify", "--end-of-options", f"{name}^{{commit}}")
        return found.stdout.decode().strip() or None

    def is_ancestor(self, commit: str, of: str) -> bool:
        return not self._try("merge-base", "--is-ancestor", commit, of).returncode

    def merge_base(self, commit: str, other: str) -> str | None:
        return self._try("merge-base", commit, other).stdout.decode().strip() or None

    def _names(self, *words: str) -> list[str]:
        return [os.fsdecode(name) for name in self.git(*words).split(b"\0") if name]

    def changed_files(self, before: str, after: str) -> set[str]:
        return set(self._names("diff-tree", "-r", "-z", "--name-only", "--no-renames", before, after))

    def files_in(self, commit: str, folder: str) -> list[str]:
        """The paths of what lies directly in the folder, which ends in a slash or is empty for the root."""
        return self._names("ls-tree", "-z", "--name-only", commit, "--", folder or ".")

    def _mode(self, commit: str | None, file: str) -> bytes:
        return self.git("ls-tree", "-z", commit, "--", file)[:6] if commit else b""

    def read(self, commit: str | None, files: list[str]) -> Sources:
        """The contents of the files that the commit holds, as a checkout would write them."""
        held = [file for file in files if self._mode(commit, file) in _FILE_MODES]
        return {file: self.git("cat-file", "--filters", f"{commit}:{file}") for file in held}

    def differs(self, commit: str | None, file: str, content: bytes) -> bool:
        """Whether the commit's file differs from `content`. Line ends that git would convert are no difference."""
        stored = self._try("rev-parse", "--quiet", "--verify", f"{commit}:{file}").stdout
        return stored != self.git("hash-object", "--stdin", f"--path={file}", given=content)

    def submodule_of(self, commit: str | None, file: str) -> str | None:
        folders = (parent.as_posix() for parent in Path(file).parents[:-1])
        return next((folder for folder in folders if self._mode(commit, folder) == b"160000"), None)

    def commit(self, parent: str | None, sources: Sources, message: str, sign_off: str = "") -> str:
        with tempfile.TemporaryDirectory() as scratch:
            index = os.path.join(scratch, "index")
            self.git("read-tree", parent or "--empty", GIT_INDEX_FILE=index)
            for file, content in sources.items():
                blob = self.git("hash-object", "-w", "--stdin", f"--path={file}", given=content).strip()
                mode = b"100755" if self._mode(parent, file) == b"100755" else b"100644"
                entry = b"%s %s\t%s\0" % (mode, blob, os.fsencode(file))
                self.git("update-index", "-z", "--index-info", given=entry, GIT_INDEX_FILE=index)
            tree = self.git("write-tree", GIT_INDEX_FILE=index).decode().strip()
        # Git reads trailers only in the last paragraph, so the sign-off shares that with the seal.
        text = f"{message.strip()}\n\n" + (f"{sign_off}\n" if sign_off else "")
        text += f"{_SEAL}{_seal(tree, parent or '', text)}\n"
        words = ["commit-tree", tree, *(["-p", parent] if parent else [])]
        return self.git(*words, given=text.encode(), **self._identity).decode().strip()

    @functools.cached_property
    def _identity(self) -> dict[str, str]:
        """The variables that name an author and a committer, for each role that git knows nobody for."""
        unknown = [role for role in ("AUTHOR", "COMMITTER") if self._try("var", f"GIT_{role}_IDENT").returncode]
        stand_in = {"NAME": "kernelhone", "EMAIL": "kernelhone@localhost"}
        return {f"GIT_{role}_{field}": value for role in unknown for field, value in stand_in.items()}

    def sign_off(self) -> str:
        """The trailer that `git commit --signoff` would add."""
        if self._identity:
            raise InputError(
                "--signoff needs your name and email address, and git does not know them",
                "Set them with: git config user.name NAME; git config user.email ADDRESS",
            )
        name_and_email = self.git("var", "GIT_COMMITTER_IDENT").decode(errors="replace").rpartition(">")[0]
        return f"Signed-off-by: {name_and_email}>"

    def has_line(self, commit: str, line: str) -> bool:
        return line in self.git("cat-file", "commit", commit).decode(errors="replace").splitlines()

    def is_ours(self, commit: str) -> bool:
        """Whether we made the commit, and nobody has amended or rebased it. The seal covers its parent's id too."""
        header, _, text = self.git("cat-file", "commit", commit).decode(errors="replace").partition("\n\n")
        tree, *parents = (line.split()[1] for line in header.split("\n") if line.startswith(("tree ", "parent ")))
        message, _, seal = text.rpartition(_SEAL)
        return seal.strip() == _seal(tree, " ".join(parents), message)


def _seal(tree: str, parents: str, message: str) -> str:
    return hashlib.sha256(f"{tree} {parents} {message.strip()}".encode()).hexdigest()[:16]
