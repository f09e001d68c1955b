"""Busy time, against simulated loads whose true size is known."""

import os
import time
from contextlib import nullcontext

import pytest

from harness import gpu_calls, gpu_faults, gpu_loads, wait_for
from harness.gpu import H100, MIB
from harness.gpu_loads import SECOND

ENGINES = ["nvml", "embedded"]
# Seconds: a period, and the busy time in it.
BEATS = [(0.02, 0.006), (1, 0.5), (2, 0.3)]
LOADS = [(period, busy, period * n / 7) for period, busy in BEATS for n in range(7)]
SETUPS = [(engine, interval, False) for engine in ENGINES for interval in ("100ms", "1s", "10s")]


@pytest.mark.parametrize(("engine", "interval", "is_locked"), [*SETUPS, ("nvml", "500ms", True)])
def test_busy_time_is_true_at_every_period_and_phase(node, engine, interval, is_locked):
    world = node.build(gpus=len(LOADS), models=[H100])
    for gpu in range(world.gpus):
        gpu_loads.idle(world, gpu)
    node.start(engine, 'fields = ["hwperf.gpu.time.busy"]', interval=interval)
    node.wait("gpu.time.busy", f"gpu{world.gpus - 1}", 0)
    with node.pmcd.locked("gpu") if is_locked else nullcontext():
        at = gpu_loads.next_window(world, 0) + 2 * SECOND
        loads = [
            gpu_loads.start(world, gpu, period, busy, 8, at=at, phase=phase)
            for gpu, (period, busy, phase) in enumerate(LOADS)
        ]
        loads[-1].wait()
        node.catch_up()
        served = node.values("gpu.time.busy")
    measured = [served[f"gpu{gpu}"] / 1e9 for gpu in range(world.gpus)]
    assert measured == pytest.approx([load.busy_seconds() for load in loads], rel=0.03)


def start_idle(node, engine, gpus=1, interval="200ms", **options):
    world = node.build(gpus=gpus, models=[H100])
    for gpu in range(gpus):
        gpu_loads.idle(world, gpu)
    node.start(engine, interval=interval, **options)
    node.wait("gpu.prof.time.sm_active", f"gpu{gpus - 1}", 0)
    return world


@pytest.mark.parametrize("engine", ENGINES)
def test_a_lone_process_has_the_busy_time_and_those_that_share_a_gpu_have_none(node, engine):
    world, pid, other = start_idle(node, engine, gpus=3), os.getpid(), os.getppid()
    at = gpu_loads.next_window(world, 0) + SECOND
    alone = gpu_loads.start(world, 0, 1, 0.5, 3, at=at, pid=pid)
    gpu_loads.start(world, 1, 0.02, 0.004, 3, at=at, pid=pid)
    gpu_loads.start(world, 1, 0.02, 0.01, 3, at=at, phase=0.004, pid=other)
    gpu_loads.start(world, 2, 0.02, 0.004, 3, at=at, pid=pid)
    gpu_loads.start(world, 2, 0.02, 0.01, 3, at=at, phase=0.004, pid=other, listed=False)
    node.wait("gpu.processes", "gpu2", 1)
    alone.wait()
    node.catch_up()

    def seconds(name):
        return {key.split(".")[0]: ns / 1e9 for key, ns in node.values(f"gpu.{name}").items()}

    expected = {"gpu0": 0, "gpu1": 2.1, "gpu2": 2.1}
    assert seconds("time.unattributed") == pytest.approx(expected, abs=0.06)
    # The process on gpu2 has a value again after the first span without the other's samples.
    wait_for(lambda: "gpu2" in seconds("proc.time.busy"), "an idle span on gpu2")
    # However late the rounds were, the lone process has just what its GPU has.
    whole = seconds("time.busy")["gpu0"]
    assert seconds("proc.time.busy") == pytest.approx({"gpu0": whole, "gpu2": 0}, abs=0.002)
    assert whole == pytest.approx(alone.busy_seconds(), rel=0.03)
    assert "gpu1" not in seconds("proc.utilization")
    assert seconds("time.memory")["gpu0"] == pytest.approx(0.2 * 1.5, rel=0.05)


def test_a_process_has_no_load_if_the_driver_never_gives_one(node):
    node.build().processes(0, (os.getpid(), MIB, 0))
    node.start("nvml")
    node.wait("gpu.time.unattributed", "gpu0", lambda time: time)
    assert list(node.values("gpu.proc.memory.used").values()) == [MIB]
    assert node.values("gpu.proc.utilization") == node.values("gpu.proc.time.busy") == {}


@pytest.mark.parametrize("engine", ENGINES)
def test_energy_and_the_coders_are_of_the_same_time_as_enabled(node, engine):
    node.build(gpus=1).grow(0, energy_joules=300)
    node.start(engine, interval="100ms")
    names = "gpu.enabled", "gpu.energy", "gpu.time.encoder", "gpu.time.decoder"

    def has_true_watts():
        enabled, millijoules, encoder, decoder = node.growth(*names)
        assert (encoder / enabled, decoder / enabled) == pytest.approx((0.05, 0.06), abs=0.006)
        return 1e6 * millijoules / enabled == pytest.approx(300, rel=0.15)

    # A round that is held up between its calls spoils one span. Energy from the engine's cache,
    # which is renewed every 3 s, would spoil every one.
    wait_for(has_true_watts, "a span of ten rounds with the true power")


@pytest.mark.parametrize("engine", ENGINES)
def test_without_the_ring_samples_do_not_lock_on_to_a_beat_and_say_what_they_are(node, engine):
    world = node.build(gpus=2)
    for gpu in range(2):
        gpu_loads.start(world, gpu, 0.4, 0.2)
    if engine == "nvml":
        gpu_faults.fail(world, "nvmlDeviceGetSamples", 3)
    else:
        world.nvml.unlink()
    node.start(engine, interval="400ms")
    node.wait_until_measured(10)
    totals = node.pmcd.fetch("hwperf.gpu.time.busy", "hwperf.gpu.enabled").values()
    # A fixed beat would give 0 or 1. These are five standard deviations.
    busy, enabled = ([values[gpu] for gpu in ("gpu0", "gpu1")] for values in totals)
    assert [b / e for b, e in zip(busy, enabled, strict=True)] == pytest.approx([0.5] * 2, abs=0.42)
    assert node.instances("gpu.time.busy")["gpu0"]["busy_time"] == "sampled"
    assert "busy time is sampled" in node.reason()
    assert "sampled" in node.pmcd.pminfo("-T", "hwperf.gpu.time.busy")


@pytest.mark.parametrize("step", [-3600, 20])
def test_a_step_of_the_clock_changes_no_total(node, step):
    clock = gpu_faults.SteppedClock(node.pmcd.dir)
    world = start_idle(node, "nvml", launcher=clock.launcher)
    load = gpu_loads.start(world, 0, 1, 1, 2, phase=0.4)
    time.sleep(1.2)
    clock.step(step)
    load.wait()
    node.catch_up()
    for name in "time.busy", "prof.time.sm_active":
        assert node.value(f"gpu.{name}", "gpu0") / 1e9 == pytest.approx(2, rel=0.05), name
    assert "busy_time" not in node.instances("gpu.time.busy")["gpu0"]


@pytest.mark.parametrize("engine", ENGINES)
def test_gpm_samples_are_never_too_close(node, engine):
    world = node.build(gpus=1, models=[H100])
    node.start(engine, interval="10ms")
    node.wait("gpu.prof.enabled", "gpu0", lambda enabled: enabled > 0.5e9)
    totals = node.pmcd.fetch("hwperf.gpu.prof.time.sm_active", "hwperf.gpu.prof.enabled")
    active, profiled = (values["gpu0"] for values in totals.values())
    assert active / profiled == pytest.approx(0.6, abs=0.01)
    assert not [call for call in world.calls() if "us apart" in call]


def test_profiling_counts_until_the_lock(node):
    world = start_idle(node, "nvml", interval="1s")
    load = gpu_loads.start(world, 0, 1, 1, 0.5, phase=0.4)
    load.wait()
    with node.pmcd.locked("gpu"):
        samples = gpu_calls.counts(world)["nvmlGpmSampleGet"]
        node.settle(1)
        assert gpu_calls.counts(world)["nvmlGpmSampleGet"] == samples
    node.wait("gpu.prof.time.sm_active", "gpu0", pytest.approx(0.5e9, rel=0.05))


def test_copies_are_not_taken_for_stalled_profiling(node):
    world = start_idle(node, "embedded")
    world.set(0, pcie_tx_mib=50_000)
    gpu_loads.start(world, 0, copies=True)
    node.wait("gpu.prof.pcie_tx", "gpu0", 50_000 * MIB)
    node.wait("gpu.utilization", "gpu0", lambda percent: percent >= 99)
    node.settle()
    assert node.value("gpu.prof.sm_active", "gpu0") == 0
