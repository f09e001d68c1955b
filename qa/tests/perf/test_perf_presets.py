"""Preset arithmetic from raw counts, through the real agent on simulated machines.

Rates are given by encoding, from the vendors' lists, so a wrong row in the agent's tables fails.
"""

import pytest

from harness import grace, wait_for
from harness.machine import tree_file
from harness.pmu import ANY, HARDWARE, RAW, STEADY, SimulatedNode, steady_node

JOULE = 2**32
EVERY_PRESET = (
    '[perf]\npresets = ["ipc", "flops", "memory", "energy", "cache", "branch", "topdown"]'
)
TOPDOWN = '[perf]\npresets = ["topdown"]'


def rates(pmcd):
    """Each counter of the presets over its time counter, by instance."""
    values, found = pmcd.fetch("hwperf.cpu", "hwperf.uncore"), {}
    for name, counts in values.items():
        family = "uncore.energy" if ".energy." in name else name.split(".")[1]
        times = values[f"hwperf.{family}.enabled"]
        if counts and not name.endswith("enabled"):
            found[name.removeprefix("hwperf.")] = {i: n / times[i] * 1e9 for i, n in counts.items()}
    return found


def assert_rate(pmcd, name, expected):
    """Groups are started and read a moment apart, so this waits until that no longer shows."""
    try:
        wait_for(lambda: rates(pmcd).get(name) == expected, f"the true rate of {name}", timeout=90)
    except TimeoutError:
        assert rates(pmcd).get(name) == expected
        raise


def everywhere(rate, instances, rel=1e-5):
    return {instance: pytest.approx(rate, rel=rel) for instance in instances}


def cpus(numbers):
    return [f"cpu{number}" for number in numbers]


def silent_node(pmcd, name):
    node = SimulatedNode(pmcd, name)
    node.rule(ANY, rate=0)
    return node


def set_rates(node, kind, by_config):
    for config, rate in by_config.items():
        node.rule(node.type_of(kind) if isinstance(kind, str) else kind, config, rate=rate)


SOCKETS = ["socket0", "socket1"]


def test_an_empty_config_gives_the_steady_rates(pmcd):
    steady_node(pmcd).start()
    for name, rate in STEADY.items():
        instances = cpus(range(16)) if ".cpu." in name else SOCKETS
        assert_rate(pmcd, name.removeprefix("hwperf."), everywhere(rate, instances, rel=0.02))
    assert pmcd.value("hwperf.source.state", "perf") == "ok"
    assert pmcd.value("hwperf.source.reason", "perf") == ""


def test_sapphire_rapids_weighs_each_width_and_sums_each_socket(pmcd):
    node = silent_node(pmcd, "intel-spr-2s")
    set_rates(node, RAW, {0x03C7: 1e6, 0x04C7: 1e7, 0x18C7: 1e8, 0x60C7: 1e9, 0x80C7: 1e10})
    set_rates(node, "uncore_imc_0", {0xCF05: 1e8, 0xF005: 1e7})
    set_rates(node, "uncore_imc_1", {0xCF05: 2e8, 0xF005: 2e7})
    node.rule(node.type_of("uncore_imc_1"), 0xCF05, cpu=4, rate=9e8)
    node.rule(node.type_of("uncore_imc_free_running_0"), rate=1e12)
    set_rates(node, "power", {2: 150 * JOULE, 3: 12.5 * JOULE})
    node.start()
    assert_rate(pmcd, "cpu.flops", everywhere(1e6 + 2e7 + 4e8 + 8e9 + 16e10, cpus(range(16)), 1e-7))
    assert_rate(
        pmcd,
        "uncore.memory.read",
        pytest.approx({"socket0": 64 * 3e8, "socket1": 64 * 10e8}, rel=0.02),
    )
    assert_rate(pmcd, "uncore.memory.write", everywhere(64 * 3e7, SOCKETS, 0.02))
    assert_rate(pmcd, "uncore.energy.package", everywhere(150e6, SOCKETS))
    assert_rate(pmcd, "uncore.energy.dram", everywhere(12.5e6, SOCKETS))
    memory = pmcd.fetch("hwperf.uncore.memory")
    read, write, total = (memory[f"hwperf.uncore.memory.{n}"] for n in ("read", "write", "total"))
    assert total == {socket: read[socket] + write[socket] for socket in SOCKETS}


def test_granite_rapids_adds_both_sub_channels_though_sysfs_names_one(pmcd):
    """Its first kernels give it the `cas_count_read` of Sapphire Rapids."""
    node = silent_node(pmcd, "intel-spr-2s")
    node.set_model(6, 0xAD)
    set_rates(node, "uncore_imc_0", {0xCF05: 1e8, 0xCF06: 2e8, 0xF005: 1e7, 0xF006: 4e7})
    node.start()
    assert_rate(pmcd, "uncore.memory.read", everywhere(64 * 3e8, SOCKETS))
    assert_rate(pmcd, "uncore.memory.write", everywhere(64 * 5e7, SOCKETS))


@pytest.mark.parametrize("family", ["uncore_hbm", "uncore_type_14"])
def test_xeon_max_adds_its_hbm_at_32_bytes_a_command(pmcd, family):
    """The codes are intel/perfmon's UNC_MCHBM_CAS_COUNT, and the size is that of Intel's PCM."""
    node = silent_node(pmcd, "intel-spr-2s")
    formats = {"format/event": "config:0-7", "format/umask": "config:8-15"}
    for box in range(2):
        node.set_pmu(f"{family}_{box}", {"type": 40 + box, "cpumask": "0,4"} | formats)
        set_rates(node, 40 + box, {0xCF05: 4e9, 0xF005: 1e9})
    set_rates(node, "uncore_imc_0", {0xCF05: 1e9})
    node.start()
    assert_rate(pmcd, "uncore.memory.read", everywhere(32 * 8e9 + 64 * 1e9, SOCKETS, 0.02))
    assert_rate(pmcd, "uncore.memory.write", everywhere(32 * 2e9, SOCKETS, 0.02))


def test_zen_4_sums_the_controllers_of_each_socket(pmcd):
    node = silent_node(pmcd, "amd-zen4-2s")
    node.pin(1)
    node.rule(RAW, 0x1F03, rate=7e9, cost=2)
    set_rates(node, HARDWARE, {0: 3e9, 1: 6e9, 9: 2e9})
    for number in range(4):
        set_rates(node, f"amd_umc_{number}", {0x10A: 10**number * 1e5, 0x20A: 1e6})
    set_rates(node, "power", {2: 300 * JOULE})
    node.start()
    assert_rate(pmcd, "cpu.flops", everywhere(7e9, cpus(range(16))))
    assert_rate(pmcd, "cpu.instructions", everywhere(6e9, cpus(range(16))))
    # The group fits beside the watchdog.
    assert_rate(pmcd, "cpu.running", everywhere(1e9, cpus(range(16))))
    assert_rate(
        pmcd,
        "uncore.memory.read",
        pytest.approx({"socket0": 64 * 11e5, "socket1": 64 * 11e7}, rel=0.02),
    )
    assert_rate(pmcd, "uncore.energy.package", everywhere(300e6, SOCKETS))
    assert "uncore.energy.dram" not in rates(pmcd)
    assert "energy-ram" in pmcd.value("hwperf.source.reason", "perf")


def test_zen_3_scales_its_multiplexed_channels_and_takes_ref_cycles_from_mperf(pmcd):
    node = silent_node(pmcd, "amd-zen4-2s")
    node.set_model(0x19, 0x01)
    node.remove("amd_umc_*")
    node.remove("cpu/events/ref-cycles")
    node.set_pmu("amd_df", {"format/event": "config:0-7,32-35,59-60"})
    channels = [0x3807, 0x3847, 0x3887, 0x38C7] + [0x100003807 + 0x40 * n for n in range(4)]
    set_rates(node, "amd_df", {config: 2**n * 1e6 for n, config in enumerate(channels)})
    set_rates(node, "msr", {2: 2.45e9})
    set_rates(node, RAW, {0x0F03: 5e9})
    node.start()
    assert_rate(pmcd, "uncore.running", everywhere(0.5e9, SOCKETS, 0.05))
    assert_rate(pmcd, "uncore.memory.total", everywhere(64 * 255e6, SOCKETS, 0.02))
    assert node.kernel.overbooked == 0
    assert "uncore.memory.read" not in rates(pmcd)
    assert_rate(pmcd, "cpu.flops", everywhere(5e9, cpus(range(16))))
    assert_rate(pmcd, "cpu.ref_cycles", everywhere(2.45e9, cpus(range(16)), 0.05))
    assert "amd_df events do not fit" in pmcd.value("hwperf.source.reason", "perf")


def test_grace_counts_reads_in_beats_of_32_bytes_and_writes_in_bytes(pmcd):
    node = grace.grace_node(pmcd)
    set_rates(node, grace.CORE, {grace.FP_FIXED_OPS_SPEC: 1e9, grace.FP_SCALE_OPS_SPEC: 20e9})
    set_rates(node, grace.FABRICS[0], {grace.CMEM_RD_DATA: 1e9, grace.CMEM_WR_TOTAL_BYTES: 5e9})
    node.start()
    assert_rate(pmcd, "cpu.flops", everywhere(21e9, cpus(range(16))))
    # An idle socket has no traffic, and is not taken for a frozen one.
    assert_rate(pmcd, "uncore.memory.read", pytest.approx({"socket0": 32e9, "socket1": 0}))
    assert_rate(pmcd, "uncore.memory.write", pytest.approx({"socket0": 5e9, "socket1": 0}))
    assert node.kernel.overbooked == 0
    node.remove("nvidia_scf_pmu_*")
    reasons = {skip["name"]: skip["reason"] for skip in node.check()["skipped"]}
    assert "nvidia_cspmu" in reasons["memory"]


def test_a_hybrid_counts_each_kind_of_core_with_its_own_pmu(pmcd):
    node = silent_node(pmcd, "intel-adl-hybrid")
    set_rates(node, HARDWARE, {4 << 32 | 1: 8e9, 10 << 32 | 1: 3e9})
    set_rates(node, RAW, {0x03C7: 1e6, 0x04C7: 1e7, 0x18C7: 1e8, 0x20C7: 1e9})
    for pmu in ("uncore_imc_free_running_0", "uncore_imc_free_running_1"):
        set_rates(node, pmu, {0x10FF: 1e12, 0x20FF: 1e8, 0x30FF: 5e7})
    set_rates(node, "power", {2: 65 * JOULE, 5: 99 * JOULE})
    node.start()
    big, small = cpus(range(8)), cpus(range(8, 12))
    assert_rate(pmcd, "cpu.instructions", everywhere(8e9, big) | everywhere(3e9, small))
    # The E-cores have no value.
    assert_rate(pmcd, "cpu.flops", everywhere(1e6 + 2e7 + 4e8 + 8e9, big))
    assert_rate(pmcd, "uncore.memory.total", everywhere(64 * 3e8, ["socket0"], 0.02))
    assert_rate(pmcd, "uncore.energy.package", everywhere(65e6, ["socket0"]))
    assert '"core_pmu":"cpu_atom"' in pmcd.pminfo("-l", "-f", "hwperf.cpu.cycles")


def test_a_real_broadwell_with_sparse_cpus_counts_everything_at_once(pmcd):
    if not tree_file("intel-bdw-2s-real"):
        pytest.skip("set HWPERF_TEST_DATA, for the sysfs dump of a real Broadwell")
    node = silent_node(pmcd, "intel-bdw-2s-real")
    node.set_core_counters(7)
    node.pin(1)
    set_rates(node, RAW, {0x03C7: 1e6, 0x04C7: 1e7, 0x18C7: 1e8, 0x20C7: 1e9})
    set_rates(node, "uncore_imc_0", {0x304: 1e8, 0xC04: 5e7})
    set_rates(node, "power", {2: 80 * JOULE})
    node.start()
    assert_rate(pmcd, "cpu.flops", everywhere(1e6 + 2e7 + 4e8 + 8e9, cpus(node.online()), 0.02))
    assert_rate(pmcd, "cpu.running", everywhere(1e9, cpus(node.online())))
    assert_rate(pmcd, "uncore.memory.total", everywhere(64 * 1.5e8, SOCKETS, 0.02))
    assert_rate(pmcd, "uncore.energy.package", everywhere(80e6, SOCKETS))


def shares(pmcd, cpu):
    def whole():
        found = rates(pmcd)
        return cpu in found.get("cpu.topdown.slots", {}) and found

    found = wait_for(whole, "values")
    names = ("retiring", "bad_speculation", "frontend_bound", "backend_bound")
    slots = found["cpu.topdown.slots"][cpu]
    return slots, [round(found[f"cpu.topdown.{name}"][cpu] / slots, 4) for name in names]


def test_topdown_on_both_kinds_of_intel_core(pmcd):
    node = silent_node(pmcd, "intel-adl-hybrid")
    set_rates(node, RAW, {0x400: 10e9, 0x8000: 4e9, 0x8100: 1e9, 0x8200: 2e9, 0x8300: 3e9})
    set_rates(node, "cpu_atom", {0xC2: 1e9, 0x73: 2e9, 0x71: 1.5e9, 0x74: 0.5e9})
    node.start(TOPDOWN)
    assert shares(pmcd, "cpu0") == (pytest.approx(10e9), [0.4, 0.1, 0.2, 0.3])
    assert shares(pmcd, "cpu8") == (pytest.approx(5e9), [0.2, 0.4, 0.3, 0.1])


@pytest.mark.parametrize(("family", "model", "width"), [(0x19, 0x11, 6), (0x1A, 0x02, 8)])
def test_topdown_on_zen(pmcd, family, model, width):
    node = silent_node(pmcd, "amd-zen4-2s")
    node.set_model(family, model)
    slots = {0x7AA: 5e9, 0xC1: 4e9, 0x1000001A0: 2e9, 0x100001EA0: 2.5e9}
    set_rates(node, RAW, {0x76: 10e9 / width} | slots)
    node.start(TOPDOWN)
    assert shares(pmcd, "cpu0") == (pytest.approx(10e9), [0.4, 0.1, 0.2, 0.25])


def with_topdown_events(pmcd, model, events):
    node = silent_node(pmcd, "intel-spr-2s")
    node.set_model(6, model)
    node.remove("cpu/events/topdown-*")
    node.remove("cpu/events/slots")
    node.set_pmu("cpu", {f"events/topdown-{name}": terms for name, terms in events.items()})
    return node


def test_topdown_on_skylake_needs_smt_off(pmcd):
    events = {
        "total-slots": "event=0x3c,umask=0x0",
        "total-slots.scale": 4,
        "slots-issued": "event=0xe,umask=0x1",
        "slots-retired": "event=0xc2,umask=0x2",
        "fetch-bubbles": "event=0x9c,umask=0x1",
        "recovery-bubbles": "event=0xd,umask=0x1",
        "recovery-bubbles.scale": 4,
    }
    node = with_topdown_events(pmcd, 0x55, events)
    assert "threads of a core" in node.check(TOPDOWN)["skipped"][0]["reason"]
    node.turn_smt_off()
    set_rates(node, RAW, {0x3C: 2.5e9, 0x10E: 4.6e9, 0x2C2: 4e9, 0x19C: 2e9, 0x10D: 1e8})
    node.start(TOPDOWN)
    assert shares(pmcd, "cpu0") == (pytest.approx(10e9), [0.4, 0.1, 0.2, 0.3])


def test_topdown_on_goldmont_has_three_slots_a_cycle(pmcd):
    """The events are those that Linux 6.12 shows on a Goldmont."""
    events = {
        "total-slots": "event=0x3c",
        "total-slots.scale": 3,
        "slots-issued": "event=0x0e",
        "slots-retired": "event=0xc2",
        "fetch-bubbles": "event=0x9c",
        "recovery-bubbles": "event=0xca,umask=0x02",
    }
    node = with_topdown_events(pmcd, 0x5C, events)
    node.turn_smt_off()
    node.write("proc/sys/kernel/nmi_watchdog", 0)
    set_rates(node, RAW, {0x3C: 2e9, 0x0E: 2.7e9, 0xC2: 2.4e9, 0x9C: 1.2e9, 0x2CA: 0.3e9})
    node.start(TOPDOWN)
    assert shares(pmcd, "cpu0") == (pytest.approx(6e9), [0.4, 0.1, 0.2, 0.3])


def test_every_preset_at_once_has_values_and_reports_its_coverage(pmcd):
    node = SimulatedNode(pmcd)
    node.rule(HARDWARE, 5, rate=4e6)
    node.start(EVERY_PRESET)
    wait_for(
        lambda: {len(values) for values in pmcd.fetch("hwperf.cpu").values()} == {16}, "values"
    )
    assert_rate(pmcd, "cpu.branch.misses", everywhere(4e6, cpus(range(16)), 0.05))
    assert all(share < 0.9e9 for share in rates(pmcd)["cpu.running"].values())
    assert "multiplexed" in pmcd.value("hwperf.source.reason", "perf")
