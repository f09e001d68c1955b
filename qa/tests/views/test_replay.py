"""An archive with a long lock and short ones shows the true rate or no value, never a third thing.

The default groups are recorded by a real pmlogger and replayed by the real clients.
"""

import csv
import os
import re
import shlex
import subprocess
import time
from types import SimpleNamespace

import pytest

import rates
from harness import REPO, dropins, run, wait_for
from harness.downloads import ARCHITECTURE, PCP_PACKAGES, debian_tree
from harness.dropins import DSTAT, PMREP, pmrep, pmval
from harness.fullnode import JOB, FullNode
from harness.pmcd import Pmcd
from harness.sandbox import Sandbox

INTERVAL, LONG, SHORT = 1.0, 3.5, 0.3
# The seconds from each archive's first sample to its last.
LENGTH = {}

pytestmark = pytest.mark.xdist_group("replay")

# What each metric truly is on the simulated node, at one of its instances.
STOPPED_BY_THE_LOCK = {
    "hwrate.cpu.ipc": ("cpu3", 1.5),
    "hwrate.cpu.ghz": ("cpu3", 3),
    "hwrate.cpu.turbo": ("cpu3", 1.5),
    "hwrate.cpu.gips": ("cpu3", 4.5),
    "hwrate.cpu.gflops": ("cpu3", 10),
    "hwrate.uncore.gbytes.read": ("socket1", 64),
    "hwrate.uncore.gbytes.write": ("socket1", 32),
    "hwrate.uncore.gbytes.total": ("socket1", 96),
    "hwrate.uncore.watts.package": ("socket1", 200),
    "hwrate.uncore.watts.dram": ("socket1", 25),
    "hwrate.gpu.sm_active": ("gpu1", 60),
    "hwrate.gpu.sm_occupancy": ("gpu1", 30),
    "hwrate.gpu.tensor_active": ("gpu1", 25),
    "hwrate.gpu.dram_active": ("gpu1", 40),
    "hwrate.gpu.fp64_active": ("gpu1", 1),
    "hwrate.gpu.fp32_active": ("gpu1", 12.5),
    "hwrate.gpu.fp16_active": ("gpu1", 2),
    "hwrate.job.ipc": (JOB, 1.5),
    "hwrate.job.gflops": (JOB, 40),
}
GOING_ON = {
    "hwrate.gpu.utilization": ("gpu1", 75),
    "hwrate.gpu.watts": ("gpu1", 250.5),
    "hwrate.job.gpu.utilization": (JOB, 75),
}


def record(pmcd):
    """One long lock, then short ones that each start just after a sample."""
    with dropins.default_logger(pmcd, INTERVAL) as archive:
        volume, start = archive.with_suffix(".0"), time.monotonic()

        def next_sample():
            size = volume.stat().st_size
            wait_for(lambda: volume.stat().st_size > size, "a sample")

        def lock_between_samples():
            time.sleep(INTERVAL / 2)
            next_sample()
            size = volume.stat().st_size
            with pmcd.locked():
                time.sleep(SHORT)
            return volume.stat().st_size == size

        time.sleep(2.4 * INTERVAL)
        with pmcd.locked():
            time.sleep(LONG)
        fitted = [lock_between_samples() for _ in range(3)]
        # On a busy machine, a short lock may last until the next sample.
        if not any(fitted):
            wait_for(lock_between_samples, "a lock that no sample falls into")
        time.sleep(2.5 * INTERVAL)
        next_sample()
        LENGTH[archive] = time.monotonic() - start
    return archive


@pytest.fixture(scope="module")
def replay():
    with Pmcd() as pmcd:
        FullNode(pmcd)
        pmcd.prioritize()
        archive = record(pmcd)
        pmcd.halt()
        yield pmcd, archive


def assert_true_or_none(values, truth, name=""):
    known = [value for value in values if value is not None]
    assert len(known) >= 2 and known == pytest.approx([truth] * len(known), rel=0.02), name


def longest_gap(values):
    """The most steps in a row with no value, between two that have one."""
    marks = "".join("." if value is None else "x" for value in values)
    return max(map(len, marks.strip(".").split("x")))


def test_the_archive_is_sound_and_its_raw_rates_do_mislead(replay):
    pmcd, archive = replay
    assert pmcd.run("pmlogcheck", "-w", archive).stderr == ""
    raw = pmval(pmcd, "hwperf.cpu.flops", "cpu3", "-a", archive, "-t", 0.5)
    assert sum(0 < value < 5e9 for value in raw if value is not None) >= LONG / 0.5


@pytest.mark.parametrize("step", [0.25, 0.7, INTERVAL])
def test_pmval(replay, step):
    pmcd, archive = replay
    for name, (instance, truth) in (STOPPED_BY_THE_LOCK | GOING_ON).items():
        values = pmval(pmcd, name, instance, "-a", archive, "-t", step)
        assert_true_or_none(values, truth, name)
        if name in GOING_ON:
            assert longest_gap(values) == 0, name
        else:
            assert longest_gap(values) >= int((LONG - 2 * INTERVAL) / step), name


def test_a_lock_within_one_step_leaves_the_true_rate(replay):
    pmcd, archive = replay
    names = "hwrate.cpu.gflops", "hwrate.cpu.coverage"
    # The second is one step over all the locks: from before the first to near the archive's end.
    span = LENGTH[archive] - 0.5 * INTERVAL
    for args in ("-t", 0.5), ("-S", f"-{span}", "-t", span - 0.2):
        rows = pmrep(pmcd, "-a", archive, "-i", "cpu3", *args, *names)
        pairs = [tuple(row.values()) for row in rows if None not in row.values()]
        partial = [gflops for gflops, coverage in pairs if coverage < 85]
        assert partial and partial == pytest.approx([10] * len(partial), rel=0.02), rows


@pytest.mark.parametrize("view", ["cpu", "socket", "gpu", "job"])
def test_pmrep_views(replay, view):
    pmcd, archive = replay
    rows = pmrep(pmcd, "-a", archive, "-t", 0.4, f":hwperf-{view}")
    columns, checked = set().union(*rows), 0
    for name, (instance, truth) in (STOPPED_BY_THE_LOCK | GOING_ON).items():
        if (column := f"{name}-{instance}") in columns:
            values = [row.get(column) for row in rows]
            assert_true_or_none(values, truth, name)
            assert (longest_gap(values) == 0) == (name in GOING_ON), name
            checked += 1
    assert checked >= 3
    coverage = next(name for name in columns if "coverage" in name)
    assert 0 in [row.get(coverage) for row in rows]


def test_dstat(replay):
    pmcd, archive = replay
    truths = {"cpu": [48, 72], "flops": [160], "socket": [96, 200] * 2, "ipc": [1.5] * 16}
    output = pmcd.dir / "dstat.csv"
    plugins = [f"--hwperf-{name}" for name in truths]
    command = *DSTAT, *plugins, "--output", output
    shown = pmcd.run("env", f"PCP_ARCHIVE={archive}", *command).stdout
    assert re.search(r"(?m)^ +- +-\|", shown)
    rows = [row for row in csv.reader(output.open()) if row and re.match(r"[-\d]", row[0])]
    for column, truth in enumerate(sum(truths.values(), [])):
        values = [None if float(row[column] or -1) < 0 else float(row[column]) for row in rows]
        assert_true_or_none(values, truth)
        assert longest_gap(values) >= 2


@pytest.mark.packages
@pytest.mark.skipif(
    not os.environ.get("HWPERF_TEST_PCP_VERSIONS"), reason="set HWPERF_TEST_PCP_VERSIONS=1"
)
@pytest.mark.parametrize("suite", ["bullseye", "trixie", "sid"])
def test_other_releases_of_pcp_replay_alike(root, replay, suite):
    pmcd, archive = replay
    with Sandbox(pmcd.dir, base=debian_tree(suite, ARCHITECTURE, PCP_PACKAGES.split())) as other:
        other.run("ldconfig")

        def client(*words):
            derived = dropins.CONFIG / ("derived" if suite == "bullseye" else "derived-6.2.2")
            places = f"PCP_DERIVED_CONFIG={derived} PCP_SYSCONF_DIR={pmcd.dir}/etc"
            return other.run(f"{places} {shlex.join(map(str, words))}")

        for name, (instance, truth) in STOPPED_BY_THE_LOCK.items():
            values = pmval(SimpleNamespace(run=client), name, instance, "-a", archive, "-t", 0.5)
            assert_true_or_none(values, truth, name)
            assert longest_gap(values) >= 3, name
        # This archive lacks the operands of hwrate.event.
        assert "derived metric" not in client("pminfo", "-a", archive).stdout
        views = dropins.CONFIG / "pmrep/hwperf.conf"
        shown = client("pmrep", "-c", views, "-a", archive, "-t", 1, ":hwperf-socket").stdout
        assert re.search(r"socket1 +64\.00 .* 200\.0", shown) and "NaN" in shown
        if suite != "sid":  # Its pcp package has no dstat.
            shown = client("pcp", "-a", archive, "dstat", "--hwperf-cpu").stdout
            assert "48.000 72.000" in shown and re.search(r"(?m)^ +- +-$", shown)


def test_kept_energy_has_a_value_inside_the_lock(pmcd):
    FullNode(pmcd, more="[lock]\nkeep_energy = true\n")
    with pmcd.locked():
        watts = pmval(pmcd, "hwrate.uncore.watts.package", "socket0", "-t", 0.7, "-s", 4)
    assert_true_or_none(watts, 200)


def test_a_real_kernel_counter_by_its_generated_rate(pmcd, root):
    pmcd.start('[gpu]\nengine = "off"\n[perf.events]\nclock = "cpu-clock"\n')
    dropins.install(pmcd)
    rates = pmcd.dir / "var/config/derived/hwperf-events.conf"
    rates.write_text(pmcd.tool("rates").stdout)
    assert pmcd.tool("rates").stdout == rates.read_text()
    # A name that the site has defined itself is not defined again.
    rates.rename(rates.with_name("site.conf"))
    assert pmcd.tool("rates").stdout == ""
    values = pmval(pmcd, "hwrate.event.clock", "cpu0", "-a", record(pmcd), "-t", 0.3)
    assert_true_or_none(values, 1e9)
    assert longest_gap(values) >= LONG / 0.3


def test_a_preset_that_leaves_the_config_for_a_while_has_no_rate_meanwhile(pmcd):
    node = FullNode(pmcd, gpus=0)

    def let_pass(samples):
        until = dropins.samples_in(pmcd, archive) + samples
        wait_for(lambda: dropins.samples_in(pmcd, archive) >= until, "more samples")

    with dropins.default_logger(pmcd, 0.25) as archive:
        let_pass(6)
        pmcd.write_config(f'{node.config}[perf]\npresets = ["ipc", "energy"]\n')
        # A count also has no value while it is not running, so only its time shows the reload.
        wait_for(lambda: not pmcd.values("hwperf.cpu.flops_enabled"), "the preset to go")
        assert not pmcd.values("hwperf.cpu.flops")
        assert not pmcd.values("hwperf.job.cpu.flops_enabled")
        let_pass(10)
        pmcd.write_config(node.config)
        wait_for(lambda: pmcd.values("hwperf.cpu.flops"), "the preset to come back")
        let_pass(8)
    for name in "cpu.gflops", "job.gflops", "uncore.gbytes.total", "cpu.ipc":
        instance, truth = STOPPED_BY_THE_LOCK[f"hwrate.{name}"]
        values = pmval(pmcd, f"hwrate.{name}", instance, "-a", archive, "-t", 0.4)
        assert_true_or_none(values, truth, name)
        assert (longest_gap(values) >= 5) == (name != "cpu.ipc"), name


def test_live_shares_stay_percentages_when_the_agent_restarts(pmcd):
    FullNode(pmcd, gpus=0)
    with pmcd.locked("cpu"):
        time.sleep(0.3)
    time.sleep(2)
    names = "hwrate.cpu.coverage", "hwrate.lock.cpu", "hwrate.job.coverage"
    command = [*PMREP, "-t", "1.5", "-s", "5", "-o", "csv", *names]
    env = pmcd.env | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as live:
        lines = [live.stdout.readline() for _ in range(3)]
        pmcd.restart_agent()
        lines += live.stdout
    shares = [dropins.number(cell) for row in csv.reader(lines[1:]) for cell in row[1:]]
    known = [share for share in shares if share is not None]
    assert min(known) == 0 and 50 < max(known) < 150


def test_every_rate_of_the_first_release_still_binds_on_its_archive():
    archive = REPO / "qa/compat/0.1/archive"
    env = os.environ | {"PCP_DERIVED_CONFIG": str(dropins.CONFIG / dropins.DERIVED)}
    bound = run("pminfo", "-a", archive, "-d", "hwrate", env=env, check=False).stdout
    bound = set(re.findall(r"(?m)^hwrate\.(\S+)\n +Data Type", bound))
    logged = "cpu", "uncore", "job", "lock", "jetson"
    assert bound >= {name for name in rates.RATES if name.startswith(logged)}
