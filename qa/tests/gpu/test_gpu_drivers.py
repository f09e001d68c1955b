"""Releases of the driver and of DCGM whose structures, ids or calls differ."""

import os

import pytest

from harness import gpu_details, gpu_faults
from harness.gpu import H100, MIB
from harness.gpu_build import DRIVERS

TIMES = {"sw_thermal": 11, "hw_thermal": 12, "hw_power_brake": 13}
ALL = 'fields = ["all"]'


def detailed(node, gpus=1, **options):
    world = node.build(gpus=gpus, models=[H100], **options)
    gpu_details.fill_in(world, 0)
    return world


@pytest.mark.parametrize("driver", DRIVERS)
def test_every_driver_gives_memory_processes_and_the_fields_that_it_has(node, driver):
    world, branch = detailed(node, driver=driver), int(DRIVERS[driver].version[:3])
    gpu_details.smoothing(world, 0)
    gpu_details.licences(world, 0, (2, True), (4, False), (1, True))
    world.processes(0, (os.getpid(), 3 * MIB, 0), (os.getppid(), 5 * MIB, 0))
    node.start("nvml", ALL)
    served = {name: list(values.values()) for name, values in node.pmcd.fetch("hwperf.gpu").items()}
    # The first version counts the reserved memory as used.
    assert served["hwperf.gpu.memory.used"] == [1024 + 512 * (branch < 510)]
    assert served["hwperf.gpu.memory.reserved"] == [512] * (branch >= 510)
    assert sorted(served["hwperf.gpu.proc.memory.used"]) == [3 * MIB, 5 * MIB]
    assert served["hwperf.gpu.info.vgpu_licensed"] == [1]
    for name, seconds in TIMES.items():
        assert served[f"hwperf.gpu.throttle.time.{name}"] == [seconds * 10**9] * (branch >= 575)
    for name, value in {"enabled": 1, "ceiling": 1_200_000, "override.hysteresis": 200}.items():
        assert served[f"hwperf.gpu.smoothing.{name}"] == [value] * (branch >= 570), name
    assert served["hwperf.gpu.memory.unrepairable"] == [0] * (driver in ("580", "newest"))


@pytest.mark.parametrize("has_nvml", [True, False])
def test_what_dcgm_would_misread_comes_from_nvml_or_not_at_all(node, has_nvml):
    world = detailed(node, driver="newest")
    world.script({"dcgm.version": "4.4.2"})
    gpu_details.smoothing(world, 0, misread_by_dcgm=True)
    world.links(True, True)
    gpu_details.link_replays(world, 0, 1, 20)
    if not has_nvml:
        world.nvml.unlink()
    node.start(extra='fields = ["default", "hwperf.gpu.nvlink.datalink.replay"]')
    assert node.value("gpu.throttle.time.hw_thermal", "gpu0") == (12e9 if has_nvml else None)
    assert node.value("gpu.nvlink.datalink.replay", "gpu0") == (21 if has_nvml else None)
    assert ("DCGM may misread" in node.value("gpu.skipped")) != has_nvml


def test_calls_that_are_withdrawn_have_successors(node):
    world = detailed(node)
    world.set(0, throttle_reasons=4)
    gpu_faults.withdraw_deprecated_calls(world)
    gpu_faults.fail(world, "nvmlDeviceGetTemperatureThreshold", 3)
    node.start("nvml", ALL)
    # The thresholds are those that an H100 gave by the older call.
    expected = {"temperature": 45, "throttle.reasons": 4, "clock.application.memory": 2619}
    expected |= {"thermal.slowdown": 89, "thermal.shutdown": 95, "thermal.gpu_max": 87}
    assert {name: node.value(f"gpu.{name}", "gpu0") for name in expected} == expected


def test_what_is_forbidden_is_named(node):
    world = node.build()
    for call in "MemoryInfo_v2", "ComputeRunningProcesses_v2":
        gpu_faults.fail(world, f"nvmlDeviceGet{call}", gpu_faults.NO_PERMISSION, gpu=1)
    node.start("nvml")
    node.wait_for_reason("no permission to read DCGM_FI_DEV_FB_TOTAL")
    assert "no processes: " in node.reason()
    assert node.values("gpu.processes") == {"gpu0": 0}


@pytest.mark.parametrize("engine", ["embedded", "nvml"])
def test_nvlink_5_errors_and_the_links_of_a_mig_gpu(node, engine):
    world = node.build(models=[H100])
    world.links(True, False)
    world.mig(1, {1: ("1g.10gb", 1)})
    gpu_details.link5_errors(world, 0, 3, 40)
    node.start(engine)
    node.wait("gpu.policy.nvlink", "gpu0", 0)
    assert list(node.values("nvlink.state").values()).count(1) == 2
    assert node.value("nvlink.state", "gpu0.link1") == 2
    gpu_details.link5_errors(world, 0, 3, 41)
    node.wait("gpu.nvlink.port.rx_errors", "gpu0", 44)
    assert node.value("gpu.policy.nvlink", "gpu0") == 1


def test_gpm_has_the_links_from_18_on(node):
    world = node.build(gpus=1, models=[H100], driver="newest")
    world.links(*[True] * 36)
    for link in 17, 18, 35:
        gpu_details.link_traffic(world, 0, link, tx_mib=link, rx_mib=100 + link)
    node.start("nvml", 'fields = ["hwperf.nvlink.prof.tx", "hwperf.nvlink.prof.rx"]')
    node.wait("nvlink.prof.tx", "gpu0.link35", 35 * MIB)
    assert node.values("nvlink.prof.rx") == {f"gpu0.link{n}": (100 + n) * MIB for n in (17, 18, 35)}


def test_a_later_dcgm_with_larger_structures_costs_only_those(node):
    world = node.build()
    world.links(True)
    gpu_faults.later_dcgm(world)
    node.start()
    agent = node.pmcd.agent_pid()
    node.settle(30)
    assert node.values("gpu.temperature") == {"gpu0": 45, "gpu1": 45}
    for what, name in ("links", "nvlink.state"), ("topology", "gpu.topology.path"):
        assert node.values(name) == {} and f"no {what}: " in node.reason()
    assert node.values("gpu.health.overall") == {} and "no health: " in node.reason()
    assert node.pmcd.agent_pid() == agent


def test_running_at_the_power_limit_is_healthy(node):
    node.build().script({"incident.0": "1 0 256 10 12 Detected clocks event due to power"})
    node.start()
    node.wait("gpu.health.state", "gpu0.power", 1)
    assert node.value("gpu.health.overall", "gpu0") == 0
