"""The checks that the tests of rewrites share."""

from kernelhone.errors import SandboxError
from kernelhone.evidence import Probe
from kernelhone.kernels.ir.resources import describe
from kernelhone.kernels.launch.guards import Guard
from kernelhone.kernels.measure.input_generation import Sizes, blocks, fitted, ragged, with_related_sizes
from kernelhone.kernels.measure.worker_pool import call_of

_MAX_PROBE_BYTES = 128 << 10


def first_edit(rewrite):
    """The files as the rewrite's first seed leaves them, under no guard but its own conditions."""
    return rewrite.edit(rewrite.seeds[0], Guard())


def _compile(harness, site, variant):
    call = call_of(site, Probe(capture=site.captures[0].id))
    (result,) = harness.workers.baseline.compiler.compile([(call, variant)], describe=True)
    assert result.launches and all(launch.artifact for launch in result.launches), result.fault
    return [describe(launch, harness.profile.device) for launch in result.launches], result.autotune_configs


def launches_of(harness, site_name, sources=None):
    """What the site's first capture launches, compiled for a GPU and not run."""
    site = harness.site(site_name)
    return _compile(harness, site, harness.executor.variant(sources))[0] if sources else site.captures[0].launches


def code_of(launches):
    """A value that is equal only for launches that give the GPU the same grids and instructions."""
    return [(launch.grid, launch.compiled.code_sha256) for launch in launches]


def _quick_probes(site, launches, autotune_configs):
    """A few probes of the judge's kinds: fresh values, negative values, odd sizes, and both sides of a block."""
    capture = site.captures[0]
    fresh = Probe(capture=capture.id, values="fresh")
    block = blocks(launches)[-1:]
    sizes = Sizes(capture)
    # Wrong padding may show only beside negative values. That probe keeps the captured sizes, which the guard admits.
    probes = [
        Probe(capture=capture.id),
        fresh,
        Probe(capture=capture.id, values="negative"),
        *ragged(capture, fresh)[:1],
    ]
    for edge in (size + step for size in block for step in (-1, 1)):
        changes = (fitted(capture, {size: edge}, _MAX_PROBE_BYTES) for size in (sizes.inner or sizes.outer)[:1])
        probes += [Probe(capture=capture.id, values="shifted", sizes=change) for change in changes if change]
    if autotune_configs > 1:
        # An autotuner might never choose the configuration that a rewrite has added.
        probes.append(fresh.model_copy(update={"autotune_config": autotune_configs - 1}))
    return probes


def _expect(worker, site, probe):
    """Runs the baseline on the probe, or on one with its related sizes changed too. Returns the call that was valid."""
    for attempt in filter(None, (probe, with_related_sizes(site.capture(probe.capture), probe))):
        try:
            if not worker.expect(call := call_of(site, attempt)).undefined:
                return call
        except SandboxError:
            continue
    return None


def quick_fault(harness, site_name, sources, policy="safe"):
    """How the edited site differs from the baseline on a few probes, or "" if it compiles and agrees on all of them.

    It uses the judge's comparison and tolerances. It saves time by trying fewer probes, and by swapping the edited code
    into a running worker where the judge would start two new ones.
    """
    site, variant = harness.site(site_name), harness.executor.variant(sources)
    # These must be two workers: on a mismatch the baseline's worker runs its own code again, to measure the noise.
    baseline, candidate = harness.workers.baseline.runner, harness.workers.candidate({}).runner
    for probe in _quick_probes(site, *_compile(harness, site, variant)):
        may_be_undefined = probe.sizes or probe.values == "negative"
        if not (call := _expect(baseline, site, probe)):
            assert may_be_undefined, f"the baseline is not well defined on {probe}"
            continue
        try:
            comparison = baseline.compare(candidate.run(call, variant=variant).results, policy, 0)
        except SandboxError as error:
            return f"it fails: {error} [{probe}]"
        assert may_be_undefined or not comparison.undefined, comparison.undefined
        if comparison.fault:
            return f"{comparison.fault} [{probe}]"
    return ""


def assert_correct(harness, site_name, sources, policy="safe"):
    fault = quick_fault(harness, site_name, sources, policy)
    assert not fault, fault


def assert_judged_correct(harness, sources, **options):
    """The judge's own correctness gate passes it, which also shows that a probe reached every new branch."""
    candidate = harness.judge(sources, **options)
    assert (candidate.correct, candidate.ruling) == (True, None), candidate.ruling


def assert_declines(findings, reason):
    """The rewrite fits nowhere in the site, and one of the reasons that it gives contains `reason`."""
    assert not findings, [rewrite.key for rewrite in findings]
    assert any(reason in given for given in findings.declined), findings.declined
