"""Busy time on GPUs whose own clocks disagree with the node's, or whose rings are not filled."""

import os

import pytest

from harness import gpu_faults, gpu_loads
from harness.gpu import H100, now
from harness.gpu_loads import SECOND

# Seconds ahead, drift, and a step in mid-load. The drift is a hundred times a poor crystal's.
CLOCKS = [
    *((ahead, 0, 0) for ahead in (-3, -0.5, 0.15, None)),
    *((0, drift, 0) for drift in (0.01, -0.01)),
    *((0, 0, step) for step in (3600, -3)),
    # As on GB10, whose ring also takes no samples while the GPU is idle.
    (None, 0, 0),
]


def seconds(node, name):
    return {key.split(".")[0]: ns / 1e9 for key, ns in node.values(f"gpu.{name}").items()}


@pytest.mark.parametrize(("engine", "interval"), [("nvml", "1s"), ("embedded", "200ms")])
def test_busy_time_and_a_lone_process_are_true_by_any_clock(node, engine, interval):
    world = node.build(gpus=len(CLOCKS), models=[H100])
    gpus = [f"gpu{gpu}" for gpu in range(world.gpus)]
    world.keys[f"ring.{world.gpus - 1}.dry"] = 1
    for gpu, (ahead, drift, _) in enumerate(CLOCKS):
        gpu_loads.idle(world, gpu)
        gpu_loads.set_clock(world, gpu, ahead, drift)
    node.start(engine, interval=interval)
    node.wait("gpu.time.busy", gpus[-1], 0)
    at, loads = gpu_loads.next_window(world, 0) + 2 * SECOND, []
    for gpu, (_, _, step) in enumerate(CLOCKS):
        gpu_loads.step_clock(world, gpu, step, at + 2 * SECOND)
        loads.append(gpu_loads.start(world, gpu, 1, 0.5, 6, at=at, pid=os.getpid()))
    loads[-1].wait()
    node.catch_up()
    for name in "time.busy", "proc.time.busy":
        assert seconds(node, name) == pytest.approx(dict.fromkeys(gpus, 3), rel=0.03), name
    assert "sampled" not in node.pmcd.log() + node.pmcd.pminfo("-l", "hwperf.gpu.time.busy")
    assert node.value("gpu.ring_offset", "gpu0") == pytest.approx(-3, abs=1.5)


def test_a_ring_that_stops_on_a_busy_gpu_is_not_taken_for_idleness(node):
    world = node.build(gpus=1)
    node.start("nvml").script({"ring.0.stopped": now()})
    node.wait_for_reason("busy time is sampled")
    busy, enabled = node.growth("gpu.time.busy", "gpu.enabled")
    assert busy / enabled == pytest.approx(0.75)
    world.script({"ring.0.stopped": None})
    node.wait("source.reason", "gpu", lambda reason: "sampled" not in reason)


def test_with_sampled_busy_time_the_parts_make_the_whole(node):
    world = node.build(gpus=1)
    gpu_faults.fail(world, "nvmlDeviceGetSamples", 3)
    gpu_loads.set_clock(world, 0, ahead=-3)
    world.processes(0, (os.getpid(), 1 << 30, 90))
    node.start("nvml")
    node.wait("gpu.time.busy", "gpu0", lambda busy: busy and busy > 0.5e9)
    names = "time.busy", "proc.time.busy", "time.unattributed"
    served = node.pmcd.fetch(*(f"hwperf.gpu.{name}" for name in names))
    [whole], [own], [rest] = (values.values() for values in served.values())
    # The processes' totals may be published a round before the GPU's.
    assert (own, rest) == (pytest.approx(whole, rel=0.1), 0)


def test_a_gpu_that_enters_mig_mode_is_not_left_sampled(node):
    world = node.build(gpus=1)
    gpu_faults.fail(world, "nvmlDeviceGetSamples", 3)
    node.start("nvml")
    node.wait_for_reason("busy time is sampled")
    world.mig(0, {1: ("3g.40gb", 30)})
    node.wait("source.reason", "gpu", lambda reason: "sampled" not in reason)
