"""GPUs that are not read, and yet are not lost."""

import json
import time

import pytest

from harness import TOOL, gpu_calls, gpu_faults, run, wait_for
from harness.gpu_build import DRIVERS


def expect_no_alarm(node, remark):
    node.wait_for_reason(remark)
    node.settle()
    assert node.value("source.state", "gpu") == "ok"
    assert 0 not in node.values("gpu.available").values()
    assert not any(node.values("gpu.health.overall").values())


@pytest.mark.parametrize("engine", ["embedded", "nvml"])
def test_a_gpu_outside_the_device_cgroup(node, engine):
    gpu_faults.deny(node.build(), 0)
    node.start(engine)
    expect_no_alarm(node, "gpu0 may not be opened")
    assert node.values("gpu.temperature") == {"gpu1": 45}


def test_a_pause_for_a_diagnostic(node):
    world = node.start("unix")
    gpu_faults.disable(world)
    expect_no_alarm(node, "gpu1 is paused")
    assert node.values("gpu.temperature") == {}
    gpu_faults.disable(world, False)
    node.wait("gpu.time.busy", "gpu1", lambda busy: busy)
    assert node.value("gpu.engine.connections") == 1


def test_the_driver_can_be_upgraded_while_the_engine_is_detached(node):
    node.build(driver="575")
    world = node.start("unix")
    for driver in "580", "newest":
        gpu_faults.detach(world)
        expect_no_alarm(node, "gpu0 has been detached")
        wait_for(lambda: not world.is_held_open(0), "the device to be let go")
        world.install_driver(driver)
        gpu_faults.detach(world, False)
        node.wait("gpu.processes", "gpu0", 0)
        assert node.value("gpu.system.driver_version") == DRIVERS[driver].version


@pytest.mark.parametrize("engine", ["nvml", "spawn", "embedded"])
def test_switching_the_source_off_lets_go_of_the_devices(node, engine):
    world = node.start(engine)
    assert world.is_held_open(0)
    node.pmcd.write_config('[gpu]\nengine = "off"')
    wait_for(lambda: not world.is_held_open(0), "the device to be let go")


def test_a_laptops_gpu_is_not_woken_and_is_left_to_suspend(node):
    world, root = node.build(gpus=1), node.pmcd.dir / "root"
    world.set(0, utilization=0, encoder=0, decoder=0)
    world.script({"nvml.0.utilization": "0 0", "dcgm.1.0.204": 0})
    with gpu_faults.Laptop(world, 0, root, suspends_after=1) as laptop:
        node.start("nvml", args=["--sysroot", root])
        assert "so that it can suspend" in node.reason()
        time.sleep(0.5)
        assert not gpu_calls.counts(world) and node.values("gpu.temperature") == {}

        world.set(0, utilization=80)
        laptop.is_in_use = True
        node.wait("gpu.enabled", "gpu0", lambda enabled: enabled and enabled > 1e9)
        world.script({"nvml.0.utilization": "0 0", "steady.0.0": "0 0", "steady.0.2": "0 0"})
        laptop.is_in_use = False
        wait_for(laptop.is_suspended, "it to suspend")
        node.pmcd.fetch("hwperf.gpu")
        time.sleep(0.5)
        assert laptop.is_suspended() and laptop.wakes == 0


THOR, CARD = "0000:01:00.0", "0005:01:00.0"


def describe(root, bound, is_thor):
    (root / "proc/driver/nvidia/gpus").mkdir(parents=True)
    for address in bound:
        (root / "proc/driver/nvidia/gpus" / address).mkdir()
    if is_thor:
        clock = f"devices/platform/pcie/{THOR}/gpu-gpc-0/devfreq/gpu-gpc-0"
        (root / "sys" / clock).mkdir(parents=True)
        (root / "sys/class/devfreq").mkdir(parents=True)
        (root / "sys/class/devfreq/gpu-gpc-0").symlink_to(f"../../{clock}")


@pytest.mark.parametrize(
    ("bound", "is_thor", "cause"),
    [
        ([], False, "no GPU is bound"),
        ([THOR], True, "the Jetson's own"),
        ([THOR, CARD], True, None),
        ([CARD], False, None),
    ],
)
def test_only_a_discrete_gpu_that_is_bound_starts_the_source(tmp_path, bound, is_thor, cause):
    describe(tmp_path, bound, is_thor)
    (config := tmp_path / "hwperf.toml").write_text('[gpu]\nengine = "nvml"')
    done = run(TOOL, "check", "--json", "--sysroot", tmp_path, "-c", config)
    reasons = "".join(json.loads(done.stdout)["gpu"]["reasons"])
    assert cause in reasons if cause else "GPU" not in reasons


def test_beside_a_card_thors_own_gpu_is_left_to_the_jetson_source(node):
    world, root = node.build(), node.pmcd.dir / "root"
    world.script({"nvml.0.bus_id": f"0000{THOR}", "nvml.1.bus_id": f"0000{CARD}"})
    describe(root, [THOR, CARD], is_thor=True)
    node.start("nvml", args=["--sysroot", root])
    expect_no_alarm(node, "gpu0 is the Jetson's own")
    assert node.values("gpu.temperature") == {"gpu1": 45}


def test_a_gpu_that_has_been_unbound_is_not_lost(node):
    world, root = node.build(), node.pmcd.dir / "root"
    describe(root, ["0000:18:00.0", "0000:19:00.0"], is_thor=False)
    (root / "sys/bus/pci/devices/0000:18:00.0").mkdir(parents=True)
    node.start("unix", args=["--sysroot", root])
    (root / "proc/driver/nvidia/gpus/0000:18:00.0").rmdir()
    world.lose(0)
    expect_no_alarm(node, "gpu0 is not bound")


@pytest.mark.parametrize("engine", ["embedded", "nvml"])
def test_a_gpu_that_broke_before_the_agent_started_is_unavailable(node, engine):
    world, root = node.build(), node.pmcd.dir / "root"
    describe(root, ["0000:19:00.0", "0000:18:00.0"], is_thor=False)
    world.lose(0)
    node.start(engine, states=["degraded"], args=["--sysroot", root])
    node.wait("gpu.available", "gpu0", 0)
    assert node.instances("gpu.available")["gpu0"]["id"] == 0x1800
    world.lose(0, False)
    node.wait("gpu.temperature", "gpu0", 45)
