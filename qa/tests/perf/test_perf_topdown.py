"""Top-down is on by default where it takes no general counter, and costs nothing there."""

import errno
import re

import pytest

from harness import dropins, wait_for
from harness.machine import Machine
from harness.pmu import RAW, SimulatedNode

FRESH = '[perf]\nmin_interval = "0s"\n'
SLOTS = 0x400
# The masks are those of the kernel's INTEL_TD_METRIC_*.
LEVEL_1 = {"retiring": 0x80, "bad_speculation": 0x81, "frontend_bound": 0x82, "backend_bound": 0x83}
LEVEL_2 = {
    "heavy_operations": 0x84,
    "branch_mispredicts": 0x85,
    "fetch_latency": 0x86,
    "memory_bound": 0x87,
}
SHARES = dict(zip(LEVEL_1 | LEVEL_2, (0.4, 0.1, 0.2, 0.3, 0.15, 0.05, 0.12, 0.25), strict=True))


def fed(report, prefix):
    """The ends of the names of the metrics that the report's events feed, below the prefix."""
    names = {name for event in report["events"] for name in event["feeds"]}
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}


def topdown_of(report):
    return fed(report, "hwperf.cpu.topdown.") - {"slots"}


def test_the_defaults_give_both_levels_and_scalar_flops_from_one_read_of_each_cpu(pmcd):
    node = SimulatedNode(pmcd)
    node.rule(RAW, SLOTS, rate=10e9)
    for name, mask in (LEVEL_1 | LEVEL_2).items():
        node.rule(RAW, mask << 8, rate=10e9 * SHARES[name])
    node.rule(RAW, 0x03C7, rate=7e8)
    node.start(FRESH)
    wait_for(lambda: len(pmcd.values("hwperf.cpu.topdown.slots")) == 16, "values")
    before = sum(node.kernel.reads_of[kind] for kind in (0, RAW))
    fetched = pmcd.fetch("hwperf.cpu")
    assert sum(node.kernel.reads_of[kind] for kind in (0, RAW)) - before == 16
    cpu = {name.removeprefix("hwperf.cpu."): of.get("cpu3") for name, of in fetched.items()}
    shares = {name: cpu[f"topdown.{name}"] / cpu["topdown.slots"] for name in SHARES}
    assert shares == pytest.approx(SHARES, rel=1e-4)
    assert cpu["scalar_flops"] / cpu["flops_enabled"] == pytest.approx(0.7, rel=1e-4)
    assert (cpu["running"], node.kernel.overbooked) == (cpu["enabled"], 0)


def test_ice_lake_has_only_the_first_level(tmp_path):
    machine = Machine(tmp_path)
    machine.set_model(6, 0x6A)
    for event in "heavy-ops", "br-mispredict", "fetch-lat", "mem-bound":
        machine.remove(f"cpu/events/topdown-{event}")
    assert topdown_of(machine.check()) == set(LEVEL_1)


def test_it_is_no_default_where_it_takes_counters_or_the_config_has_a_list(tmp_path):
    zen = Machine(tmp_path / "zen", "amd-zen4-2s").check()
    assert not topdown_of(zen) and "topdown" not in str(zen["skipped"])
    listed = '[perf]\npresets = ["ipc", "flops", "memory", "energy"]'
    assert not topdown_of(Machine(tmp_path / "listed").check(listed))


def test_a_part_is_counted_on_the_same_cores_as_its_whole(tmp_path):
    machine = Machine(tmp_path, "intel-adl-hybrid")
    report = machine.check()
    opens = [one for e in report["events"] if "topdown" in e["name"] for one in e["opens"]]
    assert {one["pmu"] for one in opens} == {"cpu_core"}
    assert topdown_of(report) == set(SHARES)
    assert topdown_of(machine.check('[perf]\npresets = ["topdown"]')) == set(LEVEL_1)
    assert fed(report, "hwperf.cpu.scalar_") == {"flops"}
    machine.set_model(6, 0xAA)  # Meteor Lake's E-cores count FLOPs, of all widths together.
    assert not fed(machine.check(), "hwperf.cpu.scalar_")


def test_it_gives_way_to_an_event_that_needs_the_slots_counter(tmp_path):
    report = Machine(tmp_path).check('[perf.events]\nuser = "cpu/topdown-retiring/u"')
    assert not any(group["multiplexed"] for group in report["groups"])
    assert [skip["name"] for skip in report["skipped"]] == ["topdown"]


def test_a_vm_that_names_the_events_and_lacks_them_is_not_degraded(pmcd):
    node = SimulatedNode(pmcd)
    node.rule(RAW, SLOTS, error=errno.EINVAL)
    node.start(FRESH)
    wait_for(lambda: len(pmcd.values("hwperf.cpu.flops")) == 16, "the other presets")
    assert pmcd.value("hwperf.source.state", "perf") == "ok"
    assert "cannot open topdown.slots" in pmcd.value("hwperf.source.reason", "perf")
    pmcd.write_config(FRESH + 'presets = ["ipc", "topdown"]')
    pmcd.wait_for_state("perf", "degraded")


def test_each_cpus_top_down_is_archived_only_if_the_config_names_it(pmcd):
    def archived():
        names = re.findall(r"(?m)^\t(hwperf\.cpu\S*)", dropins.logger_config(pmcd).read_text())
        return set(pmcd.pminfo(*names).split())

    SimulatedNode(pmcd).start()
    dropins.install(pmcd)
    every, topdown = (set(pmcd.pminfo(f"hwperf.cpu{end}").split()) for end in ("", ".topdown"))
    assert archived() == every - topdown
    pmcd.write_config('[perf]\npresets = ["ipc", "topdown"]')
    wait_for(lambda: pmcd.value("hwperf.config.presets") == "ipc topdown", "the reload")
    assert archived() == every
