"""A hand-over in the middle of a fetch does not show in that fetch."""

import pytest

from harness import wait_for
from harness.long_fetch import long_fetches, take_lock_repeatedly
from harness.pmu import STEADY, steady_node


def test_a_fetch_has_one_reading_and_one_state_of_the_lock(pmcd):
    steady_node(pmcd).start('[perf]\nmin_interval = "0s"\n')
    counts = ["hwperf.cpu.cycles", "hwperf.uncore.memory.read"]
    rest = ["hwperf.cpu.instructions", "hwperf.cpu.ipc_enabled", "hwperf.uncore.memory.enabled"]
    wait_for(lambda: all(pmcd.fetch(*counts).values()), "counts")
    states, latest = set(), 0
    for fetched in long_fetches(pmcd, counts, rest, lambda: take_lock_repeatedly(pmcd)):
        cycles, read, instructions, ipc_time, memory_time = fetched
        assert cycles.keys() == instructions.keys()
        for name, values, times in zip(
            counts, [cycles, read], [ipc_time, memory_time], strict=True
        ):
            per_nanosecond = STEADY[name] / 1e9
            for instance, count in values.items():
                assert count / per_nanosecond == pytest.approx(times[instance], abs=1000)
        assert ipc_time[0] >= latest
        latest = ipc_time[0]
        states.add(bool(cycles))
    assert states == {False, True}
