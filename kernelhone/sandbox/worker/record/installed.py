"""Names the installed packages that a workload's time may lie in."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import sys
from typing import Any

from .. import job

_NEVER_EDITED = {"torch", "triton", "__main__", "__mp_main__", job.__package__, *sys.stdlib_module_names}


@functools.cache
def package_of(module: str) -> str:
    """The top-level package of the module of that name, or "" if it is not one that a patch could be for."""
    name = str(module).partition(".")[0]
    return "" if name in _NEVER_EDITED or not _path_of(name) else name


def _path_of(package: str) -> str:
    module = sys.modules.get(package)
    return next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None) or ""


def describe(package: str) -> dict[str, Any]:
    """A `protocol.InstalledPackage`. Its path is the real one, and not that of this process's workspace."""
    path = job.portable(os.path.abspath(_path_of(package))).replace("{workspace}", job.JOB["origin"])
    try:
        distribution = importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        return {"path": path, "release": ""}
    return {"path": path, "release": f"{distribution.metadata['Name']} {distribution.version}"}
