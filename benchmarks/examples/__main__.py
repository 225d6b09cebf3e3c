"""Checks each worked example of the skills against PyTorch's libraries, and times it beside the fastest of them.

    python -m benchmarks.examples [NAME ...]
    TRITON_INTERPRET=1 python -m benchmarks.examples --dry-run

Several of these may run at once on one GPU. They compile side by side, and take turns to time.
"""

import argparse
import contextlib
import fcntl
import functools
import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import triton.testing

from benchmarks.examples.cases import CASES, Tensors, as_tuple

# A few roundings to bf16 on each side.
MAX_DIFFERENCE = 0.02
COLUMNS = [
    "Example",
    "Size",
    "Example, µs",
    "Fastest library",
    "Library, µs",
    "Library ÷ example",
    "Difference",
    "Notes",
]


@contextlib.contextmanager
def gpu_turn(kind):
    with (Path(tempfile.gettempdir()) / f"kernelhone-examples-{os.getuid()}.lock").open("a+") as file:
        fcntl.flock(file, kind)
        yield


def difference(results, expected):
    """The largest norm of a result's difference from the library's, relative to the norm of the library's."""
    pairs = zip(as_tuple(results), as_tuple(expected), strict=True)
    return torch.stack([(got.float() - want.float()).norm() / want.float().norm() for got, want in pairs]).max().item()


def time_us(call, dry_run):
    if dry_run:
        call()
        return float("nan")
    return 1000 * triton.testing.do_bench(call, warmup=10, rep=50, return_mode="median")


def described(error):
    return f"{type(error).__name__}: {' '.join(str(error).replace('|', ' ').split())[:120]}"


def measure(name, dry_run):
    """The cells of the example's row after its name, and whether it agrees with the fastest library."""
    size = CASES[name].small[0] if dry_run else CASES[name].real
    calls, differences, notes = {}, {}, []
    with gpu_turn(fcntl.LOCK_SH):
        torch.manual_seed(0)
        make = Tensors("cpu", torch.float16) if dry_run else Tensors("cuda", torch.bfloat16)
        problem = CASES[name].build(make, **size)
        results = problem.example()
        for library, prepare in problem.libraries.items():
            try:
                call = prepare()
                differences[library] = difference(results, call())
                calls[library] = call
            except Exception as error:
                notes.append(f"{library} failed with {described(error)}")
    if not calls:
        raise RuntimeError("; ".join(notes))

    timed = functools.partial(time_us, dry_run=dry_run)
    with gpu_turn(fcntl.LOCK_EX):
        example_us = timed(problem.example)
        library_us = {library: timed(call) for library, call in calls.items()}
    best, *others = sorted(library_us, key=library_us.get)
    agrees = differences[best] <= MAX_DIFFERENCE
    notes += [f"{library}: {library_us[library]:.0f} µs, difference {differences[library]:.1e}" for library in others]
    shown = {key: f"{sum(value)} in {len(value)}" if isinstance(value, list) else value for key, value in size.items()}
    return [
        ", ".join(f"{key} {value}" for key, value in shown.items() if value),
        f"{example_us:.0f}",
        best,
        f"{library_us[best]:.0f}",
        f"{library_us[best] / example_us:.2f}",
        f"{differences[best]:.1e}" if agrees else f"WRONG: {differences[best]:.1e}",
        "; ".join(notes),
    ], agrees


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--dry-run", action="store_true", help="use tiny sizes on the CPU, and time nothing")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"`{unknown[0]}` is no example; the examples are {', '.join(CASES)}")
    if arguments.dry_run:
        # Imported only here, so that timing needs nothing but torch and Triton.
        from kernelhone.sandbox.worker.triton_compat.interpreter import bridge_interpreter

        bridge_interpreter()
    if not arguments.names:
        print_row(COLUMNS)
        print_row(["---"] * len(COLUMNS))
    all_agree = True
    for name in arguments.names or CASES:
        try:
            cells, agrees = measure(name, arguments.dry_run)
        except Exception as error:
            traceback.print_exc()
            cells, agrees = [*[""] * (len(COLUMNS) - 2), f"FAILED with {described(error)}"], False
        print_row([f"`{name}`", *cells])
        all_agree &= agrees
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
