"""Values, units and labels, from simulated DCGM 3, DCGM 4 and NVML through a real pmcd."""

import subprocess
import time

import pytest

from harness import gpu, run, wait_for
from harness.gpu import A100, DRIVER, GEFORCE, H100, MIB
from harness.gpu_node import GpuNode
from harness.pmcd import Pmcd

BACKENDS = ["dcgm3", "dcgm4", "nvml"]


def build_for(node, backend):
    """Makes two GPUs that the backend can profile, and gives the name of its engine."""
    is_nvml = backend == "nvml"
    node.build(major=3 if backend == "dcgm3" else 4, models=[H100 if is_nvml else A100])
    return "nvml" if is_nvml else "embedded"


@pytest.fixture(params=BACKENDS)
def engine(request, node):
    return build_for(node, request.param)


DEFAULT_VALUES = {
    "utilization": 75,
    "temperature": 45,
    "power": 250_500,
    "energy": 9_000_000,
    "memory.used": 2048,
    "memory.total": 81920,
    "memory.free": 81920 - 512 - 2048,
    "memory.reserved": 512,
    "memory.utilization": 20,
    "memory.temperature": 52,
    "clock.sm": 1980,
    "clock.memory": 2619,
    "encoder.utilization": 5,
    "decoder.utilization": 6,
    "power_limit.enforced": 700_000,
    "pcie.replays": 3,
    "ecc.sbe.volatile.total": 7,
    "throttle.time.power": 2 * 10**9,
    "throttle.reasons": 0,
    "prof.gr_engine_active": 70,
    "prof.sm_active": 60,
    "prof.sm_occupancy": 30,
    "prof.tensor_active": 25,
    "prof.dram_active": 40,
    "prof.fp64_active": 1,
    "prof.fp32_active": 12.5,
    "prof.fp16_active": 2,
    "prof.pcie_tx": 100 * MIB,
    "prof.pcie_rx": 200 * MIB,
    "available": 1,
    "xid.total": 0,
}


@pytest.fixture(scope="class", params=BACKENDS)
def started(request):
    """A node that tests share, and the name of its engine. They must only read it."""
    with Pmcd() as pmcd:
        node = GpuNode(pmcd)
        engine = build_for(node, request.param)
        node.start(engine)
        yield node, engine


@pytest.mark.xdist_group("gpu-defaults")
class TestTheDefaultConfig:
    def test_the_default_set_has_true_values(self, started):
        node, engine = started
        node.wait("gpu.prof.sm_active", "gpu1", lambda value: value)
        served = node.pmcd.fetch("hwperf.gpu")
        found = {name: served[f"hwperf.gpu.{name}"].get("gpu1") for name in DEFAULT_VALUES}
        assert found == pytest.approx(DEFAULT_VALUES)
        assert served["hwperf.gpu.system.driver_version"] == {"": DRIVER}
        assert served["hwperf.gpu.count"] == {"": 2}
        assert served["hwperf.gpu.engine.name"] == {"": engine}
        assert served["hwperf.gpu.clock.video"] == {}
        assert served["hwperf.gpu.fan"] == {}
        assert "fan" in served["hwperf.gpu.unsupported"]["gpu0"].split()

        labels = node.instances("gpu.power")["gpu1"]
        assert (labels["id"], labels["bus_id"]) == (0x1900, "0000:19:00.0")
        assert (labels["gpu"], labels["minor"], labels["units"]) == (1, 0, "mW")
        assert labels["uuid"].startswith("GPU-00000001") and labels["model"] in (A100, H100)

    def test_gauges_accumulate_into_counters(self, started):
        node, _ = started
        node.wait("gpu.prof.time.sm_active", "gpu0", lambda value: value)
        busy, enabled, sm, sent, profiled = node.growth(
            "gpu.time.busy",
            "gpu.enabled",
            "gpu.prof.time.sm_active",
            "gpu.prof.bytes.pcie_tx",
            "gpu.prof.enabled",
        )
        assert busy / enabled == pytest.approx(0.75, abs=0.0051)
        assert sm / profiled == pytest.approx(0.60)
        assert sent / (profiled / 1e9) == pytest.approx(100 * MIB, rel=1e-4)


def test_descriptors_are_served_without_a_gpu(pmcd, tmp_path):
    pmcd.start("", args=["--sysroot", tmp_path])
    pmcd.wait_for_state("gpu", "absent")
    for name, semantics, units in [
        ("gpu.energy", "counter", "none"),
        ("gpu.memory.used", "instant", "Mbyte"),
        ("gpu.throttle.time.power", "counter", "nanosec"),
        ("gpu.nvlink.throughput", "instant", "byte / sec"),
        ("gpu.prof.bytes.pcie_tx", "counter", "byte"),
        ("gpu.retired.pending", "instant", "none"),
        ("gpu.clock.sm", "instant", "count x 10^6 / sec"),
        ("mig.prof.enabled", "counter", "nanosec"),
    ]:
        assert f"Semantics: {semantics}  Units: {units}\n" in pmcd.pminfo("-d", f"hwperf.{name}")
    assert not any(pmcd.fetch("hwperf.mig", "hwperf.nvlink", "hwperf.gpu.power").values())
    threads = run("ps", "-T", "-o", "comm=", "-p", pmcd.agent_pid()).stdout.split()
    assert "gpu" not in threads


def test_a_counter_rises_on_through_a_driver_reset(node, engine):
    world = node.start(engine)
    node.wait("gpu.energy", "gpu0", 9_000_000)
    world.set(0, energy_joules=5)
    node.wait("gpu.energy", "gpu0", 9_005_000)


def test_mig_instances_keep_their_own_values_when_reconfigured(node, engine):
    node.world.mig(1, {1: ("3g.40gb", 11), 5: ("1g.10gb", 55)})
    world = node.start(engine)
    node.wait("mig.compute.prof.sm_active", "gpu1.gi5.ci0", pytest.approx(55))
    assert node.values("mig.memory.used") == {"gpu1.gi1": 100, "gpu1.gi5": 500}
    assert node.values("gpu.utilization") == {"gpu0": 75}
    before = node.instances("mig.memory.used")
    labels = before["gpu1.gi5"]
    assert (labels["gpu"], labels["gpu_instance"], labels["profile"]) == (1, 5, "1g.10gb")

    # DCGM now gives instance 5 the handle that instance 1 had.
    world.mig(1, {5: ("1g.10gb", 55), 9: ("2g.20gb", 99)})
    node.wait("mig.prof.sm_active", "gpu1.gi9", pytest.approx(99))
    assert node.values("mig.prof.sm_active") == pytest.approx({"gpu1.gi5": 55, "gpu1.gi9": 99})
    after = node.instances("mig.memory.used")
    assert after["gpu1.gi5"]["id"] == labels["id"]
    assert after["gpu1.gi9"]["id"] not in [instance["id"] for instance in before.values()]


def test_xids_are_counted_by_code_with_their_repeats(node, engine):
    node.world.xid(0, 13)
    world = node.start(engine)
    node.wait("gpu.xid.total", "gpu0", 0)
    began = int(time.time())
    world.xid(1, 31, 31, 48)
    node.wait("gpu.xid.total", "gpu1", 3)
    world.xid(1, 48)
    node.wait("gpu.xid.total", "gpu1", 4)
    node.settle()
    assert node.values("gpu.xid.count") == {"gpu1.xid31": 2, "gpu1.xid48": 2}
    assert began <= node.value("gpu.xid.time", "gpu1.xid48") <= time.time()
    assert node.value("gpu.xid.last", "gpu1") == 48
    assert node.values("gpu.policy.xid") == {"gpu0": 0, "gpu1": 2}
    assert node.instances("gpu.xid.count")["gpu1.xid31"]["xid"] == 31


def test_violations_and_throttling_are_counted_once_each(node, engine):
    world = node.start(engine, extra="policy.max_watts = 400")
    node.wait("gpu.policy.dbe", "gpu0", 0)
    for count in 1, 2:
        world.set(0, celsius=89, power_watts=401, ecc_dbe=count, throttle_reasons=0x44)
        node.wait("gpu.policy.dbe", "gpu0", count)
        assert node.value("gpu.throttle.active.hw_thermal", "gpu0") == 1
        world.set(0, celsius=88, power_watts=400, throttle_reasons=0x4)
        node.wait("gpu.throttle.active.hw_thermal", "gpu0", 0)
    for name, count in [
        ("policy.thermal", 2),
        ("policy.power", 2),
        ("policy.pcie", 0),
        ("throttle.events.hw_thermal", 2),
        ("throttle.events.sw_power_cap", 1),
    ]:
        assert node.values(f"gpu.{name}") == {"gpu0": count, "gpu1": 0}, name


def test_processes_have_memory_and_load_and_safe_names(node, engine):
    program = node.pmcd.dir / 'a) "b\n\x1b[2J'
    program.symlink_to("/bin/sleep")
    with subprocess.Popen([program, "600"]) as job:
        try:
            node.world.processes(1, (job.pid, 3 << 30, 75))
            world = node.start(engine)
            node.wait("gpu.processes", "gpu1", 1)
            instances = node.instances("gpu.proc.memory.used")
            name = next(name for name in instances if name.startswith(f"gpu1.{job.pid} "))
            assert name.isprintable()
            assert (instances[name]["pid"], instances[name]["gpu"]) == (job.pid, 1)
            assert node.value("gpu.proc.memory.used", name) == 3 << 30
            assert node.values("gpu.proc.utilization") == {name: 75}
            assert node.value("gpu.proc.memory.utilization", name) == 37
            assert node.growth("gpu.proc.time.busy", instance=name)[0] > 0
        finally:
            job.kill()
    world.processes(1)
    node.wait("gpu.processes", "gpu1", 0)
    assert node.values("gpu.proc.memory.used") == {}


def test_an_older_version_4_has_other_layouts(node):
    world = node.build()
    world.links(True, False)
    world.script({"dcgm.version": "4.2.3"})
    node.start()
    assert node.value("nvlink.state", "gpu1.link1") == 2
    assert node.value("gpu.topology.nvlinks", "gpu1.gpu0") == 1


def test_links_and_topology(node, engine):
    world = node.world
    world.links(True, False, True)
    world.field(1, 422, 17)
    world.script({"nvml.1.link_errors.2.0": 17})
    # 2,048,000 bytes a second, in DCGM's unit and as NVML's counter of KiB.
    world.field(1, 827, 2)
    world.script({"nvml.1.field.138.2": f"0+2000@{time.time_ns() // 1000}"})
    node.start(engine, extra='fields = ["hwperf.nvlink.tx", "hwperf.nvlink.errors.replay"]')
    node.wait("nvlink.tx", "gpu1.link2", pytest.approx(2_048_000, rel=0.02))
    assert node.values("nvlink.errors.replay") == {"gpu1.link2": 17}
    assert [node.value("nvlink.state", f"gpu0.link{n}") for n in range(4)] == [3, 2, 3, None]
    assert node.values("gpu.topology.nvlinks") == {"gpu0.gpu1": 2, "gpu1.gpu0": 2}
    assert node.value("gpu.topology.path", "gpu0.gpu1") == "switch"
    assert node.value("gpu.topology.cpus", "gpu1") == "0-7"
    world.links(True, True, False)
    node.wait("nvlink.state", "gpu0.link2", 2)


@pytest.mark.parametrize("major", [3, 4])
def test_health_and_the_engines_cost(node, major):
    node.build(major=major)
    world = node.start()
    node.wait("gpu.health.overall", "gpu1", 0)
    world.script(
        {
            "incident.0": "1 1 16 10 7 Pages are about to be retired",
            "incident.1": "1 1 16 20 4 A double-bit error \x1b[2J",
            "incident.2": "1 0 1 10 2 Many replays",
        }
    )
    node.wait("gpu.health.overall", "gpu1", 2)
    states = node.values("gpu.health.state")
    assert {name: state for name, state in states.items() if state} == {
        "gpu1.memory": 2,
        "gpu0.pcie": 1,
    }
    assert node.value("gpu.health.message", "gpu1.memory") == "A double-bit error \\u{1b}[2J"
    assert node.value("gpu.health.code", "gpu1.memory") == 4
    assert node.value("gpu.engine.memory") == 48 * MIB
    assert node.value("gpu.engine.cpu") == pytest.approx(1.5)
    world.script({f"incident.{n}": None for n in range(3)})
    node.wait("gpu.health.overall", "gpu1", 0)


@pytest.mark.parametrize(("major", "port"), [(3, 3 | 1 << 8 | 9 << 16), (4, 3 | 1 << 8 | 9 << 24)])
def test_switches_cpus_and_vgpus(node, major, port):
    world = node.build(major=major)
    world.script({"dcgm.entities.3": "8 9", "dcgm.links.3.9": "0 3", "dcgm.entities.7": "0"})
    world.script({"dcgm.entities.8": "0 1", "dcgm.type.503": "b", "dcgm.1.1.503": "1 41"})
    world.script({"incident.0": "3 9 2048 20 1 The switch has failed"})
    world.field(9, 858, 61, gpu.SWITCH)
    world.field(port, 784, 12, gpu.LINK)
    world.field(0, 1130, 88.25, gpu.CPU)
    world.field(1, 1100, 0.5, gpu.CORE)
    world.field(1, 1120, 3_100_000, gpu.CORE)
    world.field(41, 525, 4096, gpu.VGPU)
    node.start(extra="fields = [858, 784, 1130, 1100, 1120, 525]")
    node.wait("gpu.health.state", "nvswitch9.fatal", 2)
    assert node.values("nvswitch.temperature") == {"nvswitch9": 61}
    assert node.values("nvswitch.port.state") == {"nvswitch9.port1": 3}
    assert node.values("nvswitch.port.errors.replay") == {"nvswitch9.port1": 12}
    assert node.values("dcgm.cpu.power") == {"socket0": 88_250}
    assert node.values("dcgm.core.utilization.total") == {"cpu1": 50}
    assert node.values("dcgm.core.clock") == {"cpu1": 3100}
    assert node.values("vgpu.memory_used") == {"gpu1.vgpu41": 4096}


@pytest.mark.parametrize("engine", ["embedded", "nvml"])
def test_each_model_of_a_mixed_node_gives_what_it_can(node, engine):
    node.build(gpus=3, models=[A100, GEFORCE, H100])
    node.start(engine)
    node.wait("gpu.prof.sm_active", "gpu2", pytest.approx(60))
    profiled = {"gpu2"} if engine == "nvml" else {"gpu0", "gpu2"}
    assert set(node.values("gpu.prof.sm_active")) == profiled
    assert len(node.values("gpu.temperature")) == 3
    assert f"no profiling on {GEFORCE}" in node.reason()
    assert "prof.sm_active" in node.value("gpu.unsupported", "gpu1")
    assert node.value("gpu.prof.enabled", "gpu1") == 0


def test_an_archive_with_a_raw_field_is_sound(node):
    world = node.build()
    world.field(0, 1600, 42)
    world.mig(1, {1: ("3g.40gb", 11)})
    node.start(extra='fields = ["default", 1600]')
    with node.pmcd.logger("hwperf.gpu", "hwperf.mig") as archive:
        world.xid(0, 79)
        dump = ["pmdumplog", archive, "hwperf.gpu.field.1600", "hwperf.gpu.xid.count"]
        wait_for(lambda: 'xid79"] value 1' in run(*dump, check=False).stdout, "the XID's record")
    assert '"gpu0"] value 42' in run(*dump).stdout
    check = run("pmlogcheck", "-w", archive)
    assert check.stdout + check.stderr == ""
