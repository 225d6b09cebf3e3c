"""Answers questions about the working tree with the tools that a run's model and the MCP server use."""

import re
from typing import get_args

from pydantic import TypeAdapter, ValidationError

from kernelhone.agent import single_file
from kernelhone.agent.chat.history import ChatHistory
from kernelhone.agent.chat.kept_profile import KeptProfile
from kernelhone.agent.proposers.edits_to_proposal import validated
from kernelhone.agent.proposers.tools import calls, reading
from kernelhone.agent.session import Session
from kernelhone.errors import InputError
from kernelhone.evidence import Probe, Site
from kernelhone.kernels.source.codebase import Codebase
from kernelhone.sandbox.repo import checkout
from kernelhone.settings import Settings, Shapes
from kernelhone.skills.loader import read_skills

# These need no profile.
Reading = calls.SkillCall | calls.FileCall | calls.SearchCall
_STAGES = get_args(calls.CodeCall.model_fields["stage"].annotation)


def read(call: Reading, history: ChatHistory, settings: Settings) -> str:
    if isinstance(call, calls.SkillCall):
        return reading.read_skill(read_skills(settings.skills), call)
    repo = checkout.find_repo(single_file.locate(history.cwd, history.chat.command).folder)
    if isinstance(call, calls.FileCall):
        return reading.read_file(Codebase(repo), repo, call)
    return reading.search(repo, call)


def measure(kept: KeptProfile, site_name: str, call: calls.Question) -> str:
    """Answers a question that replays a site. If it names none, it is about the heaviest."""
    if isinstance(call, calls.CodeCall):
        site_name = call.code
    session = kept.session_with(site_name)
    return _answer(session, _sites(session, site_name)[0], call)


def code(kept: KeptProfile, text: str) -> str:
    """Answers `/code [KERNEL] [STAGE] [LINE]`. A site's name stands for its first kernel."""
    if not (match := re.fullmatch(rf"(?:(\S+) +)??(?:({'|'.join(_STAGES)}) +)?(?:(\d+) +)?", f"{text} ".lstrip())):
        raise InputError(f"cannot read `/code {text}`", f"Type: /code [KERNEL] [{'|'.join(_STAGES)}] [LINE]")
    name = match[1] or ""
    session = kept.session_with(name)
    if not (site := next((site for site in _sites(session, name) if site.kernels), None)):
        raise InputError(f"{f'`{name}`' if name else 'the workload'} launches no Triton kernel")
    kernel = next((kernel for kernel in site.kernels if kernel.name == name), site.kernels[0])
    arguments = {"code": kernel.name, "stage": match[2] or "ptx", "from_line": match[3] or 1}
    return _answer(session, site, validated(calls.CodeCall, arguments, f"/code {text}"))


def time(kept: KeptProfile, text: str) -> str:
    """Answers `/time [SITE] OLD=NEW`, for each site that has a call of those sizes."""
    name, _, shape = text.rpartition(" ")
    try:
        (sizes,) = TypeAdapter(Shapes).validate_python([shape])
    except ValidationError:
        raise InputError("/time needs sizes as OLD=NEW", "An example: /time rms_norm 1024=4096,2048=512") from None
    session, answers = kept.session_with(name := name.strip()), []
    for site in (sites := _sites(session, name)):
        present = [{size for tensor in capture.tensors for size in tensor.shape} for capture in site.captures]
        if number := next((number for number, has in enumerate(present, 1) if sizes.keys() <= has), None):
            answers.append(_answer(session, site, calls.ProbeCall(probe=calls.Variation(call=number, sizes=sizes))))
    if not answers:
        known = "; ".join(f"{site.root.name} on {', '.join(map(str, site.captures))}" for site in sites)
        raise InputError(f"no captured call has the sizes that {shape} changes", f"The calls: {known}.")
    return "\n\n".join(answers)


def _sites(session: Session, name: str) -> list[Site]:
    """The captured sites that have that name or launch that kernel, or all of them without a name."""
    sites = [site for site in session.profile.sites if site.captures]
    found = [site for site in sites if name in ("", site.id, site.root.name)]
    if found := found or [site for site in sites if any(kernel.name == name for kernel in site.kernels)]:
        return found
    known = ", ".join(dict.fromkeys(symbol.name for site in sites for symbol in (site.root, *site.kernels)))
    raise InputError(f"no captured site or kernel is called `{name}`", f"They are: {known or 'none'}.")


def _answer(session: Session, site: Site, call: calls.Question) -> str:
    answer = session.step(site.id, call)
    if not isinstance(call, calls.ProbeCall):
        return f"{site.root.name}, {call}:\n{answer}"
    capture = site.captures[call.probe.call - 1]
    probe = Probe(capture=capture.id, **call.probe.model_dump(exclude={"call"}))
    untimed = "" if session.profile.device.can_time else "\nThere is no GPU here, so nothing was timed."
    return f"{site.root.name} on {capture}, with {probe}:\n{answer}{untimed}"
