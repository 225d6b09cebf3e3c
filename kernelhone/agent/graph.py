"""The pipeline, as one LangGraph graph. Its state holds only names and numbers; the evidence is in the ledger.

    profile → pick_site → load_skills → propose → admit → tune → falsify → check → time_alone → inspect
               │  ↑                                 │               │        │         │           │
               │  └─────────────────────────────────┴── a failure ──┴────────┴─────────┴── a win ──┘
               └→ time_end_to_end → deliver

A `profile` run ends after its first node. A `verify` run gets its one candidate from `receive`, and an MCP run gets
its candidates from `await_candidate`. The checkpoints of unfinished runs store the names of the nodes and of the
state's keys, so those cannot change.
"""

from typing import Any, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import interrupt

from kernelhone.agent import nodes
from kernelhone.agent.context import Context
from kernelhone.records import Gate


class State(TypedDict, total=False):
    site: str | None
    skills: list[str]
    candidate: int | None
    # Whether the candidate has passed every gate so far.
    alive: bool


def build_graph(context: Context) -> StateGraph[State]:
    graph = StateGraph(State)
    for name, node in _nodes(context).items():
        graph.add_node(name, node)

    def branch(source: str, *, when: str, then: str, otherwise: str) -> None:
        graph.add_conditional_edges(source, lambda state: then if state[when] else otherwise, [then, otherwise])

    # A failure goes back with its reasons in the ledger, and a win as the new baseline.
    if context.run.kind == "verify":
        after_judging = "time_end_to_end"
    elif context.run.receives:
        after_judging = "await_candidate"
    else:
        after_judging = "pick_site"
    first_step = {"profile": END, "verify": "receive", "optimize": after_judging}[context.run.kind]

    def after_profile(state: State) -> str:
        """A run whose checkpoints were lost starts here again, and the ledger says how far it had come."""
        if not context.run.profile:
            return "time_end_to_end"
        if state["candidate"]:
            return "admit"
        return "time_end_to_end" if nodes.has_begun_final_verdict(context) else first_step

    graph.add_edge(START, "profile")
    graph.add_conditional_edges("profile", after_profile, [first_step, "admit", "time_end_to_end"])

    # Get a candidate.
    branch("pick_site", when="site", then="load_skills", otherwise="time_end_to_end")
    branch("load_skills", when="skills", then="propose", otherwise="pick_site")
    branch("propose", when="candidate", then="admit", otherwise="pick_site")
    branch("await_candidate", when="candidate", then="admit", otherwise="time_end_to_end")
    graph.add_edge("receive", "admit")

    # Judge it.
    branch("admit", when="alive", then="tune", otherwise=after_judging)
    graph.add_edge("tune", "falsify")
    branch("falsify", when="alive", then="check", otherwise=after_judging)
    branch("check", when="alive", then="time_alone", otherwise=after_judging)
    branch("time_alone", when="alive", then="inspect", otherwise=after_judging)
    graph.add_edge("inspect", after_judging)

    # Judge the wins together.
    graph.add_edge("time_end_to_end", "deliver")
    graph.add_edge("deliver", END)
    return graph


def _nodes(context: Context) -> dict[str, Any]:
    def profile(state: State) -> State:
        nodes.profile(context)
        return {"candidate": nodes.pending(context)}

    def judge_until(gate: Gate) -> Any:
        return lambda state: {"alive": nodes.judge(context, state["candidate"], until=gate)}

    return {
        "profile": profile,
        "pick_site": lambda state: {"site": nodes.pick_site(context)},
        "load_skills": lambda state: {"skills": nodes.load_skills(context, state["site"])},
        "propose": lambda state: {"candidate": nodes.propose(context, state["site"], state["skills"])},
        "await_candidate": lambda state: {"candidate": interrupt("a candidate's number, or 0 to finish")},
        "receive": lambda state: {"candidate": nodes.receive(context)},
        "admit": judge_until("scope"),
        "tune": lambda state: nodes.tune(context, state["candidate"]),
        "falsify": judge_until("falsifier"),
        "check": judge_until("correctness"),
        "time_alone": judge_until("time_alone"),
        "inspect": judge_until("mechanism"),
        "time_end_to_end": lambda state: nodes.time_end_to_end(context),
        "deliver": lambda state: nodes.deliver(context),
    }
