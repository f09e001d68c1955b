"""Which engine `auto` takes. It only ever looks for the one that the test starts."""

import json

import pytest

from harness import gpu_faults, run, wait_for
from harness.gpu import A100, GEFORCE, H100


def children(node):
    return run("pgrep", "-P", node.pmcd.agent_pid(), check=False).stdout.split()


def start(node, extra="", **options):
    return node.start("auto", f'search = ["unix:{node.world.socket}"]\n{extra}', **options)


def checked(node, *options):
    done = node.pmcd.tool("check", "--json", "-c", node.pmcd.config, *options)
    return json.loads(done.stdout)["gpu"]


@pytest.mark.parametrize(
    ("models", "extra", "has_switches", "engine", "why"),
    [
        ([H100], "", False, "nvml", "NVML gives all"),
        ([GEFORCE], "", False, "nvml", "NVML gives all"),
        ([A100], "fields = [150, 203]", True, "nvml", "NVML gives all"),
        ([H100], 'fields = ["default", "DCGM_FI_DEV_VIDEO_CLOCK"]', False, "nvml", "NVML gives"),
        ([H100, A100], "", False, "spawn", f"profiling on {A100}"),
        ([H100], "", True, "spawn", "NVSwitches"),
        ([H100], 'fields = ["default", "hwperf.nvlink.tx_wait"]', False, "spawn", "NVML lacks"),
        ([H100], "health = true", False, "spawn", "health = true"),
    ],
)
def test_an_engine_is_started_only_for_what_needs_one(
    node, models, extra, has_switches, engine, why
):
    node.build(models=models)
    root = node.pmcd.dir / "root"
    switches = root / "proc/driver/nvidia-nvswitch/devices"
    (switches / "0000:05:00.0" if has_switches else switches).mkdir(parents=True)
    start(node, extra, args=["--sysroot", root], states=["ok", "degraded"])
    node.wait("gpu.health.overall", "gpu0", 0)
    assert (node.value("gpu.engine.name"), len(children(node))) == (engine, engine == "spawn")
    said = checked(node, "--sysroot", root)
    assert said["engine"] == engine and why in said["why"]


def test_an_engine_that_starts_later_is_joined_and_stopping_it_frees_the_gpus(node):
    world = node.build(models=[H100])
    start(node, interval="10ms")
    assert node.value("gpu.engine.name") == "nvml"
    world.start_engine()
    node.wait("gpu.engine.name", "", f"unix:{world.socket}")
    assert "joined" in checked(node)["why"]
    world.stop_engine()
    node.wait_for_reason("the GPUs are left free for 6s")
    assert not world.is_held_open(0) and not children(node)
    # The engine does not come back.
    node.wait("gpu.engine.name", "", "nvml")


def test_stopping_an_engine_that_has_given_up_frees_the_gpus_too(node):
    world = node.build(models=[H100])
    world.start_engine()
    start(node)
    gpu_faults.fatal_xid(world, 0, 119)
    node.wait("gpu.engine.name", "", "nvml")
    world.stop_engine()
    node.wait_for_reason("the GPUs are left free")
    wait_for(lambda: not world.is_held_open(0), "the device to be let go")
    gpu_faults.clear_kernel_log(world)
    world.start_engine()
    node.wait("gpu.engine.name", "", f"unix:{world.socket}")
