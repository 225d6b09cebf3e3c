"""Keeps third-party source out of stored replies: a run of lines that a reply quotes is stored as `@@ FIRST-LAST`."""

import re

_LEAST_LINES = 3


def fold(reply: str, source: str) -> str:
    ours, theirs, folded, place = reply.split("\n"), source.split("\n"), [], 0

    def shared(start: int) -> int:
        pairs = enumerate(zip(ours[place:], theirs[start:], strict=False))
        return next((count for count, (a, b) in pairs if a != b), min(len(ours) - place, len(theirs) - start))

    while place < len(ours):
        start = max(range(len(theirs)), key=shared)
        count = shared(start)
        if sum(bool(line.strip()) for line in ours[place : place + count]) >= _LEAST_LINES:
            folded.append(f"@@ {start + 1}-{start + count}")
            place += count
        else:
            folded.append(ours[place])
            place += 1
    return "\n".join(folded)


def unfold(reply: str, source: str) -> str:
    lines = source.split("\n")
    return re.sub(r"(?m)^@@ (\d+)-(\d+)$", lambda run: "\n".join(lines[int(run[1]) - 1 : int(run[2])]), reply)
