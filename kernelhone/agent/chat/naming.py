"""Finds the function that the user's words, such as "the rms norm kernel", stand for."""

import re

from kernelhone.errors import InputError
from kernelhone.evidence import Profile, Symbol

_ARTICLES = {"the", "my", "our", "this", "that", "these", "those", "all", "of"}
_KINDS = {"kernel", "kernels", "function", "op"}
_THE_WHOLE = {"", "it", "them", "everything", "things", "code", "workload", "script", "model", "training"}


def _words(text: str) -> list[str]:
    """Splits words and names alike: `_rms_norm_fwd`, `RMSNorm` and "rms norm" all hold rms and norm."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W_]+", text)]


def _key(words: list[str], ignored: set[str]) -> str:
    return "".join(word for word in words if word not in ignored)


def is_the_whole(subject: str) -> bool:
    return _key(_words(subject), _ARTICLES | _KINDS) in _THE_WHOLE


def find_function(subject: str, profile: Profile) -> Symbol:
    """The site or the caller with exactly those words, or else the one site whose names hold them."""
    wanted = _key(_words(subject), _ARTICLES | _KINDS)

    def is_called(symbol: Symbol) -> bool:
        return wanted in (_key(_words(name), _ARTICLES | _KINDS) for name in (symbol.name, str(symbol)))

    def holds(symbol: Symbol) -> bool:
        words = _words(symbol.name)
        return any("".join(words[start : end + 1]) == wanted for end in range(len(words)) for start in range(end + 1))

    sites = [site for site in profile.sites if site.captures]
    callers = [caller for caller in profile.callers if caller.file not in profile.drivers]
    found = (
        [symbol for symbol in (*(site.root for site in sites), *callers) if is_called(symbol)]
        or [site.root for site in sites if any(map(is_called, site.kernels))]
        or [site.root for site in sites if any(map(holds, [site.root, *site.kernels]))]
    )
    if len(found := list(dict.fromkeys(found))) == 1:
        return found[0]
    choices = ", ".join(map(str, found or [site.root for site in sites]))
    raise InputError(
        f'"{subject}" names {"several functions" if found else "no site of the workload"}, so nothing was started',
        f"Type /optimize FUNC with one of: {choices}.",
    )
