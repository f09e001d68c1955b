"""The perf source on a simulated two-socket node: reads, scheduling, hotplug and failures."""

import errno
import resource
import select
import subprocess
import time
from pathlib import Path

import pytest

from harness import TOOL, wait_for
from harness.pmu import HARDWARE, RAW, STEADY, SimulatedNode, steady_node

FRESH = '[perf]\nmin_interval = "0s"\n'
IPC = FRESH + 'presets = ["ipc"]\n'


def reason(pmcd):
    return pmcd.value("hwperf.source.reason", "perf")


def reads_by(node, *names):
    before = node.kernel.reads
    node.pmcd.fetch(*names)
    return node.kernel.reads - before


def counting(pmcd, name, instances):
    def whole():
        values = pmcd.values(name)
        return len(values) == instances and values

    return wait_for(whole, f"{instances} values of {name}")


def true_rate(pmcd, cpu):
    values = pmcd.fetch("hwperf.cpu.cycles", "hwperf.cpu.enabled")
    return values["hwperf.cpu.cycles"][cpu] / values["hwperf.cpu.enabled"][cpu] * 1e9


def settle(node):
    """Lets the one check that new groups have run go by."""
    node.pmcd.fetch("hwperf.cpu", "hwperf.uncore")
    time.sleep(0.15)


def test_a_fetch_reads_each_group_that_it_needs_once(pmcd):
    node = steady_node(pmcd)
    node.start(FRESH)
    settle(node)
    assert reads_by(node, "hwperf.cpu") == 16
    assert reads_by(node, "hwperf.uncore.memory") == 4
    assert reads_by(node, "hwperf.source", "hwperf.lock", "hwperf.cpu.cache") == 0


def test_512_cpus_with_12_events_make_one_read_for_each_group(pmcd):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 6400:
        pytest.skip("needs a hard limit of 6,400 open files")
    node = SimulatedNode(pmcd)
    node.grow(512)
    software = "".join(f'{name} = "{name}"\n' for name in ("cs", "faults", "migrations", "dummy"))
    node.start(f'{FRESH}presets = ["ipc", "flops"]\n[perf.events]\n{software}')
    assert node.kernel.open_now == 512 * 12
    counting(pmcd, "hwperf.cpu.flops", 512)
    assert reads_by(node, "hwperf.cpu", "hwperf.event") == 512 * 2 == node.kernel.on_now


def test_a_hand_over_waits_until_the_last_group_has_stopped(pmcd):
    node = steady_node(pmcd)
    node.start(IPC)
    counting(pmcd, "hwperf.cpu.cycles", 16)
    stall = node.file.with_suffix(".stall-disable")
    stall.touch()
    command = [TOOL, "lock", "-f", pmcd.lockfile, "--", "cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes) as user:
        try:
            user.stdin.write(b"started\n")
            wait_for(Path(f"{stall}.waiting").exists, "a group that is slow to stop")
            assert not select.select([user.stdout], [], [], 0.5)[0]
            assert node.kernel.on_now > 0
        finally:
            stall.unlink()
        assert user.stdout.readline() == b"started\n"
        assert node.kernel.on_now == 0
    counting(pmcd, "hwperf.cpu.cycles", 16)
    assert true_rate(pmcd, "cpu15") == pytest.approx(3e9)


def test_a_fetch_within_min_interval_reuses_the_reading(pmcd):
    node = steady_node(pmcd)
    node.start('[perf]\nmin_interval = "1h"')
    first = counting(pmcd, "hwperf.cpu.cycles", 16)
    assert reads_by(node, "hwperf.cpu") == 0
    assert pmcd.values("hwperf.cpu.cycles") == first


def test_energy_is_read_at_most_ten_times_a_second(pmcd):
    node = steady_node(pmcd)
    node.start(FRESH + '[perf.events]\nrapl = "power/energy-pkg/"')
    power = node.type_of("power")
    for metric in ("hwperf.uncore.energy.package", "hwperf.event.rapl.value"):
        before, began = node.kernel.reads_of[power], time.monotonic()
        pmcd.run("pmval", "-r", "-t", "2msec", "-s", 200, metric)
        per_socket = (node.kernel.reads_of[power] - before) / 2
        assert 2 <= per_socket <= (time.monotonic() - began) * 10 + 1


@pytest.mark.parametrize("keep", [False, True])
def test_only_keep_energy_counts_under_the_lock(pmcd, keep):
    node = steady_node(pmcd)
    node.start(f"{FRESH}[lock]\nkeep_energy = {str(keep).lower()}")
    with pmcd.locked("cpu"):
        assert node.kernel.on_now == (2 if keep else 0)
        time.sleep(0.15)
        before = pmcd.fetch("hwperf.cpu", "hwperf.uncore")
        time.sleep(0.15)
        after = pmcd.fetch("hwperf.cpu", "hwperf.uncore")
    energy = {f"hwperf.uncore.energy.{name}" for name in ("enabled", "package", "dram")}
    clocks = {f"hwperf.{f}.{name}" for f in ("cpu", "uncore") for name in ("enabled", "running")}
    assert {name for name in after if after[name] != before[name]} == (energy if keep else set())
    clocks |= {"hwperf.cpu.ipc_enabled", "hwperf.cpu.flops_enabled", "hwperf.uncore.memory.enabled"}
    clocks |= {"hwperf.cpu.topdown.enabled"}
    served = clocks | (energy if keep else {"hwperf.uncore.energy.enabled"})
    assert {name for name in after if after[name]} == served
    assert node.kernel.on_now == 16 + 4 + 2
    assert true_rate(pmcd, "cpu3") == pytest.approx(3e9)


@pytest.mark.parametrize(
    ("preset", "counter", "clock", "other"),
    [
        ("ipc", "cpu.cycles", "cpu.ipc_enabled", "flops"),
        ("flops", "cpu.flops", "cpu.flops_enabled", "ipc"),
        ("memory", "uncore.memory.total", "uncore.memory.enabled", "energy"),
    ],
)
def test_a_presets_time_leaves_out_its_absence_from_the_config(pmcd, preset, counter, clock, other):
    counter, clock = f"hwperf.{counter}", f"hwperf.{clock}"
    both = f'{FRESH}presets = ["{preset}", "{other}"]'
    steady_node(pmcd).start(both)
    wait_for(lambda: pmcd.values(counter), "values")
    pmcd.write_config(f'{FRESH}presets = ["{other}"]')
    wait_for(lambda: not pmcd.values(counter), "the preset to leave")
    assert not pmcd.values(clock)
    time.sleep(0.5)
    pmcd.write_config(both)

    def is_true():
        values = pmcd.fetch(counter, clock)
        rates = [count / values[clock][where] * 1e9 for where, count in values[counter].items()]
        return rates and rates == [pytest.approx(STEADY[counter], rel=1e-4)] * len(rates)

    wait_for(is_true, "the true rate")


def test_a_reload_under_the_lock_switches_nothing_on(pmcd):
    node = steady_node(pmcd)
    node.start(IPC)
    with pmcd.locked("cpu"):
        pmcd.write_config(FRESH + '[perf.events]\nnew = "branches"')
        wait_for(lambda: pmcd.has("hwperf.event.new.value"), "the reload")
        assert set(counting(pmcd, "hwperf.event.new.enabled", 16).values()) == {0}
        assert node.kernel.on_now == 0
    counting(pmcd, "hwperf.event.new.value", 16)


def test_a_reload_leaves_unchanged_groups_open(pmcd):
    node = steady_node(pmcd)
    node.start(FRESH)
    opens = node.kernel.opens
    pmcd.write_config(FRESH + '[perf.events]\ntsc = "msr/tsc/"')
    wait_for(lambda: pmcd.has("hwperf.event.tsc.value"), "the reload")
    counting(pmcd, "hwperf.event.tsc.value", 16)
    assert node.kernel.opens - opens == 16


def test_an_offline_cpu_loses_its_values_and_goes_on_where_it_was(pmcd):
    node = steady_node(pmcd)
    node.start(FRESH + '[perf.events]\nalone = "msr/tsc/"')
    time.sleep(0.5)
    before = counting(pmcd, "hwperf.cpu.cycles", 16)["cpu5"]
    node.hotplug(5, online=False)
    values = pmcd.fetch("hwperf.cpu", "hwperf.event")
    assert not [name for name in values if "cpu5" in values[name]], "not even once"
    wait_for(lambda: node.kernel.open_now == 15 * 18 + 12, "its descriptors to be closed")
    assert pmcd.value("hwperf.source.state", "perf") == "ok"
    node.hotplug(5, online=True)
    assert counting(pmcd, "hwperf.cpu.cycles", 16)["cpu5"] > before
    assert true_rate(pmcd, "cpu5") == pytest.approx(3e9)


@pytest.mark.parametrize("locked", [False, True])
def test_a_cpu_that_went_and_came_back_between_fetches_is_reopened(pmcd, locked):
    node = steady_node(pmcd)
    node.start(FRESH + 'presets = []\n[perf.events]\nalone = "msr/tsc/"')
    with pmcd.locked("cpu") if locked else pmcd.lockfile.open():
        node.kernel.cpus[2].generation += 1
    seen = []

    def two_in_a_row():
        seen.append(pmcd.value("hwperf.event.alone.value", "cpu2"))
        return len(seen) > 1 and None not in seen[-2:]

    wait_for(two_in_a_row, "two values in a row")
    assert seen[0] is None and seen[-1] > seen[-2]


def test_a_socket_keeps_its_name_and_total_when_its_reader_changes(pmcd):
    node = steady_node(pmcd)
    node.start(FRESH)
    time.sleep(0.5)
    before, opens = pmcd.values("hwperf.uncore.memory.total"), node.kernel.opens
    for pmu in ("uncore_imc_0", "uncore_imc_1", "power"):
        node.set_pmu(pmu, {"cpumask": "0,5"})
    node.hotplug(4, online=False)
    wait_for(lambda: pmcd.values("hwperf.cpu.cycles") and node.kernel.opens > opens, "new readers")
    after = counting(pmcd, "hwperf.uncore.memory.total", 2)
    assert all(after[socket] > before[socket] for socket in ("socket0", "socket1"))


def test_a_group_that_never_runs_is_split_without_any_client(pmcd):
    node = steady_node(pmcd)
    node.pin(6, cpus=[3])
    node.start(FRESH + 'presets = ["ipc", "flops"]')
    wait_for(lambda: node.kernel.on_now > 16, "the split")
    counting(pmcd, "hwperf.cpu.flops", 16)
    wait_for(lambda: "split the groups on CPU 3" in reason(pmcd), "a report")
    assert true_rate(pmcd, "cpu3") == pytest.approx(3e9, rel=1e-4)

    node.pin(0)
    wait_for(lambda: pmcd.fetch("hwperf.cpu") and node.kernel.on_now == 16, "one group again")
    pmcd.wait_for_state("perf", "ok")


def test_a_pinned_rival_is_reported_and_no_count_is_made_up(pmcd):
    node = steady_node(pmcd)
    node.start(IPC + '[perf.events]\nown = "branches"')
    counting(pmcd, "hwperf.cpu.cycles", 16)
    node.pin(12, cpus=[1, 2])
    wait_for(lambda: pmcd.fetch("hwperf.cpu") and "starved on CPU 1-2" in reason(pmcd), "a report")
    assert "pinned" in reason(pmcd) and pmcd.value("hwperf.source.state", "perf") == "degraded"
    before = pmcd.fetch("hwperf.cpu", "hwperf.event.own")
    after = pmcd.fetch("hwperf.cpu", "hwperf.event.own")
    assert "cpu1" not in after["hwperf.cpu.cycles"] and "cpu0" in after["hwperf.cpu.cycles"]
    moved = {name for name in after if after[name].get("cpu1") != before[name].get("cpu1")}
    assert moved == {"hwperf.event.own.enabled"}

    node.pin(0)
    counting(pmcd, "hwperf.cpu.cycles", 16)
    enabled = pmcd.values("hwperf.cpu.enabled")
    assert enabled["cpu0"] - enabled["cpu1"] > 0.9e9
    assert true_rate(pmcd, "cpu1") == pytest.approx(3e9, rel=1e-4)

    def has_recovered():
        """A starved group that no client reads is looked at only every ten seconds."""
        pmcd.fetch("hwperf.cpu", "hwperf.event.own")
        return pmcd.value("hwperf.source.state", "perf") == "ok"

    wait_for(has_recovered, "the report to end")


def test_an_uncore_left_frozen_gives_no_value_and_no_time(pmcd):
    """LIKWID sets the freeze bit when it stops. The kernel's times go on, and no count does."""
    node = steady_node(pmcd)
    boxes = [node.type_of(pmu) for pmu in ("uncore_imc_0", "uncore_imc_1", "uncore_cha_0")]
    node.rule(boxes[0], cpu=0, rate=0)
    rules = [node.rule(box, cpu=4, rate=1e8) for box in boxes]
    node.start(FRESH + '[perf.events]\ncha = "uncore_cha_0/event=1/"')
    total, clock = "hwperf.uncore.memory.total", "hwperf.uncore.memory.enabled"
    counting(pmcd, total, 2)
    time.sleep(0.2)
    with pmcd.locked("cpu"):
        for rule in rules:
            rule.rate = 0
    wait_for(lambda: "socket 1 run but count nothing" in reason(pmcd), "a report with no fetch")
    assert pmcd.value("hwperf.source.state", "perf") == "degraded"
    before, after = (pmcd.fetch("hwperf.uncore", "hwperf.event.cha") for _ in range(2))
    assert set(after[total]) == {"socket0"}, "one idle controller is no fault"
    assert set(after["hwperf.event.cha.value"]) == {"socket0"}
    for name in (clock, "hwperf.uncore.enabled", "hwperf.event.cha.enabled"):
        assert after[name]["socket1"] == before[name]["socket1"]
    assert len(after["hwperf.uncore.energy.package"]) == 2

    for rule in rules:
        rule.rate = 1e8
    counting(pmcd, total, 2)
    pmcd.wait_for_state("perf", "ok")

    def is_true():
        values = pmcd.fetch(total, clock)
        return values[total]["socket1"] / values[clock]["socket1"] == pytest.approx(25.6, rel=1e-3)

    wait_for(is_true, "the true rate over the agent's whole life")


def test_a_pmu_smaller_than_its_model_gets_more_groups(pmcd):
    node = steady_node(pmcd)
    node.set_core_counters(5)
    node.start(FRESH + 'presets = ["ipc", "flops"]')
    assert node.kernel.on_now == 32
    counting(pmcd, "hwperf.cpu.flops", 16)
    assert true_rate(pmcd, "cpu0") == pytest.approx(3e9, rel=1e-4)


def test_topdown_entries_count_behind_a_leader_that_nobody_asked_for(pmcd):
    node = SimulatedNode(pmcd)
    node.rule(RAW, 0x8000, rate=4e9)
    node.start(FRESH + '[perf.events]\na = "topdown-retiring"\nb = "topdown-retiring"')
    for name in "ab":
        counting(pmcd, f"hwperf.event.{name}.value", 16)
        values = {k.rpartition(".")[2]: v for k, v in pmcd.fetch(f"hwperf.event.{name}").items()}
        assert values["value"]["cpu0"] / values["enabled"]["cpu0"] == pytest.approx(4, rel=1e-4)


def test_a_sum_with_a_part_missing_has_no_value(pmcd):
    node = steady_node(pmcd)
    node.rule(node.type_of("uncore_imc_1"), 0xCF05, cpu=4, error=errno.EINVAL)
    node.rule(HARDWARE, 0, error=errno.ENOENT)
    node.start(FRESH)
    values = pmcd.fetch("hwperf.cpu", "hwperf.uncore")
    assert set(values["hwperf.uncore.memory.total"]) == {"socket0"}
    assert len(values["hwperf.uncore.memory.write"]) == 2
    assert not values["hwperf.cpu.cycles"] and len(values["hwperf.cpu.instructions"]) == 16
    assert len(values["hwperf.cpu.enabled"]) == 16
    assert "cannot open ipc.cycles: not supported" in reason(pmcd)
    assert "cannot open memory.read: the kernel rejects" in reason(pmcd)


def test_a_refusal_says_what_to_grant_and_is_tried_again(pmcd):
    node = steady_node(pmcd)
    node.write("proc/sys/kernel/perf_event_paranoid", 3)
    refusal = node.rule(-1, error=errno.EACCES)
    node.start(IPC)
    assert pmcd.value("hwperf.source.state", "perf") == "failed"
    assert "CAP_SYS_ADMIN" in reason(pmcd)
    refusal.error = 0
    pmcd.wait_for_state("perf", "ok")
    counting(pmcd, "hwperf.cpu.cycles", 16)


def test_scales_are_labels_and_a_gauge_has_a_level(pmcd):
    node = SimulatedNode(pmcd)
    margin = node.rule(node.type_of("msr"), 7, gauge=True, rate=41)
    events = 'reads = "uncore_imc/cas_count_read/"\nmargin = "msr/cpu_thermal_margin/"'
    node.start(f"{FRESH}presets = []\n[perf.events]\n{events}")
    assert pmcd.value("hwperf.event.margin.level", "cpu3") == 41
    margin.rate = 17
    assert pmcd.value("hwperf.event.margin.level", "cpu3") == 17
    margin.rate = -1
    assert not pmcd.values("hwperf.event.margin.level"), "the driver's mark of no reading"
    assert not pmcd.values("hwperf.event.margin.value") | pmcd.values("hwperf.event.reads.level")
    assert set(pmcd.values("hwperf.event.reads.value")) == {"socket0", "socket1"}
    labels = pmcd.pminfo("-l", "hwperf.event.reads.value")
    assert '"unit":"MiB"' in labels and '"scale":0.00006103515625' in labels


def test_a_counter_near_saturation_is_renewed(pmcd):
    node = SimulatedNode(pmcd, "amd-zen4-2s")
    worn = node.rule(node.type_of("amd_umc_0"), 0x10A, head_start=2**46 + 1)
    node.start(FRESH + 'presets = ["memory"]')
    worn.head_start, opens = 0, node.kernel.opens
    before = pmcd.value("hwperf.uncore.memory.read", "socket0")
    wait_for(lambda: node.kernel.opens == opens + 2, "one group to be reopened")
    assert pmcd.value("hwperf.uncore.memory.read", "socket0") > before > 2**52


def test_a_driver_loaded_later_is_found(pmcd):
    node = SimulatedNode(pmcd)
    link = node.pmus / "power"
    target = link.readlink()
    link.unlink()
    node.start(FRESH)
    assert "no RAPL PMU" in reason(pmcd)
    link.symlink_to(target)
    counting(pmcd, "hwperf.uncore.energy.package", 2)


def test_with_no_descriptor_left_it_keeps_what_it_knows_of_the_machine(pmcd):
    node = steady_node(pmcd)
    node.start(FRESH)
    counting(pmcd, "hwperf.cpu.cycles", 16)
    pid = pmcd.agent_pid()
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    node.kernel.cpus[7].generation += 1
    wait_for(lambda: pmcd.fetch("hwperf.cpu") and "cannot read sysfs" in reason(pmcd), "a report")
    assert len(pmcd.values("hwperf.cpu.cycles")) == 15
    assert len(pmcd.values("hwperf.uncore.memory.total")) == 2
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    counting(pmcd, "hwperf.cpu.cycles", 16)
    pmcd.wait_for_state("perf", "ok")
