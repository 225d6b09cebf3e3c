import sys
import threading

import psutil
import pytest

from kernelhone.agent.chat.commands import constraints_in
from kernelhone.ledger import Ledger
from tests.models import Raw, block, candidate, delta, error, wait_until
from tests.repos import ADD, RUN_ADD, kernelhone, make_repo, replaced, write
from tests.terminals import chat

pytestmark = pytest.mark.no_gpu
WORKLOAD = ("--", sys.executable, "main.py")
ASKS = "[y/N] "


def test_slash_commands_need_no_model_and_writing_needs_consent(tmp_path):
    script = ADD + RUN_ADD.replace("from ops import DEVICE, add\n", "")
    write(tmp_path, {"my kernel.py": script})
    with chat(tmp_path, "my kernel.py") as terminal:
        assert "No model is configured" in terminal.until()
        assert "gpu-kernel-execution" in terminal.enter("/skills")
        assert "no change to undo" in terminal.enter("/undo")
        assert "no command /nope" in terminal.enter("/nope")
        assert "needs a model" in terminal.enter("write me a poem")
        shown = terminal.enter("/optimize", ASKS)
        assert "\x1b[32m+" in shown and "\x1b[31m-" in shown and "never timed" in shown
        assert "Nothing was written" in terminal.enter("")
        assert "bad_relation" in terminal.enter("/records")
        terminal.enter("/apply", ASKS)
        terminal.leave()
    assert (tmp_path / "my kernel.py").read_text() == script

    with chat(tmp_path, "--resume") as terminal:
        assert "Write my kernel.py?" in terminal.until(ASKS)
        assert "Applied" in terminal.enter("y")
        applied = (tmp_path / "my kernel.py").read_text()
        assert applied != script
        # The line before the last, which was the answer, came from the earlier process.
        assert "no change to apply" in terminal.enter("\x1b[A" * 2)
        write(tmp_path, {"my kernel.py": applied + "# mine\n"})
        terminal.enter("undo that", ASKS)
        assert "has been edited since" in terminal.enter("y")
        terminal.leave()
    write(tmp_path, {"my kernel.py": applied})

    with chat(tmp_path, "--resume") as terminal:
        assert "undo that" in terminal.until()
        assert (tmp_path / "my kernel.py").read_text() == applied
        terminal.enter("Undo that.", ASKS)
        assert "Undone" in terminal.enter("y")
        assert "--resume" in terminal.leave()
    assert (tmp_path / "my kernel.py").read_text() == script


@pytest.mark.slow
def test_model_explains_and_fuses_under_the_users_constraint(tmp_path, server):
    layer = "\n\ndef layer(x, y, bias):\n    return add(x, y) + bias\n"
    main = "import torch\nfrom ops import layer\n\nlayer(*torch.randn(3, 512))\n"
    repo = make_repo(tmp_path / "repo", {"ops.py": ADD + layer, "main.py": main})
    fused = candidate("    return add(x, y) + bias", "    return add(add(x, y), bias.contiguous())", restart=True)
    server.script += [
        "Let me look.\n" + block({"do": "profile"}),
        "Its programs are \x1b[2Jsmall.",
        # The model forgets the constraint, and its first rewrite rounds in another order.
        "On it.\n" + block({"do": "optimize", "name": "layer", "change": "fuse the bias"}),
        candidate("    return add(x, y) + bias", "    return add(x, add(y, bias))"),
        fused,
    ]
    with chat(repo, "--model", "m", "--no-isolation", *WORKLOAD, KERNELHONE_DRAFTS="1") as terminal:
        terminal.until()
        shown = terminal.enter("Why is this slow?")
        assert "add_kernel" in shown and "Its programs are [2Jsmall." in shown and '"do"' not in shown
        assert "2 requests" in shown and "def add_kernel" in server.told(1) and "ops.py:layer" in server.told(1)
        assert "The judge enforces: same_bits" in terminal.enter("fuse the bias into the add, keep it bit-exact", ASKS)
        assert "fuse the bias" in server.told(3)
        terminal.enter("y")
    first, second = Ledger.find(repo, None).candidates()
    assert (first.correct, first.ruling.gate, second.correct) == (False, "correctness", True)
    assert "policy `exact`" in first.ruling.reason and "same_bits" in second.record.preserved_invariants
    assert (repo / "ops.py").read_text() == replaced(
        ADD + layer, "add(x, y) + bias", "add(add(x, y), bias.contiguous())"
    )


@pytest.mark.cold
def test_ctrl_c_stops_the_step_and_not_the_conversation(add_repo, server, tmp_path):
    began = tmp_path / "signals" / "began"
    write(add_repo, {"main.py": f"import time\nopen({str(began)!r}, 'w')\ntime.sleep(600)\n"})
    released = threading.Event()
    server.script += [
        Raw(200, [delta("Streaming"), released.wait]),
        error(401, "bad key"),
        block({"do": "dance"}),
        "Still here.",
    ]
    with chat(add_repo, "--model", "m", "--writable", str(began.parent), *WORKLOAD) as terminal:
        terminal.until()
        terminal.enter("hello", "Streaming")
        terminal.child.sendintr()
        assert "Stopped" in terminal.until()
        released.set()
        terminal.child.sendline("/profile")
        wait_until(began.exists)
        terminal.child.sendintr()
        assert "Stopped" in terminal.until()
        assert not [
            child for child in psutil.Process(terminal.child.pid).children(True) if "main.py" in child.cmdline()
        ]
        terminal.child.send("half a line")
        terminal.until("half a line")
        terminal.child.sendintr()
        terminal.until()
        assert "Check OPENAI_API_KEY" in terminal.enter("hello?")
        assert "not valid" in terminal.enter("hello??")
        assert "Still here." in terminal.enter("anyone?")
        terminal.leave()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "no workload command"), (["--resume"], "has no chat"), (["gone.py"], "cannot read gone.py")],
)
def test_bad_start_is_refused(add_repo, arguments, words):
    result = kernelhone(add_repo, "chat", *arguments)
    assert result.returncode == 2 and words in result.stderr and not (add_repo / ".kernelhone").exists()


@pytest.mark.parametrize(
    ("line", "constraints"),
    [
        ("fuse it, keep it bit-exact", ["same_bits"]),
        ("Bitwise identical, and don't add any spills", ["same_bits", "spill_bytes == 0"]),
        ("no atomics and no extra memory", ["atomics == 0", "peak_bytes <= baseline"]),
        ("it doesn't need to be bit-exact", []),
        ("why does it spill?", []),
    ],
)
def test_constraints_are_read_from_the_users_words(line, constraints):
    request = constraints_in(line)
    assert [*request.invariants, *map(str, request.conditions)] == constraints
