"""The `kernelhone` command. Commands import the rest of the package only when they run, so `--help` is quick."""

import atexit
import gc
import signal
import sys
from types import FrameType

import typer

from kernelhone.cli.batch import batch
from kernelhone.cli.chat import chat
from kernelhone.cli.demo import demo
from kernelhone.cli.doctor import doctor
from kernelhone.cli.eval import suites
from kernelhone.cli.init import init
from kernelhone.cli.mcp import mcp
from kernelhone.cli.optimize import optimize
from kernelhone.cli.pr import pr
from kernelhone.cli.profile import profile
from kernelhone.cli.report import report
from kernelhone.cli.resume import resume
from kernelhone.cli.skills import skills
from kernelhone.cli.verify import verify
from kernelhone.errors import InputError

app = typer.Typer(
    help="Make a repository's Triton kernels faster, and prove it.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, doctor, profile, optimize, verify, init, batch, pr, resume, report, chat, mcp, skills):
    app.command()(command)
app.add_typer(suites, name="eval")


_signals: list[int] = []


def _stop(number: int, _: FrameType | None) -> None:
    _signals.append(number)
    kept = ": finished candidates are kept. Go on with: kernelhone resume" * (
        sys.argv[1:2] not in (["eval"], ["chat"], ["pr"])
    )
    print(f"\ninterrupted{kept}", file=sys.stderr)
    raise SystemExit(128 + number)


def main() -> None:
    # At its usual pace, the collector adds a second to importing LangGraph and to leaving.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, or in the background of a script, a signal is ignored on purpose.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    # Results hold × and µ, which a terminal set to ASCII cannot show.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="kernelhone")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception:
        # A library that is stopped part of the way through may fail as it unwinds.
        if not _signals:
            raise
        sys.exit(128 + _signals[0])
