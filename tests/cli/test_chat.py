import sys
import threading

import psutil
import pytest

from kernelhone.agent.chat.history import ChatHistory
from kernelhone.ledger import Ledger
from tests.models import Raw, block, candidate, delta, error, wait_until
from tests.repos import ADD, RUN_ADD, answer, kernelhone, make_repo, replaced, write
from tests.terminals import chat
from tests.test_stored_formats import restored

pytestmark = pytest.mark.no_gpu
WORKLOAD = ("--", sys.executable, "main.py")
ASKS = "[y/N] "
PROFILES = "running the workload"
SCALE = ADD[ADD.index("\n\n@triton.jit") :].replace("add", "row_scale").replace("x + y", "x * y")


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


def test_one_profile_serves_questions_and_a_named_search_until_a_file_changes(tmp_path):
    main = "import torch\nfrom ops import add, row_scale\n\nx = torch.randn(512)\nrow_scale(add(x, x + 1), x)\n"
    repo = make_repo(tmp_path / "repo", {"ops.py": ADD + SCALE, "main.py": main})
    with chat(repo, *WORKLOAD) as terminal:
        terminal.until()
        shown = terminal.enter("/code row_scale ttir")
        assert PROFILES in shown and "arith.mulf" in shown
        processes = psutil.Process(terminal.child.pid).children(recursive=True)
        shown = terminal.enter("/set shapes 512=2048") + terminal.enter("/time add 512=2048")
        assert "size 512 as 2048" in shown and "grid [16]" in shown and "nothing was timed" in shown
        assert all(process.is_running() for process in processes)
        assert "no captured call has the sizes" in terminal.enter("/time 7=8")
        assert "names no site" in terminal.enter("optimize add without atomics")
        shown += terminal.enter("make row scale faster", ASKS)
        assert "Working on ops.py:row_scale alone" in shown and PROFILES not in shown
        ledger = Ledger.find(repo, None)
        assert {candidate.site for candidate in ledger.candidates()} == {"ops.py:row_scale"}
        assert ledger.run().settings.shapes == [{512: 2048}]
        terminal.enter("n")
        terminal.enter("/set tolerance exact")
        assert "judged before you changed the tolerance" in terminal.enter("/apply", ASKS)
        terminal.enter("y")
        assert (repo / "ops.py").read_text().startswith(ADD)
        assert PROFILES in terminal.enter("/profile")
        terminal.leave()
    assert not any(process.is_running() for process in processes)
    assert not list(repo.glob(".kernelhone/runs/*/work"))


def test_stopped_run_outlives_the_profile_of_an_installed_package_that_it_began_from(tmp_path):
    write(installed := tmp_path / "site-packages", {"theirs/__init__.py": "", "theirs/ops.py": ADD})
    repo = make_repo(tmp_path / "app", {"main.py": replaced(RUN_ADD, "from ops", "from theirs.ops")})
    with chat(repo, "--", f"PYTHONPATH={installed}", sys.executable, "main.py") as terminal:
        terminal.until()
        terminal.enter("/optimize", "checking it")
        terminal.child.sendintr()
        assert "Stopped" in terminal.until()
        assert PROFILES not in terminal.enter("/code")
        write(installed, {"theirs/ops.py": replaced(ADD, "x + y", "y + x")})
        assert PROFILES in terminal.enter("/code")
        terminal.leave()
    resumed = kernelhone(repo, "resume", *ChatHistory.find(repo, None).chat.runs, "--json")
    assert "running it again" not in resumed.stderr and answer(resumed)["verdict"] == "unmeasured"


def test_chat_of_an_earlier_release_goes_on_to_write_its_change(tmp_path):
    with chat(repo := restored("chat", tmp_path), "--resume") as terminal:
        assert "/optimize" in terminal.until()
        assert "Write ops.py?" in terminal.enter("/apply", ASKS)
        assert "Applied" in terminal.enter("y")
        terminal.leave()
    assert "BLOCK=512" in (repo / "ops.py").read_text()


def test_users_own_edit_is_judged_under_their_constraints_and_tests(add_repo):
    with chat(add_repo, *WORKLOAD) as terminal:
        terminal.until()
        assert "no change against HEAD" in terminal.enter("/verify")
        write(add_repo, {"ops.py": replaced(ADD, "x + y", "(x + 1) + (y - 1)")})
        terminal.enter("/constraints add same_bits")
        shown = terminal.enter("/verify")
        assert "rejected" in shown.lower() and "policy `exact`" in shown
        write(add_repo, {"ops.py": replaced(ADD, "x + y", "y + x")})
        terminal.enter(f"/set tests {sys.executable} main.py")
        assert "unmeasured" in terminal.enter("/verify").lower()
        assert Ledger.find(add_repo, None).run().settings.test == f"{sys.executable} main.py"
        assert "no change to apply" in terminal.enter("/apply")
        terminal.leave()


def test_only_what_the_model_reads_and_the_user_confirms_becomes_a_term(add_repo, server):
    no_atomics = {"metric": "atomics", "relation": "==", "value": 0}
    server.script += [
        "It is.",
        block({"do": "ask", "ask": {"search": "tl.atomic|tl.store"}}),
        "No two programs write to one place.",
        block({"do": "optimize", "conditions": [no_atomics], "settings": {"tests": "true"}}),
        block({"do": "set", "settings": {"budget": "soon"}}),
        block({"do": "set", "invariants": ["same_bits"], "settings": {"budget": "5m"}}),
        "Done.",
        block({"do": "set", "lift": ["same_bits"], "settings": {"tolerance": 0.01}}),
        "Lifted.",
        block({"do": "verify", "name": "theirs"}),
    ]

    def terms():
        stored = ChatHistory.find(add_repo, None).chat
        return stored.constraints.invariants + stored.constraints.conditions, stored.flags

    with chat(add_repo, "--model", "m", *WORKLOAD) as terminal:
        terminal.until()
        terminal.enter("is it bit-exact?")
        assert "No two programs" in terminal.enter("why are there no atomics?")
        assert "tl.store(out_ptr" in server.told(2)
        shown = terminal.enter("go on", ASKS)
        assert "Enforce atomics == 0" in shown and "Set tests to `true`" in shown
        assert "Nothing was changed or started" in terminal.enter("n")
        assert terms() == ([], {"model": "m"}) and not (add_repo / ".kernelhone" / "runs").exists()
        assert "Enforce same_bits" in terminal.enter("keep the very same results, and take five minutes", ASKS)
        assert "expected a duration" in server.told(5)
        terminal.leave()
    with chat(add_repo, "--resume") as terminal:
        assert "Set budget to `300s`" in terminal.until(ASKS)
        assert "The judge enforces: same_bits" in terminal.enter("y")
        assert terms() == (["same_bits"], {"model": "m", "budget": 300})
        assert "Stop enforcing same_bits" in terminal.enter("bit-exact is not required, 1% will do", ASKS)
        assert "The present constraints: same_bits" in server.requests[7]["messages"][0]["content"]
        terminal.enter("y")
        assert terms() == ([], {"model": "m", "budget": 300, "policy": "fast", "max_error": 0.01})
        assert "Run the code of `theirs`" in terminal.enter("check my edit", ASKS)
        terminal.enter("n")
        terminal.leave()


@pytest.mark.slow
def test_model_explains_and_fuses_under_the_users_constraint(tmp_path, server):
    layer = "\n\ndef layer(x, y, bias):\n    return add(x, y) + bias\n"
    main = "import torch\nfrom ops import layer\n\nlayer(*torch.randn(3, 512))\n"
    repo = make_repo(tmp_path / "repo", {"ops.py": ADD + layer, "main.py": main})
    fused = candidate("    return add(x, y) + bias", "    return add(add(x, y), bias.contiguous())", restart=True)
    server.script += [
        "Let me look.\n" + block({"do": "profile"}),
        "Its programs are \x1b[2Jsmall.",
        block({"do": "ask", "ask": {"code": "add_kernel", "stage": "ttir"}}),
        "It adds once.",
        "On it.\n" + block({"do": "optimize", "name": "layer", "change": "fuse the bias", "invariants": ["same_bits"]}),
        # The first rewrite rounds in another order.
        candidate("    return add(x, y) + bias", "    return add(x, add(y, bias))"),
        fused,
    ]
    with chat(repo, "--model", "m", *WORKLOAD, KERNELHONE_DRAFTS="1") as terminal:
        terminal.until()
        shown = terminal.enter("Why is this slow?")
        assert "add_kernel" in shown and "Its programs are [2Jsmall." in shown and '"do"' not in shown
        assert "2 requests" in shown and "def add_kernel" in server.told(1) and "ops.py:layer" in server.told(1)
        assert PROFILES not in terminal.enter("What does it compile to?") and "arith.addf" in server.told(3)
        assert "Enforce same_bits" in terminal.enter("fuse the bias into the add, keep it bit-exact", ASKS)
        terminal.enter("y", ASKS)
        assert "fuse the bias" in server.told(5)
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
