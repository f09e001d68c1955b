"""An empty config must cost the jobs nothing: no multiplexing timer, and no refused VM."""

import errno
import time

import pytest

from harness import wait_for
from harness.machine import Machine
from harness.pmu import ANY, CACHE, HARDWARE, RAW, SimulatedNode

FRESH = '[perf]\nmin_interval = "0s"\n'
BROADWELL, SKYLAKE = 0x4F, 0x55
FIXED_COUNTERS = 3
# Each mask bit of FP_ARITH_INST_RETIRED: its operations, from Intel's list, and a rate for it.
OPERATIONS = {0x01: 1, 0x02: 1, 0x04: 2, 0x08: 4, 0x10: 4, 0x20: 8, 0x40: 8, 0x80: 16}
INSTRUCTIONS = dict(zip(OPERATIONS, (2e6, 3e6, 50e6, 7e6, 110e6, 13e6, 170e6, 19e6), strict=True))


def old_xeon(pmcd, model, general=4):
    """Gives the node, which has the watchdog on, and the FLOP/s of each of its CPUs."""
    node = SimulatedNode(pmcd)
    node.set_model(6, model)
    node.remove("cpu/events/slots")
    node.remove("cpu/events/topdown-*")
    # Linux's defaults, with any microcode that leaves TSX on.
    node.set_pmu("cpu", {"allow_tsx_force_abort": 1})
    node.write("proc/cpuinfo", "flags\t: hle rtm\n" + (node.root / "proc/cpuinfo").read_text())
    node.set_core_counters(general + FIXED_COUNTERS)
    node.pin(1)
    bits = [bit for bit in OPERATIONS if model == SKYLAKE or bit < 0x40]
    for mask in range(256):
        node.rule(RAW, mask << 8 | 0xC7, rate=sum(INSTRUCTIONS[bit] for bit in bits if mask & bit))
    node.rule(HARDWARE, 0, rate=3e9)
    node.rule(node.type_of("msr"), 1, rate=3e9)
    return node, sum(OPERATIONS[bit] * INSTRUCTIONS[bit] for bit in bits)


def rate(pmcd, counter, clock):
    counts, times = pmcd.fetch(f"hwperf.{counter}", f"hwperf.{clock}").values()
    return [count / times[where] * 1e9 for where, count in counts.items()]


@pytest.mark.parametrize("nosmt", [False, True])
@pytest.mark.parametrize("model", [BROADWELL, SKYLAKE])
def test_four_counters_count_ipc_and_flops_all_of_the_time(pmcd, model, nosmt):
    node, flops = old_xeon(pmcd, model)
    if nosmt:
        node.turn_smt_off("off")
    node.start(FRESH)
    cpus = len(node.online())
    assert rate(pmcd, "cpu.flops", "cpu.flops_enabled") == [pytest.approx(flops, rel=1e-3)] * cpus
    assert rate(pmcd, "cpu.cycles", "cpu.ipc_enabled") == [pytest.approx(3e9, rel=1e-3)] * cpus
    assert rate(pmcd, "cpu.running", "cpu.enabled") == [1e9] * cpus
    assert (node.kernel.overbooked, node.kernel.on_now) == (0, cpus + 4 + 2)


@pytest.mark.parametrize(
    ("control", "groups"), [("notsupported", 1), ("off", 2), ("forceoff", 2), ("on", 2)]
)
def test_only_the_firmware_frees_a_siblings_counters(tmp_path, control, groups):
    """The words are those of the kernel's smt/control."""
    machine = Machine(tmp_path)
    machine.set_model(6, SKYLAKE)
    machine.turn_smt_off(control)
    report = machine.check('[perf]\npresets = ["flops", "branch"]')
    assert len([group for group in report["groups"] if group["cpu"] == 1]) == groups


def test_a_counter_that_the_admin_has_withheld_stays_free_and_the_groups_are_rotated(pmcd):
    node, flops = old_xeon(pmcd, SKYLAKE, general=3)
    node.rule(HARDWARE, 1, cost=0)
    node.rule(HARDWARE, 9, cost=0)
    node.set_core_counters(3)
    node.pin(0)
    node.set_pmu("cpu", {"allow_tsx_force_abort": 0})
    node.start(FRESH)

    def is_true():
        return rate(pmcd, "cpu.flops", "cpu.flops_enabled") == [pytest.approx(flops, rel=0.02)] * 16

    wait_for(is_true, "the true rate", timeout=60)
    with pmcd.locked("cpu"):
        time.sleep(0.5)
        assert node.kernel.on_now == 0
    # No client is needed to keep them rotating.
    before = pmcd.value("hwperf.cpu.flops", "cpu0") or 0
    time.sleep(1.5)
    wait_for(lambda: (pmcd.value("hwperf.cpu.flops", "cpu0") or 0) > before, "more FLOPs")
    wait_for(is_true, "the true rate", timeout=60)
    assert node.kernel.overbooked == 0
    pmcd.wait_for_state("perf", "ok")


def test_rotation_ends_when_a_reload_makes_room_or_adds_events(pmcd):
    node = SimulatedNode(pmcd, "amd-zen4-2s")
    node.set_model(0x19, 0x01)
    node.remove("amd_umc_*")
    memory = FRESH + 'presets = ["memory"]\n'
    assert {group["rotated"] for group in node.check(memory)["groups"]} == {True}
    node.start(memory)
    wait_for(lambda: len(pmcd.values("hwperf.uncore.memory.total")) == 2, "values")
    assert node.kernel.overbooked == 0
    pmcd.write_config(memory + '[perf.events]\nown = "amd_df/event=1/"')
    wait_for(lambda: node.kernel.on_now == 2 * 3, "the kernel to multiplex them all")
    pmcd.write_config(memory)
    wait_for(lambda: node.kernel.on_now == 2, "rotation again")


def test_a_second_ref_cycles_is_known_not_to_fit(tmp_path):
    """Linux's constraints put the code 0x0300 on one fixed counter, and on no other."""
    machine = Machine(tmp_path)
    twice = '[perf]\npresets = []\n[perf.events]\na = "ref-cycles"\nb = "ref-cycles"'

    def multiplexed():
        return [g["multiplexed"] for g in machine.check(twice)["groups"] if g["cpu"] == 1]

    assert multiplexed() == [True, True]
    machine.set_pmu("cpu", {"events/ref-cycles": "event=0x3c,umask=0x01"})
    assert multiplexed() == [False]


@pytest.mark.parametrize("setting", ["Y", "N"])
def test_presets_leave_guests_out_only_where_kvm_lends_them_the_pmu(tmp_path, setting):
    """perf_create_mediated_pmu fails while a core event lacks exclude_guest."""
    machine = Machine(tmp_path)
    machine.write("sys/module/kvm_intel/parameters/enable_mediated_pmu", setting)
    report = machine.check('[perf]\npresets = ["ipc", "flops", "cache", "topdown", "memory"]')
    opens = [one for event in report["events"] for one in event["opens"]]
    assert {one["exclude_guest"] for one in opens if one["pmu"] == "cpu"} == {setting == "Y"}
    assert {one["exclude_guest"] for one in opens if one["pmu"] != "cpu"} == {False}


def test_e_cores_lack_l1_misses_and_that_is_no_fault(pmcd):
    """Linux's table of their cache events has no code for it, so the open gives ENOENT."""
    node = SimulatedNode(pmcd, "intel-adl-hybrid")
    for cpu in range(8, 12):
        node.rule(CACHE, ANY, cpu, error=errno.ENOENT)
    node.start('[perf]\npresets = ["cache"]')
    assert pmcd.value("hwperf.source.state", "perf") == "ok"
    assert "cache.cpu_atom.l1d_misses" in pmcd.value("hwperf.source.reason", "perf")
    assert set(pmcd.values("hwperf.cpu.cache.l1d_misses")) == {f"cpu{n}" for n in range(8)}
    assert len(pmcd.values("hwperf.cpu.cache.misses")) == 12


# Families and models as Linux's amd.c and intel/perfmon's mapfile.csv have them.
@pytest.mark.parametrize(
    ("tree", "family", "models", "name", "flops"),
    [
        ("amd-zen4-2s", 0x19, (0x20, 0x30, 0x3F, 0x5F), "Zen 3", 0x0F03),
        ("amd-zen4-2s", 0x19, (0x10, 0x60), "Zen 4", 0x1F03),
        ("amd-zen4-2s", 0x1A, (0xD0, 0xD7), "Zen 5", 0x0F03),
        ("amd-zen4-2s", 0x1A, (0x50, 0x80, 0xAF, 0xC0, 0xD8), "Zen 6", 0x0F03),
        ("intel-adl-hybrid", 6, (0xCC, 0xD5, 0xE5), "Panther Lake", 0x03C8),
    ],
)
def test_each_model_number_finds_its_core(tmp_path, tree, family, models, name, flops):
    machine = Machine(tmp_path, tree)
    for model in models:
        machine.set_model(family, model)
        report = machine.check('[perf]\npresets = ["flops"]')
        assert report["processor"]["known_as"] == name
        assert report["events"][-1]["opens"][0]["config"] == flops


def test_a_kernel_older_than_the_processor_is_named_as_the_cause(tmp_path):
    """Linux 6.1 calls the memory controllers of a Granite Rapids by their type's number."""
    machine = Machine(tmp_path)
    machine.set_model(6, 0xAD)
    machine.remove("uncore_*")
    machine.remove("power")
    machine.set_pmu("uncore_type_6_0", {"type": 40, "cpumask": "0,4"})
    reasons = {skip["name"]: skip["reason"] for skip in machine.check()["skipped"]}
    assert "older than the processor" in reasons["memory"] and "module" not in reasons["memory"]
    assert "older than the processor" in reasons["energy"]
