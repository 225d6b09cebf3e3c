"""A parent that has imported torch and has not touched CUDA, and the workers that it forks on request."""

from __future__ import annotations

import faulthandler
import gc
import importlib
import json
import os
import signal
import socket
import sys
import tempfile
import traceback
import warnings
from typing import Any

from . import confinement, job


def main() -> None:
    # Otherwise a library that asks whether CUDA is available would start it, and no child could use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    warnings.filterwarnings("ignore", message=".*fork.*", category=DeprecationWarning)
    # Nothing that these imports make is garbage, and looking for some takes a quarter of their time.
    gc.disable()
    # Autograd would import this, slowly, at each worker's first backward.
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    control = socket.socket(fileno=job.JOB["control"])
    compiles = job.JOB["offline"] or not job.JOB["interpreted"]
    os.environ["TRITON_INTERPRET"] = "0" if compiles else "1"
    if job.JOB["offline"]:
        # ptxas refuses the line table of a file whose path is not ASCII.
        os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    # Meta tensors need torch._dynamo.
    if compiles:
        importlib.import_module("torch._dynamo")
    for name in [*job.JOB["preload"], f"{__package__}.service"]:
        importlib.import_module(name)
    if not compiles:
        # Before any library binds a function that the bridge replaces.
        importlib.import_module(f"{__package__}.triton_compat.interpreter").bridge_interpreter()
    # An offline worker's driver is not there yet, and a library may ask for it as it loads.
    if not job.JOB["offline"]:
        importlib.import_module(f"{__package__}.preloading").preload(job.JOB["slow_imports"], has_gpu=compiles)
    gc.freeze()
    gc.enable()
    if compiles:
        importlib.import_module(f"{__package__}.triton_compat.compiler").warm_up_compiler()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, descriptors, _, _ = socket.recv_fds(control, 16, 3)
        if not message:
            return
        if (pid := os.fork()) == 0:
            control.close()
            try:
                _work(*descriptors)
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        control.send(str(pid).encode())


def _work(channel: int, exchange: int, log: int) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor in (channel, exchange):
        os.set_inheritable(descriptor, False)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    stream = socket.socket(fileno=channel).makefile("rwb")
    setup = json.loads(stream.readline())
    os.environ.update(setup["variables"])
    tempfile.tempdir = None
    confinement.confine(setup["policy"])
    service = _open(setup, exchange)
    for line in stream:
        stream.write(json.dumps(_answer(service, json.loads(line))).encode() + b"\n")
        stream.flush()


def once() -> None:
    """A worker that a tool has started. It prints its answer to one request for each of its job's calls."""
    service = _open(dict(job.JOB), -1)
    for call in job.JOB["calls"]:
        print("kernelhone:", json.dumps(_answer(service, {"ask": job.JOB["ask"], "call": call})), flush=True)


def _open(setup: dict[str, Any], exchange: int) -> Any:
    job.JOB.update(setup)
    job.ROOTS[:] = [setup["workspace"]]
    sys.path[:], sys.argv[:] = setup["path"], setup["argv"]
    os.makedirs(setup["cwd"], exist_ok=True)
    os.chdir(setup["cwd"])

    from .compare.shared_memory import SharedResults
    from .replay import launches, race_check
    from .runtime import guarded_memory, side_effects
    from .service import Service
    from .triton_compat import compile_cache, compiler, interpreter, patching

    if job.JOB["interpreted"]:
        # Without a GPU tensors are tiny, and waking a second thread costs more than any operation on them.
        sys.modules["torch"].set_num_threads(1)
    if job.JOB["offline"]:
        compiler.go_offline()
    elif patching.interpreting():
        interpreter.imitate_tensor_cores()
        interpreter.watch_accesses(race_check.note)
    compile_cache.install()
    launches.install()
    guarded_memory.install()
    side_effects.remember()
    return Service(SharedResults(exchange), has_gpu=not job.JOB["interpreted"])


def _answer(service: Any, request: dict[str, Any]) -> dict[str, Any]:
    from .errors import as_fault
    from .runtime.compile_time import synchronize
    from .runtime.guarded_memory import trim

    ask = request.pop("ask")
    try:
        reply = {"value": getattr(service, ask)(**request)}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        reply = {"fault": as_fault(error)}
    try:
        synchronize()
        # The next turn of a timing must find its memory at hand.
        if ask not in ("warm_up", "time"):
            trim()
    except RuntimeError as error:
        # The error is sticky: nothing can run in this context again.
        return {"fault": as_fault(error, "lost")}
    return reply
