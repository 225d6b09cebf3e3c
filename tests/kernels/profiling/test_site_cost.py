"""A site is ranked, and explained, by all the time that it takes, and not only by its Triton kernels."""

import pytest

from kernelhone.agent.ranking import reason_to_skip
from kernelhone.evidence import SiteCost
from kernelhone.publish.diagnosis import why_slow
from tests.harness import harness_for
from tests.publish import ledgers
from tests.repos import ADD


def with_cost(name, **others_us):
    profile = ledgers.profile()
    site = profile.site(f"ops.py:{name}")
    site.cost = SiteCost(kernels_us={f"{name}_kernel": 100}, others_us=others_us, host_us=20)
    return site, profile


@pytest.mark.parametrize(("others_us", "reason"), [({}, "at the roofline"), ({"copy": 50}, "")])
def test_site_is_at_its_roofline_only_if_little_runs_beside_its_kernels(others_us, reason):
    site, profile = with_cost("geglu", **others_us)
    site.roof_fraction = 0.99
    assert reason_to_skip(site, profile) == reason


def test_diagnosis_names_the_limit_a_small_grid_and_the_other_work():
    site, profile = with_cost("layer_norm", cuBLAS=890, copy=10)
    site.captures[0].launches[0].grid = [32]
    profile.kernels[0].limit, profile.kernels[0].roof_fraction = "latency", 0.03
    assert why_slow(site, profile) == (
        "`layer_norm_kernel` is latency-bound at 3% of its roof; 32 programs on 132 SMs; "
        "the site's time is cuBLAS 89%, Triton 10%"
    )


MAIN = """
import torch
from ops import add

x = torch.randn(2048, 2048, device="cuda")
for _ in range(20):
    add(x, x)
"""


@pytest.mark.gpu
def test_share_of_a_site_includes_its_library_calls(tmp_path):
    ops = ADD.replace("def add(x, y):\n", "def add(x, y):\n    x = x @ x\n")
    with harness_for(tmp_path, {"ops.py": ops, "main.py": MAIN}) as harness:
        (site,), (kernel,) = harness.profile.sites, harness.profile.kernels
    assert kernel.share < 0.3 and site.share > 0.8
    assert max(site.cost.others_us, key=site.cost.others_us.get) == "cuBLAS"


@pytest.mark.parametrize(("host_us", "reason"), [(500, "the host is the limit"), (20, "")])
def test_idle_gpu_skips_a_site_only_if_its_replays_wait_for_the_host_too(host_us, reason):
    site, profile = with_cost("layer_norm")
    profile.busy_fraction, site.cost.host_us = 0.2, host_us
    assert reason_to_skip(site, profile) == reason
