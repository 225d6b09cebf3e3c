"""Python runs this at start-up, because the sandbox puts this folder on PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if shadowed and shadowed.loader:
        shadowed.loader.exec_module(importlib.util.module_from_spec(shadowed))
    if "_KERNELHONE_JOB" not in os.environ:
        return
    # Loaded by path and under a private name, so that none of our packages reach the user's Python.
    spec = importlib.util.spec_from_file_location("_kernelhone", os.path.join(os.path.dirname(here), "__init__.py"))
    assert spec
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("_kernelhone.startup").start()


_boot()
