"""The model's side of a chat. It talks and chooses actions; the code that it writes goes through a run's proposer."""

import re
import shlex
from typing import get_args

from kernelhone.agent.chat import terms
from kernelhone.agent.chat.actions import Actions
from kernelhone.agent.chat.commands import Action
from kernelhone.agent.llm import tokens
from kernelhone.agent.llm.client import Client
from kernelhone.agent.llm.parsing import last_object, whole_text, without_reasoning
from kernelhone.agent.llm.token_budget import SpentError, allow, most_usage
from kernelhone.agent.prompts import render
from kernelhone.agent.proposers.edits_to_proposal import validated
from kernelhone.conversations import Message, Usage
from kernelhone.errors import DraftError, InputError, ModelError
from kernelhone.records import Metric

# These take what the user typed after a slash command. The model has `set` and `ask` instead.
_USER_ONLY_ACTIONS = ("constraints", "code", "time", "help")
_MAX_MESSAGES = 60


def _prose(text: str) -> str:
    """The part of a reply to show: all but its reasoning, its action's block, and what may be the start of either."""
    return re.split(r"```json|`+j?s?o?\Z|\A\s*<\w*\Z", without_reasoning(text))[0].strip()


class Assistant:
    def __init__(self, actions: Actions) -> None:
        self._actions, self._history, self._ui = actions, actions.history, actions.ui
        self._client = Client(actions.settings, self._ui.progress)
        self.host = self._client.host

    def reply(self) -> Action | None:
        """Streams the model's reply to the chat so far, and returns the action that it chose, if any."""
        chat, shown = self._history.chat, ""

        def show(text: str) -> None:
            nonlocal shown
            if (prose := _prose(text)).startswith(shown):
                self._ui.stream(prose[len(shown) :])
                shown = prose

        def charge_lost(usage: Usage) -> None:
            chat.usage += usage
            allow(messages, settings, self._actions.spent() - reserved)

        messages, settings, reserved = self._prompt(), self._actions.settings, Usage()
        try:
            prompt = allow(messages, settings, self._actions.spent())
            # If the request is stopped, it may be billed all the same.
            chat.usage += (reserved := most_usage(prompt))
            message, usage = self._client.complete(prompt, charge_lost, show)
            show(message.text + "\n")
        except SpentError as error:
            chat.usage -= reserved
            raise InputError(str(error), "The slash commands still work.") from None
        except ModelError:
            chat.usage -= reserved
            raise
        finally:
            if shown:
                self._ui.stream("\n")
        chat.usage += usage - reserved
        chat.messages.append(
            message := Message(role="assistant", text=without_reasoning(message.text), cut=message.cut)
        )
        self._history.save()
        if (document := last_object(whole_text(message), {"do"})) is None:
            return None
        action: Action = validated(Action, document, "the model's action")
        if action.do in _USER_ONLY_ACTIONS:
            raise DraftError(f"the model's action is not valid: only the user may ask for `{action.do}`")
        return action

    def _prompt(self) -> list[Message]:
        """The messages to send. In a short context, results are dropped before what was said, and the older first."""
        chat = self._history.chat
        system = render(
            "chat",
            command=shlex.join(chat.command),
            metrics=get_args(Metric),
            constraints=terms.listed(chat.constraints),
            settings=terms.described(self._actions.settings),
        )
        recent = chat.messages[-_MAX_MESSAGES:]
        recent = recent[next(index for index, message in enumerate(recent) if message.role == "user") :]
        ranked = [
            message.model_copy(update={"rank": 2 if message.stub else 1, "stub": message.stub or "…"})
            for message in recent[:-1]
        ]
        last = recent[-1]
        if last.stub and tokens.most(last.text) > (room := self._actions.settings.context_tokens // 2):
            last = Message(role="user", text=last.text[: room * len(last.text) // tokens.most(last.text)] + "\n(cut)")
        return [Message(role="system", text=system), *ranked, last]
