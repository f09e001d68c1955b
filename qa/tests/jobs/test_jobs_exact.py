"""A job's own counters must falsify neither the node's counts nor the job's."""

import os
import threading
import time
from contextlib import suppress

import pytest

from harness import cgroups, wait_for
from harness.pmu import HARDWARE, RAW, SimulatedNode

EXACT = "exact = true"
FRESH = '[gpu]\nengine = "off"\n[perf]\nmin_interval = "0s"\n'
CPU = max(os.sched_getaffinity(0))


def node_with_cgroups(pmcd, tree):
    node = SimulatedNode(pmcd, tree)
    if CPU not in node.online():
        pytest.skip("this process may run on none of the simulated CPUs")
    for path in (cgroups.MOUNTS, "/proc/self"):
        link = node.root / str(path).removeprefix("/")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    # The watchdog.
    node.pin(1)
    node.rule(HARDWARE, 9, fixed_only=True)
    return node


def start_job(pmcd, batch, name):
    batch.add(name, CPU)
    batch.run(name)
    wait_for(lambda: pmcd.value("hwperf.job.cpu.ref_cycles", name), "the job's count")


@pytest.mark.parametrize("tree", ["intel-spr-2s", "amd-zen4-2s"])
def test_a_job_counts_what_fits_beside_the_node_and_gets_the_rest_by_cpuset(pmcd, batch, tree):
    node = node_with_cgroups(pmcd, tree)
    node.rule(RAW, 0x1F03, rate=7e9, cost=2)
    node.rule(RAW, 0x03C7, rate=7e9)
    node.start(FRESH + batch.config(EXACT))
    start_job(pmcd, batch, "job_a")
    assert node.kernel.overbooked == 0

    def flops():
        job = pmcd.fetch("hwperf.job.cpu.flops", "hwperf.job.cpu.flops_enabled").values()
        count, nanoseconds = (values.get("job_a") for values in job)
        return count and count / nanoseconds * 1e9

    assert wait_for(flops, "FLOPs by cpuset") == pytest.approx(7e9, rel=0.01)
    wait_for(lambda: "no counters for flops" in pmcd.value("hwperf.job.source.reason"), "a reason")
    start_job(pmcd, batch, "job_b")
    cgroups.wait_for_values(pmcd, "cpu.shared", {"job_a": 1, "job_b": 1})
    assert not pmcd.values("hwperf.job.cpu.flops")
    assert set(pmcd.values("hwperf.job.cpu.instructions")) == {"job_a", "job_b"}


def test_a_job_for_which_nothing_fits_is_charged_by_cpuset(pmcd, batch):
    node = node_with_cgroups(pmcd, "intel-spr-2s")
    node.set_model(6, 0x55)
    node.remove("cpu/events/slots")
    node.start(FRESH + batch.config(EXACT))
    start_job(pmcd, batch, "job_a")
    cgroups.wait_for_values(pmcd, "cpu.exact", {"job_a": 0})
    wait_for(lambda: "for ipc, flops" in pmcd.value("hwperf.job.source.reason"), "a reason")


def test_a_cpu_has_no_count_while_a_rival_has_it_multiplexed_with_a_job(pmcd, batch):
    node = node_with_cgroups(pmcd, "amd-zen4-2s")
    node.start(FRESH + 'presets = ["ipc"]\n' + batch.config(EXACT))
    start_job(pmcd, batch, "job_a")
    node.pin(4, [CPU])
    wait_for(lambda: len(pmcd.values("hwperf.cpu.instructions")) == 15, "one CPU's count to go")
    reason = f"no counts on CPU {CPU}:"
    wait_for(lambda: reason in pmcd.value("hwperf.source.reason", "perf"), "a reason")
    node.pin(1)
    wait_for(lambda: len(pmcd.values("hwperf.cpu.instructions")) == 16, "it to come back")


def test_a_lone_event_is_not_multiplied_after_its_job_fell_asleep_under_a_lock(pmcd, batch):
    """Linux then counts its sleep as time enabled, and not as time running."""
    events = 'presets = []\n[perf.events]\nfaults = "page-faults"\n'
    pmcd.start(FRESH + events + batch.config(EXACT))
    batch.add("job_a", CPU)
    workload = batch.run("job_a")
    # It has to be on its CPU when the counters stop.
    with suppress(PermissionError):
        os.sched_setscheduler(workload.pid, os.SCHED_FIFO, os.sched_param(1))

    def faults():
        return pmcd.value("hwperf.job.event.faults.value", "job_a")

    wait_for(lambda: faults() is not None, "the job's count")
    for _ in range(3):
        spinner = threading.Thread(target=workload.spin, args=[0.2])
        spinning = workload.cpu_seconds() + 0.01
        spinner.start()
        wait_for(lambda least=spinning: workload.cpu_seconds() > least, "the job to spin")
        with pmcd.locked("cpu"):
            spinner.join()
        faults()
        time.sleep(0.1)
        before = faults()
        workload.fault(2000)
        assert 2000 <= faults() - before < 2200
