"""One turn of a chat, as a graph.

It stops at an interrupt before it writes to the user's files, and before a model's reading of the user's words changes
a constraint or a setting.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt

from kernelhone.agent import checkpoints
from kernelhone.agent.chat.actions import Actions
from kernelhone.agent.chat.assistant import Assistant
from kernelhone.agent.chat.commands import Action, read_line
from kernelhone.agent.runner import tracing
from kernelhone.conversations import Message
from kernelhone.errors import InputError, ModelError, SandboxError, StorageError

MAX_REPLIES = 6
_WRITES = ("apply", "undo")


class ChatState(TypedDict, total=False):
    """`replies` counts the model's replies in this turn. While `listening` is set, each result goes to the model."""

    line: str
    action: dict[str, Any] | None
    listening: bool
    replies: int


@dataclass
class ChatTurn:
    actions: Actions
    assistant: Assistant | None

    def read_input(self, state: ChatState) -> ChatState:
        line = state["line"]
        action = read_line(line, self.assistant is not None)
        self._note(Message(role="user", text=line))
        return {"action": action.model_dump() if action else None, "listening": action is None, "replies": 0}

    def ask_model(self, state: ChatState) -> ChatState:
        assert self.assistant
        if state["replies"] >= MAX_REPLIES:
            raise InputError(f"the model has replied {MAX_REPLIES} times without coming to an end")
        action = self.assistant.reply()
        return {
            "action": action.model_dump() if action else None,
            "listening": bool(action),
            "replies": state["replies"] + 1,
        }

    def confirm(self, state: ChatState) -> ChatState:
        action = Action.model_validate(state["action"])
        try:
            steps = self.actions.to_confirm(action)
        except InputError as error:
            return self._failed(action, error)
        if steps and not interrupt("\n".join([*steps, "Is that what you mean?"]))["agreed"]:
            self.actions.ui.show("Nothing was changed or started.")
            self._result(action, f"The user refused this, so nothing was done: {' '.join(steps)}")
            return {"action": None, "listening": False}
        # The answer may come in a later process, which has no model.
        return {"listening": self.assistant is not None}

    def act(self, state: ChatState) -> ChatState:
        action = Action.model_validate(state["action"])
        try:
            self._result(action, self.actions.do(action))
        except (ModelError, StorageError):
            raise
        except (InputError, SandboxError) as error:
            if not state["listening"]:
                raise InputError(str(error)) from None
            return self._failed(action, error)
        if action.do not in ("optimize", "verify", "resume"):
            return {"action": None}
        # The verdict is the judge's to state, and the model adds nothing to it.
        return {"action": {"do": "apply"} if self.actions.has_new_offer else None, "listening": False}

    def write(self, state: ChatState) -> ChatState:
        # An older release's checkpoint holds fields that an action no longer has.
        action = Action.model_validate({"do": (state["action"] or {})["do"]})
        try:
            question = self.actions.question(action)
            agreed = not question or interrupt(question)["agreed"]
            result = self.actions.write(action) if agreed else "Nothing was written."
        except (InputError, OSError) as error:
            # A step that failed would be run again on resuming, with the consent that was given for this one.
            result = f"error: {error}"
        self.actions.ui.show(result)
        self._result(action, result)
        return {"action": None, "listening": False}

    def _failed(self, action: Action, error: Exception) -> ChatState:
        """Tells the model why its action failed, so that it can try another."""
        self.actions.ui.show(f"error: {error}")
        self._result(action, f"It failed: {error}")
        return {"action": None, "listening": self.assistant is not None}

    def _result(self, action: Action, text: str) -> None:
        self._note(
            Message(role="user", text=f"[Result of {action.do}]\n{text}", stub=f"[An old result of {action.do}]")
        )

    def _note(self, message: Message) -> None:
        self.actions.history.chat.messages.append(message)
        self.actions.history.save()


def _next(state: ChatState) -> str:
    if action := state["action"]:
        return "write" if action["do"] in _WRITES else "act"
    return "think" if state["listening"] else END


def _after_reply(state: ChatState) -> str:
    return "confirm" if (step := _next(state)) == "act" else step


class ChatRunner:
    def __init__(self, turn: ChatTurn, saver: SqliteSaver) -> None:
        graph = StateGraph(ChatState)
        # Stored checkpoints hold these names.
        nodes: dict[str, Any] = {
            "hear": turn.read_input,
            "think": turn.ask_model,
            "confirm": turn.confirm,
            "act": turn.act,
            "write": turn.write,
        }
        for name, step in nodes.items():
            graph.add_node(name, step)
            route = _after_reply if name == "think" else _next
            graph.add_conditional_edges(name, route, ["think", "confirm", "act", "write", END])
        graph.add_edge(START, "hear")
        self._graph, self._actions = graph.compile(checkpointer=saver), turn.actions
        self._config: Any = {"configurable": {"thread_id": turn.actions.history.chat.id}}

    def log(self, line: str) -> None:
        """Runs one turn on a line that the user typed."""
        self._invoke({"line": line})
        self.ask_what_is_open()

    def ask_what_is_open(self) -> None:
        """Asks any question that the graph waits on, which an earlier process may have left unanswered."""
        while waiting := self._graph.get_state(self._config).interrupts:
            self._invoke(Command(resume={"agreed": self._actions.ui.confirm(waiting[0].value)}))

    def _invoke(self, graph_input: Any) -> None:
        with tracing(self._actions.settings.tracing):
            self._graph.invoke(graph_input, self._config, durability="sync")


@contextlib.contextmanager
def opened(turn: ChatTurn) -> Iterator[ChatRunner]:
    history = turn.actions.history
    history.save()
    with (
        checkpoints.opened(history.folder / "checkpoints.sqlite", history.chat.id, turn.actions.ui.progress) as saver,
        contextlib.closing(turn.actions),
    ):
        yield ChatRunner(turn, saver)
