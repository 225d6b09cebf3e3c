"""kernelhone makes the Triton kernels of a repository faster, and proves it."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Estimate",
    "InputError",
    "Profile",
    "Record",
    "Result",
    "Settings",
    "Timing",
    "benchmark",
    "estimate",
    "optimize",
    "profile",
    "tuned",
    "verify",
]
_MODULES = {"Estimate": "estimates", "estimate": "estimates", "tuned": "runtime"}

if TYPE_CHECKING:
    from kernelhone.api import Profile, Result, Settings, Timing, benchmark, optimize, profile, verify
    from kernelhone.errors import InputError
    from kernelhone.estimates import Estimate, estimate
    from kernelhone.records import Record
    from kernelhone.runtime import tuned
else:

    def __getattr__(name: str) -> object:
        """Imports a public name on first use, so that `--help` is quick."""
        if name not in __all__:
            raise AttributeError(f"module 'kernelhone' has no attribute {name!r}")
        return getattr(importlib.import_module(f"kernelhone.{_MODULES.get(name, 'api')}"), name)
