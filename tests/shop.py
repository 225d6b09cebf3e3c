"""A repository with several kernels and workloads, saved as people save them."""

from tests.repos import ADD, HEADER

PLUS = ADD.replace("add", "plus")
IDLE = ADD.replace("add", "idle")
TESTED = ADD.replace("add", "tested")


def bench(module, function, size=512):
    return f"import torch\nfrom {module} import DEVICE, {function}\n\nx = torch.randn({size}, device=DEVICE)\n{function}(x, x + 1)\n"


FILES = {
    "ops/__init__.py": "",
    "ops/adding.py": ADD,
    "ops/größe.py": b"\xef\xbb\xbf" + PLUS.replace("    ", "\t").replace("\n", "\r\n").encode(),
    "ops/idle.py": IDLE,
    "ops/tested.py": TESTED,
    "ops/old.py": HEADER + "print 'python two'\n",
    "bench add.py": bench("ops.adding", "add"),
    "bench_plus.py": bench("ops.größe", "plus"),
    "bench_broken.py": "import ops.adding\n\nprint(1 / 0)\n",
    "test_ops.py": """\
        import torch
        from ops.adding import DEVICE, add
        from ops.tested import tested as double


        def test_add():
            x = torch.randn(7, device=DEVICE)
            assert torch.equal(add(x, x), double(x, x))
        """,
}
