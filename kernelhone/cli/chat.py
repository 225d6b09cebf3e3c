import shlex
from pathlib import Path
from typing import Annotated

import typer

from kernelhone.cli import options
from kernelhone.errors import InputError


def chat(
    context: typer.Context,
    command: options.Workload = None,
    repo: options.Repo = Path(),
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the newest chat, or with the one whose id is given.")
    ] = False,
    budget: options.Budget = None,
    policy: options.Policy = None,
    max_error: options.MaxError = None,
    metric: options.Metric = None,
    metric_goal: options.MetricGoal = None,
    step: options.Step = None,
    ready: options.Ready = None,
    client: options.Client = None,
    package: options.Package = None,
    test: options.Test = None,
    shapes: options.Shapes = None,
    skills: options.Skills = None,
    model: options.Model = None,
    reasoning_effort: options.ReasoningEffort = None,
    context_tokens: options.ContextTokens = None,
    token_limit: options.TokenLimit = None,
    cost_limit: options.CostLimit = None,
    input_price: options.Price = None,
    output_price: options.Price = None,
    isolation: options.Isolation = None,
    network: options.Network = None,
    readable: options.Readable = None,
    writable: options.Writable = None,
) -> None:
    """Talk about a workload or a kernel file. It asks before it writes, and its slash commands need no model."""
    from kernelhone.agent.chat import graph
    from kernelhone.agent.chat.actions import Actions
    from kernelhone.agent.chat.assistant import Assistant
    from kernelhone.agent.chat.history import ChatHistory
    from kernelhone.cli.terminal import Terminal
    from kernelhone.publish.summary import spending

    words, terminal = command or [], Terminal()
    if resume and len(words) > 1:
        raise InputError("--resume takes a chat's id, and no command")
    if resume:
        history = ChatHistory.find(repo.resolve(), "".join(words) or None)
    else:
        history = ChatHistory.create(repo.resolve(), words)
    actions = Actions(history, history.adopt(options.settings_flags(context)), terminal)
    assistant = Assistant(actions) if actions.settings.model else None
    with history.locked(), graph.opened(graph.ChatTurn(actions, assistant)) as talk:
        who = f"The model is {actions.settings.model}, at {assistant.host}." if assistant else "No model is configured."
        terminal.show(
            f"Chat {history.chat.id} on `{shlex.join(history.chat.command)}`. {who} /help lists the commands."
        )
        recent = [message for message in history.chat.messages if not message.stub][-4:]
        for message in recent:
            terminal.progress(f"> {message.text}" if message.role == "user" else message.text)

        def respond(line: str) -> None:
            before = actions.spent()
            try:
                talk.log(line)
            finally:
                history.save()
                if (spent := actions.spent()) != before:
                    terminal.progress(f"So far: {spending(spent, actions.settings)}.")

        terminal.converse(history.folder.parent / "history", talk.ask_what_is_open, respond)
    terminal.show(f"Go on with: kernelhone chat --resume {history.chat.id}")
