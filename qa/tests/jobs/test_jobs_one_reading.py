"""What happens to the jobs or the lock in the middle of a fetch does not show in that fetch."""

import os

import pytest

from harness import wait_for
from harness.cgroups import wait_for_values
from harness.long_fetch import long_fetches, take_lock_repeatedly

CPU = min(os.sched_getaffinity(0))
PERF = """
[gpu]
engine = "off"
[perf]
presets = []
min_interval = "0s"
[perf.events]
clock = "cpu-clock"
faults = "page-faults"
"""


def test_a_job_that_comes_or_goes_splits_no_fetch(pmcd, batch):
    def come_and_go():
        for _ in range(20):
            batch.add("job_a", CPU)
            wait_for_values(pmcd, "cpu.count", {"job_a": 1})
            batch.end("job_a")
            wait_for_values(pmcd, "cpu.count", {})

    pmcd.start(PERF + batch.config())
    wait_for(lambda: pmcd.values("hwperf.event.clock.value"), "the node's counts")
    first = ["hwperf.event.clock.enabled", "hwperf.job.age"]
    last = ["hwperf.event.clock.running", "hwperf.job.lock_time"]
    job_counts = set()
    for enabled, ages, running, lock_times in long_fetches(pmcd, first, last, come_and_go):
        # A software event runs whenever it is enabled.
        assert enabled and enabled == running
        assert ages.keys() == lock_times.keys()
        job_counts.add(len(ages))
    assert job_counts == {0, 1}


@pytest.mark.parametrize("exact", ["false", "true"])
def test_a_hand_over_splits_no_fetch_of_a_job(pmcd, batch, exact):
    pmcd.start(PERF + batch.config(f"exact = {exact}"))
    batch.add("job_a", CPU)
    first = ["hwperf.job.event.clock.value", "hwperf.job.event.clock.enabled"]
    last = ["hwperf.job.event.faults.value", "hwperf.job.event.faults.enabled"]
    wait_for(lambda: all(pmcd.fetch(*first, *last).values()), "the job's counts")
    states, leads = set(), set()
    for fetched in long_fetches(pmcd, first, last, lambda: take_lock_repeatedly(pmcd)):
        clock, clock_time, faults, faults_time = fetched
        assert clock.keys() == faults.keys()
        leads.add(sum(clock_time.values()) - sum(faults_time.values()))
        states.add(bool(clock))
    # The two events are in one group, so their times grow alike.
    assert len(leads) == 1 and states == {False, True}
