"""Hides keys in whatever is shown, published or sent to a model: by their known values, and by their look.

A value becomes known when it is in the environment, or when a command that holds it is given or read from the ledger.
Only in a command is a name alone enough, since source code is full of names such as `key` and `N_TOKEN`.
"""

import functools
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "[hidden]"
# A shorter value would match innocent text, so it is hidden only beside its name.
_LEAST_CHARACTERS = 8
# Output is quoted in lines that are cut short, so the start of a key counts as the key.
_START_CHARACTERS = 16
_SECRET_NAME = re.compile(
    r"(token|secrets?|pass(word|wd|phrase)|credentials?|(api|access|secret|private|license|wandb)_?key"
    r"|(^|_)(creds|cookie|auth|authorization|bearer|pat|dsn|jwt)|_pwd)(_?\d+)?$",
    re.IGNORECASE,
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|pass)(_?\d+)?$|(^|_)(token|secret|password|api_key)_", re.IGNORECASE)
_INNOCENT_NAME = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|stop|start|end|special|image|max|min|num|per|first|last|next|sort|cache|public)"
    r"_(token|key)$|^no_|_(file|path|dir|url|name|id|ids)$",
    re.IGNORECASE,
)
_INNOCENT_VALUE = re.compile(
    r"|true|false|yes|no|on|off|none|null|bearer|\d{1,4}|-\w|\$\{?\w+\}?|\[hidden\]|\S+\.(py|sh|json|ya?ml|toml|txt)",
    re.IGNORECASE,
)
_LOGIN = r"(?<=://)[^/\s@{$:]*:[^/\s{$][^/\s]*(?=@)|(?<=https://)[\w.%-]{16,}(?=@)|(?<=http://)[\w.%-]{16,}(?=@)"
_KNOWN_FORMAT = re.compile(
    rf"{_LOGIN}|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*|\beyJ[\w-]{{8,}}\.[\w-]{{8,}}\.[\w-]+"
    r"|\b(?:sk-|gh[pousr]_|github_pat_|glpat-|xox\w-|AKIA)[\w*-]{16,}|\bhf_[A-Za-z0-9]{30,}"
    r"|(?<=\bBearer )(?=[\w.+/=-]*\d)[\w.+/=-]{12,}"
)
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])(--[\w-]+ |[\w-]+["']?(?:=|: | = (?=["'])))(["']?)([\w+/-]{12,}+=*)(?![.(\[])"""
)
_patterns: set[str] = set()


def redact(text: str) -> str:
    def hidden(found: re.Match[str]) -> str:
        name, value = found[1].strip("\"':= "), found[3]
        return found[1] + found[2] + HIDDEN if _looks_random(value) and _is_secret(name, value) else found[0]

    return _NAMED_VALUE.sub(hidden, _KNOWN_FORMAT.sub(HIDDEN, redact_known(text)))


def redact_known(text: str) -> str:
    """Hides the keys whose values are known, and nothing for its look alone."""
    return _known(frozenset(_patterns)).sub(HIDDEN, text)


def redacted_lines(text: str) -> list[str]:
    """The text's lines under their own numbers. Those of a key that spans several are hidden whole."""
    kept = set(redact(text).split("\n"))
    lines = map(redact, text.split("\n"))
    return [line if line in kept else HIDDEN for line in lines]


def redact_document(document: Any, hide: Callable[[str], str] = redact) -> Any:
    """Redacts each string of a JSON document. It must be done before encoding, which escapes characters."""
    if isinstance(document, dict):
        # The names of fields stay, whatever a key may spell.
        names = [name if str(name).isidentifier() else redact_document(name, hide) for name in document]
        return dict(zip(names, (redact_document(value, hide) for value in document.values()), strict=True))
    if isinstance(document, list | tuple):
        pairs = zip([None, *document], document, strict=False)
        return [HIDDEN if _is_secret_option(before, item) else redact_document(item, hide) for before, item in pairs]
    return hide(document) if isinstance(document, str) else document


def remember_value(value: str) -> None:
    """Hides this value from now on, also as a shell, JSON or a URL would escape it."""
    for form in _forms(value):
        is_distinctive = len(form) >= _LEAST_CHARACTERS or (len(form) >= 6 and _looks_random(form))
        if is_distinctive and form not in HIDDEN:
            _patterns.add(re.escape(form))
            if len(form) > _START_CHARACTERS:
                _patterns.add(re.escape(form[:_START_CHARACTERS]) + r"[\w+/=-]*")


def remember_commands(*commands: str | Iterable[str] | None) -> None:
    """Learns the keys in each command, given as a line or as words, and in the environment that it inherits."""
    for name, value in os.environ.items():
        _remember_variable(name, value)
    for command in filter(None, commands):
        for name, value in _assignments(_split(command) if isinstance(command, str) else list(command)):
            _remember_variable(name, value)
            if _is_secret(name, value):
                prefixes = [re.escape(name + joint) for joint in ("=", "='", '="', " ", " '", ' "')]
                forms = map(re.escape, _forms(value))
                _patterns.update(rf"(?<={prefix}){form}(?!\w)" for form in forms for prefix in prefixes)


@functools.cache
def _remember_variable(name: str, value: str) -> None:
    if _is_secret(name, value):
        remember_value(value)
    for login in re.findall(_LOGIN, value):
        password = login.partition(":")[2] or login
        remember_value(password)
        remember_value(unquote(password))


@functools.lru_cache(maxsize=1)
def _known(patterns: frozenset[str]) -> re.Pattern[str]:
    """One pattern for all known keys.

    Longer keys come first, since one key may begin with another. The start of a key comes after every whole key.
    """
    return re.compile("|".join(sorted(patterns, key=lambda pattern: (pattern.endswith("]*"), -len(pattern)))) or "(?!)")


def _forms(value: str) -> set[str]:
    escaped = {value.replace("'", "'\"'\"'"), json.dumps(value)[1:-1], repr(value)[1:-1]}
    return {value, *value.splitlines(), quote(value, safe="", errors="replace"), *escaped} - {""}


def _looks_random(value: str) -> bool:
    """Whether a value mixes letters and digits, and not in the way that `stride_dim0` or `hidden_size//2` does."""
    # No form of base64 has both an underscore and a slash or a plus.
    parts = re.split(r"[_+/-]" if "_" in value else "-", value)
    is_identifier = len(parts) > 1 and all(re.fullmatch(r"[A-Za-z]*(\d{1,3}[A-Za-z]?)?", part) for part in parts)
    return bool(re.search(r"\d", value) and re.search(r"[A-Za-z]", value) and not is_identifier)


def _is_secret(name: str, value: str) -> bool:
    words = re.sub(r"[.-]", "_", name.strip("-:"))
    if _INNOCENT_NAME.search(words) or _INNOCENT_VALUE.fullmatch(value):
        return False
    if _SECRET_NAME.search(words):
        return not (os.path.isabs(value) and os.path.exists(value))
    is_variable = words.isupper() and words.endswith(("_KEY", "_PASS"))
    return (
        bool(_DOUBTFUL_NAME.search(words)) and len(value) >= _LEAST_CHARACTERS and (is_variable or _looks_random(value))
    )


def _is_secret_option(flag: object, value: object) -> bool:
    if not (isinstance(flag, str) and isinstance(value, str) and re.fullmatch(r"--?[\w.-]+|[\w-]+:|Bearer", flag)):
        return False
    return not value.startswith("--") and _is_secret(flag, value)


def _split(line: str) -> list[str]:
    words = shlex.shlex(line, posix=True, punctuation_chars=";")
    words.whitespace_split, words.commenters = True, ""
    try:
        return list(words)
    except ValueError:
        return [word.strip("\"'") for word in line.split()]


def _assignments(words: list[str]) -> Iterator[tuple[str, str]]:
    """Yields each name and value in a command. A value may be a command itself, as in `bash -c` and `--test`."""
    for before, word in zip(["", *words], words, strict=False):
        assignment = re.fullmatch(r"\+*([\w.-]+)=(.*)", word, re.DOTALL)
        is_line = bool(re.search(r"\s", word)) and (not assignment or bool(re.fullmatch(r"--?\w[\w-]*", before)))
        if _is_secret_option(before, word):
            yield before, word
        elif is_line and (inner := _split(word)) != [word]:
            yield from _assignments(inner)
        elif assignment and _is_secret(assignment[1], assignment[2]):
            yield assignment[1], assignment[2]
        elif assignment:
            yield from _assignments(["--option", assignment[2]])
        else:
            yield "", word
            yield from re.findall(r"[?&]([\w.-]+)=([^&#]+)", word)


remember_commands()
