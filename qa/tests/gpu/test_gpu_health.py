"""GPUs that the driver still lists, but that are broken or give only some readings."""

import pytest

from harness import gpu_details, gpu_faults
from harness.gpu import H100
from harness.gpu_faults import RESET_REQUIRED, UNKNOWN

FAULTS = [(RESET_REQUIRED, "gpu0 needs a reset"), (UNKNOWN, "gpu0 has stopped answering")]


@pytest.mark.parametrize(("error", "reason"), FAULTS)
@pytest.mark.parametrize(("engine", "is_from_start"), [("nvml", 0), ("nvml", 1), ("unix", 0)])
def test_a_gpu_that_gives_no_readings_is_unavailable(node, engine, is_from_start, error, reason):
    world = node.build(models=[H100])
    gpu_faults.break_firmware(world, 0, error if is_from_start else None)
    node.start(engine, states=["ok", "degraded"])
    node.wait("gpu.temperature", "gpu1", 45)
    gpu_faults.break_firmware(world, 0, error)
    node.wait("gpu.available", "gpu0", 0)
    node.wait("gpu.health.overall", "gpu0", 2)
    node.wait_for_reason(reason)
    assert (node.value("source.state", "gpu"), node.value("gpu.count")) == ("degraded", 1)
    assert node.values("gpu.memory.used") == {"gpu1": 2048}
    assert node.value("gpu.health.overall", "gpu1") == 0
    assert node.growth("gpu.enabled") == [0]
    gpu_faults.break_firmware(world, 0, None)
    node.wait("gpu.available", "gpu0", 1)
    node.wait("gpu.health.overall", "gpu0", 0)
    node.wait("gpu.time.busy", "gpu0", lambda busy: busy)
    node.pmcd.wait_for_state("gpu", "ok")


def test_nvml_judges_health_whichever_fields_are_selected(node):
    world = node.build(gpus=9, models=[H100])
    world.links(True, True)
    world.script({f"nvml.8.link_state.{link}": 0 for link in range(2)})
    node.start("nvml", 'fields = ["hwperf.gpu.power", "hwperf.gpu.xid.last"]', interval="20ms")
    gpus = [f"gpu{gpu}" for gpu in range(world.gpus)]
    node.wait("gpu.health.overall", "gpu8", 0)
    assert node.values("gpu.health.overall") == dict.fromkeys(gpus, 0)
    world.set(0, remap_failed=1)
    world.set(1, recovery_action=2)
    world.set(2, ecc_dbe=1)
    world.script({"nvml.3.link_state.1": 0})
    world.xid(4, 48)
    world.set(5, remap_pending=1)
    world.grow(6, thermal_throttle_seconds=0.5)
    # A program's own fault, the power limit, and links that were never up are not the GPU's faults.
    world.xid(7, 31)
    world.grow(7, power_throttle_seconds=1)
    expected = dict(zip(gpus, [2, 2, 2, 2, 2, 1, 1, 0, 0], strict=True))
    for gpu, state in expected.items():
        node.wait("gpu.health.overall", gpu, state)
    node.wait("gpu.skipped", "", lambda text: "gpu0 has failed to remap a memory row" in text)
    assert node.values("gpu.remap.failed") == node.values("gpu.health.state") == {}
    node.pmcd.write_config(world.config("nvml", extra="health = false"))
    node.wait("gpu.remap.failed", "gpu0", 1)
    assert node.values("gpu.health.overall") == {}


@pytest.mark.parametrize("engine", ["nvml", "embedded"])
@pytest.mark.parametrize("fields", ['"default"', '"hwperf.gpu.energy"'])
def test_watts_need_no_utilisation(node, engine, fields):
    world = node.build(gpus=1, models=[H100])
    world.grow(0, energy_joules=300)
    if fields == '"default"':
        world.mig(0, {1: ("3g.40gb", 30)})
    node.start(engine, f"fields = [{fields}]")
    names = "hwperf.gpu.energy", "hwperf.gpu.enabled"
    node.wait("gpu.enabled", "gpu0", lambda enabled: enabled)
    before = node.pmcd.fetch(*names)
    node.wait_until_measured(before[names[1]]["gpu0"] / 1e9 + 2)
    after = node.pmcd.fetch(*names)
    millijoules, enabled = (after[name]["gpu0"] - before[name]["gpu0"] for name in names)
    assert 1e6 * millijoules / enabled == pytest.approx(300, rel=0.15)
    assert node.values("gpu.time.busy") == {}


def test_a_gauge_that_was_not_supported_is_asked_for_again(node):
    world = node.build(gpus=1)
    gpu_details.fill_in(world, 0)
    world.mig(0, {})
    node.start("nvml", interval="20ms")
    node.wait("gpu.unsupported", "gpu0", lambda names: names and "utilization" in names.split())
    world.keys["nvml.0.mig_mode"] = "0 0"
    world.set(0, utilization=40)
    node.wait("gpu.utilization", "gpu0", 40)
