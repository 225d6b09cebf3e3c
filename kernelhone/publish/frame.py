"""The text around our parts of a body: the repository's pull request template, and what people write later.

Each of our blocks lies between two markers, and a rerun rewrites nothing else.
"""

import re
from collections.abc import Mapping

from kernelhone.errors import InputError
from kernelhone.publish.commits import Repository

MARK = "<!-- kernelhone: "
# The block with no name holds the parts that have no block of their own.
_BLOCK = re.compile(
    rf"^{MARK}begin( \w+|)\. A rerun rewrites this part\. -->\r?$.*^{MARK}end\1 -->(?=\r?$)", re.MULTILINE | re.DOTALL
)
_TEMPLATE_FOLDERS = (".github/", ".gitea/", "", "docs/")
_TEMPLATE_NAME = re.compile(r"pull_request_template(\.md|\.txt)?", re.IGNORECASE)
# Gitea reads a template's name and labels from its front matter.
_FRONT_MATTER = re.compile(r"\A---\n(?=\w+:).*?\n---\n", re.DOTALL)
_HIDDEN = re.compile(r"<!--.*?-->|^```.*?^```|<details.*?</details>", re.MULTILINE | re.DOTALL)
_HEADING = re.compile(r"^(#{1,6} .+|\*\*[^*\n]+\*\*:?) *$", re.MULTILINE)
_FOR_A_PERSON = re.compile(r"check ?list|\b(type|kind)s? of\b|before (you )?submit", re.IGNORECASE)
_OPEN_BOX = re.compile(r"^\s*[-*] \[ \]", re.MULTILINE)
_SUMMARY = ["summary|description|purpose|overview", r"\bwhat\b|\bwhy\b|motivation|justification|changes"]
_TESTING = r"\btest|validat|verif"
# For each of our parts, the headings that it belongs under, the most fitting first.
_HEADINGS = {
    "summary": _SUMMARY,
    "authors": [r"\b(ai|llm)\b|disclos|generat", *_SUMMARY],
    "scope": ["scope|details|modifications|implementation|risk|limitations"],
    "speed": ["benchmark|performance|speed|profil", "result", _TESTING],
    "checks": ["accuracy|correctness", "test result", _TESTING],
    "reproduction": ["reproduc|test plan|how to", _TESTING],
}


def block(name: str, text: str = "") -> str:
    label = f" {name}" if name else ""
    return f"{MARK}begin{label}. A rerun rewrites this part. -->\n\n{text}\n\n{MARK}end{label} -->"


def read_template(git: Repository, commit: str, file: str | None = None) -> str:
    """The template that is named, or else the one that a forge would offer, or "" if there is none."""
    usual = (
        path
        for folder in _TEMPLATE_FOLDERS
        for path in git.files_in(commit, folder)
        if _TEMPLATE_NAME.fullmatch(path.removeprefix(folder))
    )
    sources = git.read(commit, [file] if file else list(usual))
    if file and not sources:
        raise InputError(f"the base branch has no file {file}", "Give --template a path from the repository's root.")
    text = next(iter(sources.values()), b"").decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    return _FRONT_MATTER.sub("", text).strip()


def _visible(text: str) -> str:
    """The text with blanks in place of its comments, code and folded parts, so that every position stays the same."""
    return _HIDDEN.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)


def from_template(template: str) -> str:
    """The template, with an empty block under each heading that asks for one of our parts."""
    headings = [found for found in _HEADING.finditer(_visible(template)) if not _FOR_A_PERSON.search(found[0])]
    blocks: dict[int, str] = {}
    for name, patterns in _HEADINGS.items():
        fitting = (found for pattern in patterns for found in headings if re.search(pattern, found[0], re.IGNORECASE))
        if heading := next(fitting, None):
            end = heading.start() + len(heading[0].rstrip())
            blocks[end] = f"{blocks.get(end, '')}\n\n{block(name)}"
    for position in sorted(blocks, reverse=True):
        template = f"{template[:position]}{blocks[position]}\n{template[position:]}"
    return template


def block_names(frame: str) -> set[str]:
    return {found[1].strip() for found in _BLOCK.finditer(frame)}


def filled(frame: str, blocks: Mapping[str, str]) -> str:
    """The frame with those texts in its blocks. The block with no name is added at the end, if it is needed."""
    if blocks.get("") and "" not in block_names(frame):
        frame = f"{frame}\n\n{block('')}" if frame.strip() else block("")
    return _BLOCK.sub(lambda found: block(name := found[1].strip(), blocks.get(name, "")), frame)


def open_boxes(body: str) -> int:
    """How many of the template's check boxes nobody has ticked."""
    return len(_OPEN_BOX.findall(re.sub(r"<!--.*?-->", "", _BLOCK.sub("", body), flags=re.DOTALL)))
