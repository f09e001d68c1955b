"""NVIDIA's own libdcgm, which needs no GPU for this.

HWPERF_TEST_LIBDCGM is the path of a libdcgm.so.4 or .so.3; see harness/dcgm.py for what must lie
beside it.
"""

import os
import signal
import socket
from pathlib import Path

import pytest

from harness import wait_for
from harness.dcgm import UUIDS, RealDcgm
from harness.gpu import COMPUTE_INSTANCE, DRIVER, GPU, GPU_INSTANCE, H100, LINK, MIB, SWITCH


@pytest.fixture
def dcgm(node):
    if "HWPERF_TEST_LIBDCGM" not in os.environ:
        pytest.skip("needs a real libdcgm, named by HWPERF_TEST_LIBDCGM")
    real = RealDcgm(Path(os.environ["HWPERF_TEST_LIBDCGM"]), node.pmcd.dir)
    yield real
    node.pmcd.halt()
    real.stop_engine()


def start(node, dcgm, engine="unix", extra=""):
    if engine == "tcp":
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        engine = dcgm.start_engine(port)
    elif engine == "unix":
        engine = f"unix:{dcgm.socket}" if dcgm.engine else dcgm.start_engine()
    node.pmcd.start(dcgm.config(engine, extra), env=dcgm.env)
    node.wait("gpu.temperature", "gpu1", 46)


def needs_version_4(dcgm, what):
    if dcgm.major < 4:
        pytest.skip(f"DCGM 3 cannot inject {what}")


@pytest.mark.parametrize("engine", ["embedded", "unix", "tcp", "spawn", "nvml"])
def test_values_arrive_in_true_units(node, dcgm, engine):
    start(node, dcgm, engine)
    for name, value in {
        "power": 250_500,
        "energy": 9_000_000,
        "utilization": 75,
        "memory.utilization": 20,
        "memory.used": 1024,
        "memory.total": 81920,
        "clock.sm": 1980,
        "clock.memory": 2619,
        "processes": 1,
        "memory.temperature": None,
    }.items():
        node.wait(f"gpu.{name}", "gpu0", value)
    assert node.value("gpu.system.driver_version") == DRIVER
    assert set(node.values("gpu.proc.memory.used").values()) == {3 << 30}
    assert node.value("gpu.topology.path", "gpu0.gpu1") == "switch"
    labels = node.instances("gpu.power")["gpu1"]
    assert (labels["id"], labels["uuid"], labels["model"]) == (0x1900, UUIDS[1], H100)
    busy, enabled = node.growth("gpu.time.busy", "gpu.enabled")
    assert busy / enabled == pytest.approx(0.75, abs=0.0051)
    assert node.value("source.state", "gpu") == "ok"
    if engine != "nvml":
        assert node.value("gpu.engine.version").startswith(f"{dcgm.major}.")
        assert node.value("gpu.topology.cpus", "gpu0") == "0-7"


@pytest.mark.parametrize("engine", ["embedded", "unix"])
def test_the_engine_gives_its_cost(node, dcgm, engine):
    if not any(dcgm.library.parent.glob("libdcgmmoduleintrospect.so*")):
        pytest.skip("this DCGM lacks its introspection module")
    start(node, dcgm, engine)
    node.wait("gpu.engine.memory", "", lambda size: size and size > MIB)


@pytest.mark.parametrize("engine", ["embedded", "unix", "nvml"])
def test_profiling_is_handed_over_and_taken_back(node, dcgm, engine):
    needs_version_4(dcgm, "profiling values")
    start(node, dcgm, engine)
    for _ in range(2):
        node.wait("gpu.prof.sm_active", "gpu0", pytest.approx(60))
        node.wait("gpu.prof.tensor_active", "gpu0", pytest.approx(25))
        node.wait("gpu.prof.pcie_tx", "gpu0", 100 * MIB)
        with node.pmcd.locked("gpu"):
            assert node.values("gpu.prof.sm_active") == {}
            profiled, measured = node.growth("gpu.prof.enabled", "gpu.enabled")
            assert profiled == 0 < measured


@pytest.mark.parametrize("engine", ["embedded", "unix"])
def test_every_field_is_accepted_across_a_lock_and_a_reload(node, dcgm, engine):
    start(node, dcgm, engine, extra='fields = ["all"]')
    node.pmcd.tool("lock", "--", "true")
    node.wait("gpu.info.compute_capability", "gpu0", 9 << 16)
    assert " of each " not in node.value("gpu.skipped")
    assert ("lacks" in node.value("gpu.skipped")) == (node.value("gpu.engine.version") < "4.6")
    node.pmcd.write_config(dcgm.config(node.value("gpu.engine.name"), "fields = [155, 8000]"))
    node.wait_for_reason("lacks field 8000")
    node.wait("gpu.field.155", "gpu0", 250.5)


def test_the_nvml_backend_agrees_with_dcgm_on_the_same_nvml(node, dcgm):
    needs_version_4(dcgm, "all of these values")

    def values_through(engine):
        node.pmcd.halt()
        start(node, dcgm, engine, extra='fields = ["all"]')
        node.wait("gpu.prof.cycles.fp16", "gpu1", 60)
        # DCGM's other profiling fields may come a round later.
        node.settle()
        own = ("engine", "health", "enabled", "covered", "time", "bytes", "unsupported")
        served = node.pmcd.fetch("hwperf.gpu").items()
        return {
            name: v["gpu1"]
            for name, v in served
            if "gpu1" in v and not set(name.split(".")) & set(own)
        }

    theirs, ours = values_through("embedded"), values_through("nvml")
    common = theirs.keys() & ours.keys()
    assert {name: ours[name] for name in common} == pytest.approx({n: theirs[n] for n in common})
    assert len(common) > 170
    # This NVML has neither, for which DCGM gives 0.
    assert not {"hwperf.gpu.memory.temperature", "hwperf.gpu.power_instant"} & theirs.keys()


def test_injected_xids_are_counted(node, dcgm):
    start(node, dcgm)
    for code in 31, 31, 43:
        dcgm.inject(1, 230, code)
    node.wait("gpu.xid.total", "gpu1", 3)
    dcgm.inject(1, 230, 43)
    node.wait("gpu.xid.total", "gpu1", 4)
    node.settle()
    assert node.values("gpu.xid.count") == {"gpu1.xid31": 2, "gpu1.xid43": 2}
    assert node.values("gpu.xid.last") == {"gpu1": 43}


@pytest.mark.parametrize("engine", ["unix", "spawn", "embedded"])
def test_after_an_xid_119_the_gpus_are_read_through_nvml(node, dcgm, engine):
    start(node, dcgm, engine)
    dcgm.log_xid(0, 119)
    for count in 1, 0:
        node.wait("gpu.engine.name", "", "nvml")
        node.wait("gpu.temperature", "gpu1", 46)
        node.wait("gpu.xid.total", "gpu0", count)
        assert "XID 119" in node.reason() and "lost" not in node.reason()
        if count:
            # A new engine finds the line too, and a new agent does not count it.
            node.pmcd.halt()
            dcgm.stop_engine()
            start(node, dcgm, engine)


def test_an_injected_fault_shows_in_health(node, dcgm):
    start(node, dcgm)
    node.wait("gpu.health.state", "gpu1.memory", 0)
    dcgm.inject(1, 395, 1, ahead=60)
    node.wait("gpu.health.state", "gpu1.memory", 2)
    assert "remap" in node.value("gpu.health.message", "gpu1.memory").lower()
    assert node.value("gpu.health.state", "gpu0.memory") == 0


def test_fake_entities_appear_with_their_values(node, dcgm):
    dcgm.start_engine()
    switch = dcgm.create(SWITCH)
    dcgm.set_link(SWITCH, switch, 5, 3)
    start(node, dcgm, extra="fields = [150, 252, 858, 784, 1527]")
    gpu = dcgm.create(GPU)
    instance = dcgm.create(GPU_INSTANCE, GPU, gpu)
    compute = dcgm.create(COMPUTE_INSTANCE, GPU_INSTANCE, instance)
    dcgm.set_link(GPU, gpu, 2, 3)
    node.wait("nvlink.state", f"gpu{gpu}.link2", 3)
    node.wait("nvswitch.port.state", f"nvswitch{switch}.port5", 3)
    [mig] = node.instances("mig.memory.used")
    [part] = node.instances("mig.compute.memory.used")
    assert mig.startswith(f"gpu{gpu}.gi") and part.startswith(f"{mig}.ci")
    port = SWITCH | 5 << 8 | switch << (16 if dcgm.major == 3 else 24)
    for name, where, (entity, field, value, group) in [
        ("mig.memory.used", mig, (instance, 252, 111, GPU_INSTANCE)),
        ("mig.compute.memory.used", part, (compute, 252, 22, COMPUTE_INSTANCE)),
        ("nvlink.errors.replay", f"gpu{gpu}.link2", (gpu, 422, 17, GPU)),
        ("nvswitch.temperature", f"nvswitch{switch}", (switch, 858, 61, SWITCH)),
        ("nvswitch.port.errors.replay", f"nvswitch{switch}.port5", (port, 784, 12, LINK)),
    ]:
        dcgm.inject(entity, field, value, group, ahead=60)
        node.wait(name, where, value)


def test_a_lost_gpu(node, dcgm):
    needs_version_4(dcgm, "the loss of a GPU")
    start(node, dcgm)
    before = node.instances("gpu.available")
    dcgm.call("dcgmRemoveNvmlInjectedGpu", dcgm.handle, UUIDS[1].encode())
    node.wait("gpu.available", "gpu1", 0)
    node.wait("gpu.temperature", "gpu0", 45)
    assert node.value("gpu.temperature", "gpu1") is None
    after = node.instances("gpu.available")
    # The injected NVML has no ring, so busy time is sampled, and a lost GPU has nothing to sample.
    for labels in *before.values(), *after.values():
        labels.pop("busy_time", None)
    assert after == before


def test_a_frozen_and_then_restarted_engine(node, dcgm):
    start(node, dcgm)
    dcgm.engine.send_signal(signal.SIGSTOP)
    node.wait("gpu.temperature", "gpu0", None)
    node.wait_for_reason("stopped answering")
    node.pmcd.tool("lock", "--only", "cpu", "--", "true")
    dcgm.engine.send_signal(signal.SIGCONT)
    node.wait("gpu.temperature", "gpu0", 45)
    dcgm.stop_engine()
    node.pmcd.wait_for_state("gpu", "failed")
    dcgm.start_engine()
    node.wait("gpu.temperature", "gpu0", 45)


def test_no_groups_accumulate_or_outlive_a_killed_agent(node, dcgm):
    dcgm.start_engine()
    without_us = dcgm.groups()
    start(node, dcgm)
    node.settle()
    with_us = dcgm.groups()
    assert with_us > without_us
    for _ in range(5):
        node.pmcd.tool("lock", "--", "true")
    node.pmcd.wait_for_state("gpu", "ok")
    wait_for(lambda: dcgm.groups() == with_us, "as many groups as before")
    os.kill(node.pmcd.agent_pid(), signal.SIGKILL)
    node.pmcd.halt()
    wait_for(lambda: dcgm.groups() == without_us, "the groups to go")
