"""Confines this process and all that it starts, with namespaces, Landlock and seccomp. None of it can be undone.

A worker calls `confine`. As a script, with a policy file and a command, it confines itself and becomes the command.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import resource
import signal
import socket
import struct
import sys
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long

# System calls that are newer than Linux 5.0 have one number on every architecture.
_IO_URING_SETUP, _MOUNT_SETATTR, _CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 425, 442, 444, 445, 446
# By machine: its audit code, then `socket`, `setsid` and `setpgid`.
_MACHINES = {"x86_64": (0xC000003E, 41, 112, 109), "aarch64": (0xC00000B7, 198, 157, 154)}
_NEW_MOUNTS, _NEW_IPC, _NEW_USER, _NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x40000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_SET_SECCOMP, _SET_SUBREAPER, _NO_NEW_PRIVILEGES = 22, 36, 38
_MAX_THREADS = 16384

# Landlock's rights, and the version of its interface that brought each later one.
_WRITE_FILE, _READ_FILE, _READ_DIR, _REFER, _TRUNCATE, _CONNECT = 1 << 1, 1 << 2, 1 << 3, 1 << 13, 1 << 14, 1 << 16
_LATER_RIGHTS = {2: _REFER, 3: _TRUNCATE, 9: _CONNECT}
_FILE_RIGHTS = _WRITE_FILE | _READ_FILE | _TRUNCATE | _CONNECT
_SCOPES_VERSION, _SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 6, 1, 2


def _call(function: Any, *arguments: Any) -> int:
    result = function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def _set_read_only(path: str, read_only: bool) -> None:
    change = struct.pack("4Q", read_only, not read_only, 0, 0)
    _call(_libc.syscall, _MOUNT_SETATTR, -100, os.fsencode(path), 0x8000 * read_only, change, len(change))


def _enter_namespaces(policy: dict[str, Any]) -> None:
    user, group = os.geteuid(), os.getegid()
    _call(_libc.unshare, _NEW_USER | _NEW_MOUNTS | _NEW_IPC | (0 if policy["network"] else _NEW_NETWORK))
    for name, content in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "w") as stream:
            stream.write(content)
    if not policy["network"]:
        # Its own loopback, which a single-rank `torch.distributed` needs.
        with socket.socket(socket.AF_UNIX) as handle:
            fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))
    # Landlock does not govern a file's mode, owner or times. A read-only mount does.
    _call(_libc.mount, None, b"/", None, _RECURSIVE | _PRIVATE, None)
    kernel_settings = [path for path in ("/proc/sys", "/proc/sysrq-trigger") if os.path.exists(path)]
    for path in policy["writable"] + kernel_settings:
        _call(_libc.mount, os.fsencode(path), os.fsencode(path), None, _BIND | _RECURSIVE, None)
    _set_read_only("/", True)
    for path in [*policy["writable"], "/proc"]:
        _set_read_only(path, False)
    if policy["own_shared_memory"]:
        _call(_libc.mount, b"tmpfs", b"/dev/shm", b"tmpfs", 0, None)
    elif os.path.ismount("/dev/shm"):
        _set_read_only("/dev/shm", False)
    os.chdir(os.getcwd())
    resource.setrlimit(resource.RLIMIT_NPROC, _lowered(resource.RLIMIT_NPROC, _MAX_THREADS))


def _lowered(kind: int, limit: int) -> tuple[int, int]:
    hard = resource.getrlimit(kind)[1]
    return (limit, limit) if hard == resource.RLIM_INFINITY else (min(limit, hard), min(limit, hard))


def _restrict_files(policy: dict[str, Any]) -> None:
    version = _call(_libc.syscall, _CREATE_RULESET, None, 0, 1)
    handled = (1 << 13) - 2 | sum(right for since, right in _LATER_RIGHTS.items() if version >= since)
    scopes = _SCOPE_SIGNALS | _SCOPE_ABSTRACT_SOCKETS if version >= _SCOPES_VERSION else 0
    attributes = struct.pack("3Q", handled, 0, scopes)
    ruleset = _call(_libc.syscall, _CREATE_RULESET, attributes, len(attributes), 0)
    grants = [("/", _READ_DIR), *((path, _READ_FILE) for path in policy["readable"])]
    # CUDA does not start unless it can name its threads in /proc.
    grants += [(path, _READ_FILE | _WRITE_FILE | _TRUNCATE) for path in [*policy["devices"], "/proc"]]
    grants += [(path, handled) for path in [*policy["writable"], "/dev/shm"]]
    for path, rights in grants:
        # An entry of a folder such as /tmp may have gone since the policy was made.
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_PATH)
            try:
                rights &= handled if os.path.isdir(path) else handled & _FILE_RIGHTS
                _call(_libc.syscall, _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
            finally:
                os.close(descriptor)
    _call(_libc.syscall, _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _filter_calls(refuse_network: bool) -> None:
    """No process leaves the group, which is stopped and killed whole. It is told that it did."""
    architecture, socket_call, *regroupings = _MACHINES[os.uname().machine]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, pretend, refuse = 0x7FFF0000, 0x50000, 0x50000 | errno.EACCES
    program = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), (answer, 0, 0, refuse), (load, 0, 0, 0)]
    # The x32 calls would be a second way to each of these, and io_uring a way to a socket.
    program += [(if_at_least, 0, 1, 0x40000000), (answer, 0, 0, refuse)]
    for number, outcome in [(_IO_URING_SETUP, refuse), *((each, pretend) for each in regroupings)]:
        program += [(if_equal, 0, 1, number), (answer, 0, 0, outcome)]
    if refuse_network:
        program += [(if_equal, 0, 3, socket_call), (load, 0, 0, 16), (if_equal, 1, 0, socket.AF_UNIX)]
        program += [(answer, 0, 0, refuse)]
    program += [(answer, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    _call(_libc.prctl, _SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def confine(policy: dict[str, Any]) -> None:
    """The process must have one thread."""
    if policy["namespaces"]:
        _enter_namespaces(policy)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Orphans stay among its descendants, where they are counted.
    _call(_libc.prctl, _SET_SUBREAPER, 1, 0, 0, 0)
    _call(_libc.prctl, _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _restrict_files(policy)
    _call(_libc.capset, ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24))
    _filter_calls(refuse_network=not (policy["network"] or policy["namespaces"]))


def _become(policy_file: str, command: list[str]) -> None:
    with open(policy_file, encoding="utf-8") as stream:
        policy = json.load(stream)
    try:
        confine(policy)
        # Python ignores these, and the command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _become(sys.argv[1], sys.argv[2:])
