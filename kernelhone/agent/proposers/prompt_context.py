"""What a model or an outside agent is told of a site. What never changes comes first, so that a server can cache it."""

import ast
import contextlib
import itertools
import re
from collections import defaultdict
from typing import Any, get_args

from kernelhone.agent import memory
from kernelhone.agent.prompts import render
from kernelhone.agent.proposers.base import ProposalContext
from kernelhone.conversations import Conversation, Message
from kernelhone.errors import SandboxError
from kernelhone.evidence import Capture, Launch, Layout, Symbol, Values
from kernelhone.kernels.domain.description import describe_tensor
from kernelhone.kernels.measure.input_generation import spread
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.kernels.source.module import decode, is_launch, last_name, span
from kernelhone.publish.diagnosis import why_slow
from kernelhone.records import Candidate, Invariant, Metric
from kernelhone.redaction import redact, redacted_lines
from kernelhone.settings import Settings
from kernelhone.skills.loader import FIRST, Skill

_MAX_CALLS = 3
_PROTOCOL_POSITION = 2
_MAX_CALLERS, _LINES_AROUND_A_CALL = 4, 4
_GENERATED = re.compile(r"generated|do not edit", re.IGNORECASE)
_MAX_OPERATIONS = 15


def record_format(is_whole: bool = False) -> str:
    """How to write a record: its hypothesis alone, or all its fields as `verify --record` takes them."""
    return render("record", is_whole=is_whole, metrics=get_args(Metric), invariants=get_args(Invariant))


def _protocol(uses_tools: bool) -> Message:
    if uses_tools:
        return Message(role="system", text=render("method"))
    protocol = render("protocol", values=get_args(Values), layouts=get_args(Layout))
    return Message(role="system", text=f"{protocol}\n\n{record_format()}")


def use_text_protocol(conversation: Conversation) -> None:
    conversation.uses_tools, conversation.messages[_PROTOCOL_POSITION] = False, _protocol(uses_tools=False)


def opening(context: ProposalContext, settings: Settings, all_skills: list[Skill], uses_tools: bool) -> list[Message]:
    """The messages that begin a conversation. In a short context, those of the highest `rank` are dropped first."""
    messages = [Message(role="system", text=render("role")), Message(role="system", text=render("rules"), rank=1)]
    messages.insert(_PROTOCOL_POSITION, _protocol(uses_tools))
    if settings.model_skills:
        messages.append(Message(role="system", text=render("all_skills", skills=all_skills), rank=3))
        messages += [
            Message(
                role="system",
                text=f"# Skill: {skill.name}\n{skill.body.rstrip()}",
                rank=6 if skill.name in FIRST else 5,
            )
            for skill in context.skills
        ]
    tried = render("tried", candidates=context.candidates, skips=context.skips)
    return [
        *messages,
        *source(context),
        Message(role="user", text=evidence(context, settings)),
        Message(role="user", text=callers(context), rank=6),
        Message(role="user", text=lessons(context, settings), rank=6),
        Message(role="user", text=tried, rank=3),
    ]


def _excerpt(code: Codebase, file: str, names: set[str]) -> str:
    """The file's text with only those symbols, and `# ...` in place of the rest."""
    lines = decode(code.content(file), file).split("\n")
    shown = {number for name in names for node in code[file].symbols.get(name, []) for number in span(node)}
    # A method is shown under the head of its class.
    classes = (code[file].definition(name.partition(".")[0]) for name in names if "." in name)
    shown |= {number for node in classes if node for number in range(span(node).start, node.lineno + 1)}
    heading = list(itertools.takewhile(lambda line: line.startswith("#"), lines))
    shown |= {number for number, line in enumerate(heading, 1) if _GENERATED.search(line)}
    text: list[str] = []
    for number, line in enumerate(lines, 1):
        is_comment_on_shown = line.startswith("#") and number + 1 in shown
        if number in shown or not line.strip() or is_comment_on_shown:
            follows_text = bool(text and text[-1].strip())
            if line.strip() or follows_text:
                text.append(line)
        elif "# ..." not in text[-2:]:
            text.append("# ...")
    return redact("\n".join(text).strip())


def source(context: ProposalContext) -> list[Message]:
    """One message for each file that the site reaches. One that neither launches nor defines a kernel is optional."""
    code, site = context.site_view.code, context.site_view.site
    launches = [launch for per_call in context.site_view.launches.values() for launch in per_call]
    needed = {
        site.root.file,
        *(launch.kernel.file for launch in launches),
        *(launch.caller.file for launch in launches if launch.caller),
    }
    names: dict[str, set[str]] = defaultdict(set)
    for symbol in code.reach_short_of_decorators(site.symbols):
        names[symbol.file].add(symbol.name)
    return [
        Message(
            role="user",
            text=render("source", file=file, text=_excerpt(code, file, names[file])),
            rank=0 if file in needed else 7,
            stub=f"The site also uses {file}, which is left out.",
        )
        for file in sorted(names, key=lambda file: (file != site.root.file, file not in needed, file))
    ]


def _shared(context: ProposalContext) -> list[Symbol]:
    """The site's symbols that other code also uses. A launcher is checked whole, so it is safe to edit and left out."""
    code, site = context.site_view.code, context.site_view.site
    reached = code.reach(site.symbols)
    return [
        symbol
        for symbol in sorted(code.reach_short_of_decorators(site.symbols) - {site.root}, key=str)
        if symbol.name not in code[symbol.file].imports
        and not symbol.name.startswith(f"{site.root.name}.")
        and not any(
            is_launch(inner) for node in code[symbol.file].symbols.get(symbol.name, []) for inner in ast.walk(node)
        )
        and code.users(symbol) - reached
    ]


def callers(context: ProposalContext) -> str:
    """The lines around each use of the site, which show what is done with its inputs and results."""
    code, root = context.site_view.code, context.site_view.site.root
    excerpts = {}
    for user in sorted(code.users(root) - code.reach([root]), key=str):
        source = code[user.file]
        nodes = (node for statement in source.symbols.get(user.name, []) for node in ast.walk(statement))
        if line := next(
            (node.lineno for node in nodes if isinstance(node, ast.expr) and last_name(node) == root.name), 0
        ):
            lines = redacted_lines(decode(code.content(user.file), user.file))
            around = lines[max(0, line - 1 - _LINES_AROUND_A_CALL) : line + _LINES_AROUND_A_CALL]
            excerpts[f"{user.file}:{line}"] = "\n".join(around).rstrip()
    return render("uses", excerpts=list(excerpts.items())[:_MAX_CALLERS], count=len(excerpts))


def lessons(context: ProposalContext, settings: Settings) -> str:
    view = context.site_view
    found = memory.recall(context.reader.identity(), view.device, view.site, Codebase(view.code.base), settings)
    return render("lessons", lessons=found)


def evidence_fields(context: ProposalContext) -> dict[str, Any]:
    """The fields of a record that say what was measured and how it is checked, which no author need write."""
    site, device = context.site_view.site, context.profile.device
    launches = context.site_view.launches[site.captures[0].id]
    grids = dict.fromkeys(f"`{launch.kernel.name}` runs {launch.programs} programs" for launch in launches)
    return {
        "observed_mapping": f"{why_slow(site, context.profile) or '; '.join(grids)}.",
        "evidence_scope": f"`{site.root.name}` on {site.captures[0]}; {device.name}, Triton {device.triton_version}.",
        "degrees_of_freedom": ["The site's kernels and host code"],
        "verification": ["the input domain against the original", "a microbenchmark", "the workload end to end"],
    }


def _arguments(capture: Capture) -> list[str]:
    """Each tensor of the call with its strides and the values that it was seen to hold."""
    described = []
    for domain, tensor in zip(capture.domains, capture.tensors, strict=False):
        facts = [
            f"strides {tensor.strides}",
            *describe_tensor(domain),
            *(["requires_grad"] if domain.requires_grad else []),
        ]
        described.append(f"`{domain.name}`: {tensor}, {', '.join(facts)}")
    return described or list(map(str, capture.tensors))


def describe_launch(launch: Launch) -> str:
    return render("launch", launch=launch)


def evidence(context: ProposalContext, settings: Settings) -> str:
    site, profile = context.site_view.site, context.profile
    operations = []
    with contextlib.suppress(SandboxError):
        operations = context.tester.operation_times()[:_MAX_OPERATIONS] if profile.device.can_time else []
    calls = [
        (
            capture,
            _arguments(capture),
            list(dict.fromkeys(map(describe_launch, context.site_view.launches[capture.id]))),
        )
        for capture in site.captures[:_MAX_CALLS]
    ]
    # The workload's own run may have shared the GPU, and the tries' times are those of a replay too.
    replayed_us, count = site.cost.kernels_us if site.cost else {}, sum(capture.calls for capture in site.captures)
    kernels = [
        (kernel, replayed_us[kernel.name] / count)
        for kernel in profile.kernels
        if Symbol(file=kernel.file, name=kernel.name) in site.kernels and kernel.name in replayed_us
    ]
    return render(
        "evidence",
        site=site,
        profile=profile,
        calls=calls,
        operations=operations,
        diagnosis=why_slow(site, profile),
        kernels=kernels,
        shared=_shared(context),
        spread=list(dict.fromkeys(str(probe).partition(", ")[2] for probe in spread(site, settings.shapes))),
        settings=settings,
        has_wins=any(candidate.is_win for candidate in context.candidates),
    )


def verdict(context: ProposalContext, candidate: Candidate) -> str:
    earlier_wins = [other for other in context.candidates if other.is_win and other.number < candidate.number]
    return render("verdict", candidate=candidate, earlier_wins=earlier_wins)
