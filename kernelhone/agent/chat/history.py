"""What a chat remembers, under `.kernelhone/chats/`. It is saved after every step."""

import secrets
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

from kernelhone import redaction
from kernelhone.agent import single_file
from kernelhone.conversations import Message, Usage
from kernelhone.errors import InputError
from kernelhone.evidence import Model
from kernelhone.ledger import FOLDER, FORMAT_VERSION, locked, make_folder, read, save
from kernelhone.records import UserRequest
from kernelhone.sandbox.repo import checkout
from kernelhone.sandbox.repo.command import Command
from kernelhone.settings import COMMAND_SETTINGS, Settings, load_settings


class Chat(Model):
    """A stored chat. `offered` is the run whose change is not yet written, and `applied` lists those that are."""

    format_version: int = FORMAT_VERSION
    id: str
    cwd: str
    command: list[str]
    flags: dict[str, Any] = {}
    messages: list[Message] = []
    constraints: UserRequest = UserRequest()
    usage: Usage = Usage()
    runs: list[str] = []
    offered: str | None = None
    applied: list[str] = []

    def model_post_init(self, _: Any) -> None:
        redaction.remember_commands(self.command, *map(self.flags.get, COMMAND_SETTINGS))


class ChatHistory:
    def __init__(self, home: Path, chat: Chat) -> None:
        self.home, self.chat = home, chat
        self.folder = home / FOLDER / "chats" / chat.id
        self.cwd = home / chat.cwd

    @classmethod
    def create(cls, folder: Path, command: list[str]) -> Self:
        location = single_file.locate(folder, command)
        checkout.find_repo(location.folder)
        Command.parse(location.command, location.folder)
        home = single_file.root(folder)
        return cls(home, Chat(id=secrets.token_hex(3), cwd=str(folder.relative_to(home)), command=command))

    @classmethod
    def find(cls, folder: Path, chat_id: str | None) -> Self:
        """Finds the chat of that id, or the newest."""
        home = single_file.root(folder)
        files = sorted((home / FOLDER).glob("chats/*/chat.json"), key=lambda file: file.stat().st_mtime_ns)
        if not (found := [file for file in files if chat_id in (None, file.parent.name)]):
            known = ", ".join(file.parent.name for file in files[:-11:-1])
            advice = f"Its newest chats are: {known}." if known else "Start one with: kernelhone chat -- COMMAND"
            raise InputError(f"{home} has no chat `{chat_id}`" if chat_id else f"{home} has no chat", advice)
        return cls(home, read(found[-1], Chat))

    def adopt(self, flags: dict[str, Any]) -> Settings:
        """Returns the chat's settings, after the given flags have replaced those that it had."""
        given = {name: value for name, value in flags.items() if value not in (None, [], ())}
        settings = load_settings(self.home, self.chat.flags | given)
        self.chat.flags |= settings.model_dump(mode="json", include=set(given))
        return settings

    def locked(self) -> AbstractContextManager[None]:
        return locked(make_folder(self.home, self.folder), f"chat {self.chat.id}")

    def save(self) -> None:
        save(make_folder(self.home, self.folder) / "chat.json", self.chat)
