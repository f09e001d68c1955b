"""Engines, and what goes wrong with them. Every engine here is one that the test has started."""

import os
import signal
import time
from pathlib import Path

import pytest

from harness import NOBODY, run, wait_for
from harness.gpu import H100
from harness.kernel import is_running


def children(pid):
    return [int(child) for child in run("pgrep", "-P", pid, check=False).stdout.split()]


def test_blanks_errors_and_old_values_are_no_value(node):
    world = node.start()
    node.wait("gpu.prof.sm_active", "gpu0", pytest.approx(60))
    bad = {
        "temperature": (150, "!-14"),
        "power": (155, "blank"),
        "utilization": (203, "old:75"),
        "prof.sm_active": (1002, "7.5"),
        "memory.used": (252, 0x7FFFFFF2),
        "clock.sm": (100, -1),
        "memory.temperature": (140, 0),
    }
    world.script({f"dcgm.1.0.{field}": value for field, value in bad.values()})
    node.settle()
    for name in [*bad, "time.busy"]:
        assert list(node.values(f"gpu.{name}")) == ["gpu1"], name


def test_a_field_that_the_engine_refuses_costs_only_itself(node):
    node.build().script({"dcgm.rejects.140": 1})
    node.start(extra="fields = [140, 150, 155]", states=["degraded"])
    assert "DCGM_FI_DEV_MEMORY_TEMP_CELSIUS" in node.reason()
    node.wait("gpu.temperature", "gpu0", 45)


def test_a_value_that_fails_whole_reads_costs_only_itself(node):
    node.build().field(0, 53, "")
    world = node.start(extra='fields = ["default", "DCGM_FI_DEV_SERIAL"]')
    node.wait("gpu.info.serial", "gpu1", "1650001")
    assert node.values("gpu.temperature") == {"gpu0": 45, "gpu1": 45}
    world.field(0, 53, "found")
    node.wait("gpu.info.serial", "gpu0", "found")


@pytest.mark.parametrize("engine", ["unix", "nvml"])
def test_a_freeze_leaves_no_values_and_no_other_harm(node, engine):
    world = node.start(engine)
    node.wait("gpu.temperature", "gpu0", 45)
    key = "nvml.frozen" if engine == "nvml" else "dcgm.frozen"
    world.script({key: 600_000})
    node.wait("gpu.temperature", "gpu0", None)
    node.wait_for_reason("stopped answering")
    stood = node.value("gpu.enabled", "gpu0")
    assert stood is not None and node.values("gpu.time.busy") == {}
    time.sleep(0.5)
    world.script({key: None})
    node.wait("gpu.temperature", "gpu0", 45)
    node.pmcd.wait_for_state("gpu", "ok")
    assert node.value("gpu.engine.connections") == 1


def test_a_call_that_times_out_leads_to_a_new_connection(node):
    world = node.start("unix")
    world.freeze(timeout=0.1)
    node.wait_for_reason("did not answer in time")
    world.thaw()
    node.wait("gpu.temperature", "gpu0", 45)
    assert node.value("gpu.engine.connections") > 1


def test_a_frozen_engine_does_not_keep_the_agent_from_ending(node):
    world = node.start("unix")
    agent = node.pmcd.agent_pid()
    world.freeze(timeout=600)
    node.wait("gpu.temperature", "gpu0", None)
    node.pmcd.halt()
    wait_for(lambda: not is_running(agent), "the agent to end")


@pytest.mark.parametrize("major", [3, 4])
def test_a_restarted_engine_is_joined_again(node, major):
    world = node.build(major=major)
    port = world.start_engine(port=0)
    node.start(f"127.0.0.1:{port}")
    world.xid(0, 31)
    node.wait("gpu.xid.total", "gpu0", 1)
    node.wait("gpu.time.busy", "gpu0", lambda busy: busy)
    busy, ids = node.value("gpu.time.busy", "gpu0"), node.instances("gpu.power")
    world.stop_engine()
    node.pmcd.wait_for_state("gpu", "failed")
    assert node.values("gpu.temperature") == node.values("gpu.xid.count") == {}
    world.start_engine(port=port)
    node.wait("gpu.prof.sm_active", "gpu0", pytest.approx(60))
    assert node.value("gpu.time.busy", "gpu0") >= busy
    assert node.value("gpu.xid.total", "gpu0") == 1
    assert node.instances("gpu.power") == ids


def test_reconnecting_backs_off(node):
    node.build().script({"fail.dcgmGetAllDevices": -3})
    began = time.monotonic()
    world = node.start("unix", states=["failed"])
    wait_for(lambda: world.calls().count("disconnect") >= 4, "four attempts")
    assert time.monotonic() - began >= 0.25 + 0.5 + 1


@pytest.mark.parametrize("engine", ["unix", "nvml"])
def test_a_lost_gpu_keeps_its_identity_and_takes_no_other_with_it(node, engine):
    node.build(models=[H100])
    world = node.start(engine)
    node.wait("gpu.temperature", "gpu0", 45)
    before = node.instances("gpu.available")
    world.xid(0, 79)
    world.lose(0)
    node.wait("gpu.available", "gpu0", 0)
    node.wait("gpu.xid.count", "gpu0.xid79", 1)
    node.wait("gpu.prof.sm_active", "gpu1", pytest.approx(60))
    assert node.values("gpu.temperature") == {"gpu1": 45}
    assert (node.value("gpu.count"), node.value("gpu.xid.count", "gpu0.xid79")) == (1, 1)
    assert node.reason().startswith("gpu0 is lost")
    node.wait("gpu.health.overall", "gpu0", 2)
    node.pmcd.write_config(world.config(engine, interval="40ms"))
    node.wait("gpu.engine.connections", "", 2)
    node.settle()
    after = node.instances("gpu.available")
    # A round that falls just as the GPU is lost has no ring to read, and labels its busy time.
    after["gpu0"].pop("busy_time", None)
    assert after == before
    world.lose(0, False)
    node.wait("gpu.temperature", "gpu0", 45)
    node.pmcd.wait_for_state("gpu", "ok")


@pytest.mark.parametrize("engine", ["unix", "nvml"])
@pytest.mark.parametrize(
    "fault", [{"nvml.0.lost": 1}, {"dcgm.1.0.57": "blank", "nvml.0.bus_id": "!999"}]
)
def test_a_gpu_that_never_gave_its_address_is_not_listed(node, engine, fault):
    world = node.build()
    sound = {key: world.keys.get(key) for key in fault}
    world.script(fault)
    node.start(engine, states=["degraded"])
    node.settle()
    assert node.reason().startswith("gpu0 is lost")
    served = node.pmcd.fetch("hwperf.gpu").values()
    assert {name.split(".")[0] for values in served for name in values} == {"", "gpu1"}
    assert list(node.instances("gpu.available")) == ["gpu1"]
    world.script(sound)
    node.wait("gpu.temperature", "gpu0", 45)
    assert node.instances("gpu.available")["gpu0"]["id"] == 0x1800


def test_profiling_that_stops_is_restarted(node):
    # A second GPU could be the first to stall, if the stall began between the readings of the two.
    node.build(gpus=1)
    world = node.start()
    node.wait("gpu.prof.sm_active", "gpu0", pytest.approx(60))
    world.set(0, sm_active=61)
    world.script({"dcgm.stalled": time.time_ns() // 1000})
    wait_for(lambda: "profiling has stalled on gpu0" in node.pmcd.log(), "the log")
    node.pmcd.wait_for_state("gpu", "ok")
    assert node.growth("gpu.prof.enabled")[0] > 0


def test_zero_profiling_on_a_busy_gpu_is_no_value(node):
    world = node.start()
    world.set(0, gr_engine_active=0, sm_active=0)
    world.set(1, gr_engine_active=0, sm_active=0, utilization=0)
    node.wait_for_reason("profiling has stalled")
    node.wait("gpu.prof.sm_active", "gpu1", 0)
    assert node.value("gpu.prof.sm_active", "gpu0") is None
    world.set(0, gr_engine_active=70, sm_active=60)
    node.pmcd.wait_for_state("gpu", "ok")


def test_no_groups_accumulate_or_remain(node):
    world = node.start("unix")
    world.mig(0, {1: ("1g.10gb", 1)})
    node.wait("mig.prof.sm_active", "gpu0.gi1", 1)
    held = world.holding()
    for cut in range(2, 5):
        with node.pmcd.locked("gpu"):
            world.mig(0, {cut: ("1g.10gb", 1)})
        node.wait("mig.prof.sm_active", f"gpu0.gi{cut}", 1)
    assert world.holding() == held
    node.pmcd.write_config('[gpu]\nengine = "off"')
    wait_for(lambda: world.holding() == (0, 0), "the groups to go")
    wait_for(lambda: world.calls()[-1] == "nvmlShutdown", "NVML to be let go")
    assert node.values("gpu.temperature") == {}


def test_a_spawned_engine_is_restarted_and_dies_with_the_agent(node):
    node.start("spawn")
    agent = node.pmcd.agent_pid()
    [first] = children(agent)
    os.kill(first, signal.SIGKILL)
    node.wait("gpu.engine.connections", "", 2)
    node.wait("gpu.temperature", "gpu0", 45)
    [second] = children(agent)
    os.kill(agent, signal.SIGKILL)
    wait_for(lambda: not is_running(second), "the engine to end")


def test_auto_takes_the_best_engine_that_there_is(node):
    world = node.build()
    search = f'search = ["unix:{world.socket}"]'

    def expect(engine):
        node.pmcd.halt()
        node.start("auto", extra=search)
        node.wait("gpu.temperature", "gpu0", 45)
        assert node.value("gpu.engine.name") == engine

    expect("spawn")
    world.start_engine()
    node.wait("gpu.engine.name", "", f"unix:{world.socket}")
    assert children(node.pmcd.agent_pid()) == []
    expect(f"unix:{world.socket}")
    world.stop_engine()
    world.hostengine.unlink()
    expect("embedded")
    world.script({"fail.dcgmStartEmbedded_v2": -7})
    expect("nvml")
    assert "the engine could not start" in node.reason()
    world.dcgm.unlink()
    expect("nvml")


@pytest.mark.parametrize("kind", ["unix", "tcp"])
def test_an_ordinary_users_engine_is_not_joined(root, node, kind):
    world = node.build()
    shared = node.pmcd.dir / "shared"
    shared.mkdir()
    shared.chmod(0o1777)
    world.socket = shared / "socket"
    port = world.start_engine(port=0 if kind == "tcp" else None, user=NOBODY)
    address = f"127.0.0.1:{port}" if kind == "tcp" else f"unix:{world.socket}"
    node.start("auto", extra=f'search = ["{address}"]')
    assert node.value("gpu.engine.name") == "spawn"
    assert "not trusted" in node.reason() and f"uid {NOBODY}" in node.reason()
    assert f"connect {address.removeprefix('unix:')}" not in world.calls()


@pytest.mark.parametrize(
    ("engine", "file"), [("embedded", "dcgm"), ("nvml", "nvml"), ("spawn", "hostengine")]
)
def test_code_that_anyone_can_write_is_not_run(node, engine, file):
    world = node.build()
    getattr(world, file).chmod(0o777)
    node.start(engine, states=["failed"])
    assert "can be written by everyone" in node.reason()
    assert str(getattr(world, file)) not in Path(f"/proc/{node.pmcd.agent_pid()}/maps").read_text()
    assert world.calls() == []


def test_the_library_that_fits_the_engine_is_found_by_name(node):
    world = node.build(major=3)
    world.start_engine()
    config = f'[gpu]\nengine = "unix:{world.socket}"\ninterval = "50ms"'
    node.pmcd.start(config, env={"LD_LIBRARY_PATH": str(world.dir)})
    node.wait("gpu.processes", "gpu0", 0)
    assert node.value("gpu.engine.version") == "3.3.9"


def test_a_library_that_is_newer_than_the_engine_says_so(node):
    node.build().script({"dcgm.engine_version": "3.3.9"})
    node.start("unix", states=["failed"])
    assert "libdcgm 4.6.0 cannot read an engine 3.3.9" in node.reason()


def test_a_missing_library_is_absent(node):
    node.build().dcgm.unlink()
    node.start(states=["absent"])
    assert "libdcgm.so.4 is not installed" in node.reason()
