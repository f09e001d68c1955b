"""XIDs that are reported many times, or that make DCGM give up."""

import time

import pytest

from harness import gpu_faults
from harness.gpu import H100


@pytest.mark.parametrize(
    ("engine", "driver", "major", "has_log", "names_code"),
    [
        ("nvml", "580", 4, False, True),
        ("nvml", "580", 4, False, False),
        ("nvml", "580", 4, True, False),
        ("nvml", "535", 4, True, True),
        ("embedded", "580", 4, False, True),
        ("unix", "580", 4, True, True),
        ("unix", "580", 3, False, True),
    ],
)
def test_each_fatal_xid_counts_once(node, engine, driver, major, has_log, names_code):
    world = node.build(gpus=3, models=[H100], driver=driver, major=major)
    args = ["--sysroot", gpu_faults.sysroot_with_kernel_log(world)] if has_log else []
    node.start(engine, args=args)
    node.wait("gpu.xid.total", "gpu2", 0)
    expected = {}
    for gpu, code in enumerate([79, 120, 119]):
        gpu_faults.fatal_xid(world, gpu, code, channels=2, names_code=names_code)
        expected[f"gpu{gpu}.xid{code}"] = 1
        node.wait("gpu.xid.count", f"gpu{gpu}.xid{code}", 1)
        node.wait("gpu.xid.last", f"gpu{gpu}", code)
        if engine != "nvml":
            # For the report of the second channel.
            time.sleep(1.1)
        if major == 3 and code == 120:
            node.wait("gpu.engine.name", "", "nvml")
            node.wait("gpu.temperature", "gpu0", 45)
    node.settle()
    node.wait("gpu.xid.total", "gpu0", 1)
    assert node.values("gpu.xid.count") == expected


@pytest.mark.parametrize("engine", ["embedded", "nvml"])
@pytest.mark.parametrize("step", [-3600, 3600])
def test_xids_are_counted_across_a_step_of_the_clock(node, engine, step):
    clock = gpu_faults.SteppedClock(node.pmcd.dir)
    node.build(gpus=1).xid(0, 31)
    world = node.start(engine, launcher=clock.launcher)
    world.xid(0, 13)
    node.wait("gpu.xid.total", "gpu0", 1)
    clock.step(step)
    node.settle()
    world.script({"xid.2": f"0 79 {time.time_ns() // 1000 + step * 10**6}"})
    node.wait("gpu.xid.last", "gpu0", 79)
    node.settle()
    assert node.values("gpu.xid.count") == {"gpu0.xid13": 1, "gpu0.xid79": 1}


def test_nvml_stands_in_for_an_engine_that_has_given_up_until_a_new_one_works(node):
    node.build(models=[H100])
    world = node.start("unix")
    ids = node.instances("gpu.power")

    def expect_nvml(connections):
        node.wait("gpu.engine.connections", "", connections)
        node.wait("gpu.engine.name", "", "nvml")
        node.wait("gpu.prof.sm_active", "gpu1", pytest.approx(60))
        assert node.value("source.state", "gpu") == "degraded"
        assert "XID 119" in node.reason() and "lost" not in node.reason()
        assert node.values("gpu.xid.count") == {"gpu0.xid119": 1}
        assert node.instances("gpu.power") == ids

    gpu_faults.fatal_xid(world, 0, 119)
    expect_nvml(connections=2)
    world.stop_engine()
    world.start_engine()
    expect_nvml(connections=4)
    gpu_faults.clear_kernel_log(world)
    world.stop_engine()
    world.start_engine()
    node.pmcd.wait_for_state("gpu", "ok")
    assert node.value("gpu.engine.name") == f"unix:{world.socket}"


def test_without_nvml_the_reason_still_names_the_xid(node):
    world = node.build()
    world.nvml.unlink()
    gpu_faults.fatal_xid(world, 0, 119)
    node.start(states=["degraded"])
    assert "XID 119" in node.reason() and "lost" not in node.reason()


def test_the_only_gpu_being_lost_is_not_taken_for_an_xid_119(node):
    node.build(gpus=1)
    node.start().lose(0)
    node.wait_for_reason("gpu0 is lost")
    assert node.value("gpu.engine.name") == "embedded"


@pytest.mark.parametrize("engine", ["nvml", "unix"])
def test_every_xid_in_the_kernel_log_counts_once(node, engine):
    world = node.build(models=[H100])
    node.start(engine, args=["--sysroot", gpu_faults.sysroot_with_kernel_log(world)])
    node.wait("gpu.xid.total", "gpu1", 0)
    for code in 140, 143, 143:
        gpu_faults.log_xid(world, 0, code)
    gpu_faults.log_xid(world, 1, 94, instance="GPU-I:01 GPU-CI:00")
    gpu_faults.channel_xid(world, 1, 31, channels=3)
    gpu_faults.channel_xid(world, 1, 31)
    gpu_faults.ask_for_reset(world, 0)
    node.wait("gpu.xid.last", "gpu0", 154)
    node.settle()
    once = dict.fromkeys(["gpu0.xid140", "gpu0.xid154", "gpu1.xid94"], 1)
    assert node.values("gpu.xid.count") == once | {"gpu0.xid143": 2, "gpu1.xid31": 2}
    # Lines that fall between two sessions are not lost.
    node.pmcd.write_config(world.config("off"))
    node.pmcd.wait_for_state("gpu", "off")
    gpu_faults.log_xid(world, 0, 110)
    node.pmcd.write_config(world.config(engine))
    node.wait("gpu.xid.count", "gpu0.xid110", 1)


def test_without_the_kernel_log_a_request_for_a_reset_still_counts(node):
    world = node.build(gpus=1, models=[H100])
    node.start("nvml", args=["--sysroot", world.dir / "dev"])
    node.wait("gpu.xid.total", "gpu0", 0)
    gpu_faults.ask_for_reset(world, 0)
    node.wait("gpu.xid.count", "gpu0.xid154", 1)
