"""Costly readings follow the clients. The schedule's own cases are in gpu/schedule."""

import ctypes
import itertools
import os
import time

import pytest
from cpmapi import PM_TYPE_U64
from pcp import pmapi

from harness import gpu_calls, wait_for
from harness.gpu import H100


def test_with_no_client_the_costly_calls_are_rare_and_a_lone_fetch_has_values(node):
    world = node.build(gpus=1, models=[H100])
    node.start("nvml", interval="100ms")
    began, before = time.monotonic(), gpu_calls.counts(world)
    world.set(0, celsius=61)
    wait_for(lambda: (gpu_calls.counts(world) - before)["nvmlDeviceGetPowerUsage"] > 40, "rounds")
    calls, seconds = gpu_calls.counts(world) - before, time.monotonic() - began
    assert 0 < calls["nvmlGpmSampleGet"] <= 3 + seconds / 1.2
    assert calls["nvmlDeviceGetFieldValues"] <= 3 + seconds / 1.2
    assert calls["nvmlDeviceGetUtilizationRates"] <= calls["nvmlDeviceGetPowerUsage"] + 1
    served = node.pmcd.fetch("hwperf.gpu")
    assert served["hwperf.gpu.temperature"] == {"gpu0": 61}
    for name in "energy", "time.busy", "throttle.time.power", "prof.sm_active", "processes":
        assert served[f"hwperf.gpu.{name}"], name


def test_a_regular_client_is_read_ahead_of_and_gets_no_false_rate(node):
    world = node.build(gpus=1, models=[H100])
    # Energy is then a clock, which shows when it was read.
    world.formula(0, "energy_joules", "0+{}@0", 1)
    node.start("nvml", interval="500ms")
    context = pmapi.pmContext(target=node.pmcd.host)
    metric = context.pmLookupName("hwperf.gpu.energy")

    def age():
        """None if there is no value."""
        result, now = context.pmFetch(metric), time.monotonic()
        if result.contents.get_numval(0) < 1:
            return None
        value = result.contents.get_valfmt(0), result.contents.get_vlist(0, 0)
        return now - context.pmExtractValue(*value, PM_TYPE_U64, PM_TYPE_U64).ull / 1000

    time.sleep(4)
    assert age() > 2
    time.sleep(1.3)
    assert age() is None

    def is_read_ahead():
        time.sleep(1.3)
        seconds = age()
        # A reading that was taken only in answer to the previous fetch would be 1.3 s old.
        return seconds is not None and seconds < 0.65

    wait_for(is_read_ahead, "a reading from just before the fetch")


def test_a_new_process_is_found_by_its_memory_between_rounds(node):
    world = node.build(gpus=1)
    node.start("nvml", interval="1s")
    node.wait("gpu.temperature", "gpu0", 45)
    time.sleep(1.5)
    world.processes(0, (os.getpid(), 1 << 30, 75))
    world.set(0, used_mib=5000)
    node.wait("gpu.memory.used", "gpu0", 5000)
    # Neither this nor the fetch of a gauge calls for a round.
    wait_for(lambda: node.instances("gpu.proc.memory.used"), "the process", timeout=8)


@pytest.mark.parametrize("engine", ["nvml", "embedded"])
def test_a_total_and_its_time_move_together_in_every_fetch(node, engine):
    node.build(gpus=1, models=[H100])
    node.start(engine, interval="20ms")
    node.wait("gpu.prof.time.sm_active", "gpu0", lambda active: active)
    names = "enabled", "prof.enabled", "time.busy", "prof.time.sm_active"
    context = pmapi.pmContext(target=node.pmcd.host)
    times, totals = (
        context.pmLookupName([f"hwperf.gpu.{name}" for name in half])
        for half in (names[:2], names[2:])
    )
    # These draw the fetch out, so that rounds are published in the middle of it.
    between = [*context.pmLookupName("hwperf.gpu.temperature")] * 1000
    metrics = (ctypes.c_uint * 1004)(*times, *between, *totals)
    rows = []
    for pause in [0, 0.01, 0.02, 0.04] * 25:
        time.sleep(pause)
        result = context.pmFetch(metrics)
        rows.append([result.contents.get_vlist(n, 0) for n in (0, 1, 1002, 1003)])
        kind = result.contents.get_valfmt(0)
        rows[-1] = [context.pmExtractValue(kind, v, PM_TYPE_U64, PM_TYPE_U64).ull for v in rows[-1]]
        context.pmFreeResult(result)
    for before, after in itertools.pairwise(rows):
        enabled, profiled, busy, active = (b - a for a, b in zip(before, after, strict=True))
        assert (busy, active) == pytest.approx((0.75 * enabled, 0.6 * profiled), rel=0.01)
    assert rows[-1][0] > rows[0][0]
