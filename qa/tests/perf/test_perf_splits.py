"""What the source says of itself while it splits a group that does not get to run."""

from pathlib import Path

from harness import wait_for
from harness.pmu import steady_node


def test_a_group_that_may_yet_run_in_parts_is_no_fault(pmcd):
    node = steady_node(pmcd)
    node.start('[perf]\nmin_interval = "0s"\npresets = ["ipc", "flops"]')
    stall = node.file.with_suffix(".stall-open")
    stall.touch()
    try:
        node.pin(6, cpus=[3])
        wait_for(lambda: pmcd.fetch("hwperf.cpu") and Path(f"{stall}.waiting").exists(), "a split")
        reasons = [pmcd.value("hwperf.source.reason", "perf") for _ in range(3)]
    finally:
        stall.unlink()
    assert not any("starved" in reason for reason in reasons)
