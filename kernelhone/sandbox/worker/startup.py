"""Prepares any Python process of the workload. Nothing heavy is imported until the user's code imports Triton."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from typing import Any

from . import imports, job, versions
from .record import environment, reads, seeds, stopping


def start() -> None:
    _place_bytecode()
    sys.meta_path.insert(0, imports.Finder())
    if job.JOB["workspace"] != job.JOB["origin"]:
        imports.after_import("shutil", _remove_linked_folders)
    mode = job.JOB["mode"]
    if mode == "serve":
        return
    job.report("start", {})
    stopping.install()
    if mode == "trace":
        reads.install()
        environment.install()
    if mode == "capture":
        seeds.install()
    # A marked line can run before Triton is imported, so its hook is found late.
    for hook in ("step", "site"):
        setattr(builtins, f"_kernelhone_{hook}", _late(mode, hook))
    imports.before_import("triton", _choose_device)
    imports.after_import("triton", lambda: _install(mode))
    if job.JOB.get("watches_torch"):
        imports.after_import("torch", _import_triton)
    if mode == "plain":
        vars(builtins)["_kernelhone_step"] = lambda _: stopping.count_step()


def _recorder(mode: str) -> str:
    """The name of the module that watches a workload in this mode."""
    return f"{__package__}.record.{mode}"


def _late(mode: str, hook: str) -> Any:
    def call(*arguments: Any) -> Any:
        importlib.import_module("triton")
        return getattr(sys.modules[_recorder(mode)], hook)(*arguments)

    return call


def _place_bytecode() -> None:
    """Write no bytecode beside the user's files. A torch installed without any is cached, which saves seconds."""
    spec = importlib.util.find_spec("torch")
    uncached = bool(spec and spec.cached and not os.path.exists(spec.cached))
    sys.dont_write_bytecode = not uncached
    if uncached:
        sys.pycache_prefix = job.JOB["bytecode"]


def _remove_linked_folders() -> None:
    """In a mirror a large folder is a link, which `rmtree` refuses. Any change to it makes it a real one."""
    shutil: Any = sys.modules["shutil"]
    rmtree = shutil.rmtree

    @functools.wraps(rmtree)
    def remove(path: Any, *arguments: Any, **options: Any) -> Any:
        if os.path.islink(path):
            with contextlib.suppress(OSError):
                os.utime(path)
        return rmtree(path, *arguments, **options)

    shutil.rmtree = remove


def _import_triton() -> None:
    """Our hooks come with Triton, which a workload of plain PyTorch would never import."""
    # Triton may itself be what imports torch.
    if "triton" not in sys.modules:
        importlib.import_module("triton")


def _choose_device() -> None:
    import torch

    # This count comes from NVML, so it does not start CUDA behind the user's back.
    if torch.cuda.device_count() == 0:
        os.environ["TRITON_INTERPRET"] = "1"
    if os.environ.get("TRITON_INTERPRET") == "1":
        os.environ["TORCHDYNAMO_DISABLE"] = "1"


def _install(mode: str) -> None:
    if complaint := versions.complaint():
        job.report("unsupported", {"why": complaint})
        os._exit(1)
    from .triton_compat import compile_cache, interpreter, patching

    compile_cache.install()
    if patching.interpreting():
        interpreter.bridge_interpreter()
    if mode == "plain":
        return
    module = importlib.import_module(_recorder(mode))
    module.install()
    if hasattr(module, "step"):
        vars(builtins)["_kernelhone_step"] = module.step
