"""Runs the repository's own tests on the bundle, before any time is spent on timing it end to end."""

import shlex

from kernelhone.ledger import Sources
from kernelhone.records import Ruling
from kernelhone.sandbox.backend import Backend


def rule(backend: Backend, command: str, bundle: Sources) -> Ruling | None:
    words = shlex.split(command)
    if not (outcome := backend.check(words, bundle)).failure:
        return None
    if backend.check(words, {}).failure:
        hint = "; it ran isolated, and may need --network, --readable or --writable" * outcome.isolated
        reason = f"`{command}` fails without the change too{hint}"
        return Ruling(verdict="inconclusive", gate="correctness", reason=reason)
    last_line = outcome.output_tail.rpartition("\n")[2]
    return Ruling(
        verdict="rejected", gate="correctness", reason=f"with it, `{command}` fails: {last_line or outcome.failure}"
    )
