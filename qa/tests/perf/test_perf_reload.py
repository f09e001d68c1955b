"""Changing the events delays neither a fetch nor the lock, and disturbs no group that stays."""

import errno
import fcntl
import os
import signal
import struct
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import kernel, run, wait_for
from harness.pmu import RAW, SOFTWARE, SimulatedNode

CPUS = 16
PERF_EVENT_IOC_ID = 0x80082407


def config(events, cpus="all"):
    entries = "".join(f'{name} = "{event}"\n' for name, event in events.items())
    return f'[perf]\npresets = []\nmin_interval = "0s"\ncpus = "{cpus}"\n[perf.events]\n{entries}'


def software(*numbers):
    return {f"e{number}": f"software/config={number}/" for number in numbers}


def raw(*numbers):
    return {f"e{number}": f"r{number:x}" for number in numbers}


def start(pmcd, events):
    """Event N counts N million a second."""
    node = SimulatedNode(pmcd)
    for number in range(1, 20):
        node.rule(SOFTWARE, number, rate=number * 1e6)
        node.rule(RAW, number, rate=number * 1e6)
    node.start(config(events))
    return node


def assert_counted(pmcd, *numbers):
    """Each has its own rate over its whole life, so it got no count of another."""
    names = [f"hwperf.event.e{number}" for number in numbers]
    wait_for(lambda: all(len(pmcd.values(f"{name}.value")) == CPUS for name in names), "values")
    values = pmcd.fetch(*names)
    for number, name in zip(numbers, names, strict=True):
        for cpu, count in values[f"{name}.value"].items():
            assert count == pytest.approx(values[f"{name}.enabled"][cpu] * number / 1e3, abs=20)


@contextmanager
def stalled(node, call, events):
    """Runs the block while a reload to `events` is stuck in an `open` or a `close`."""
    stall = Path(f"{node.file}.stall-{call}")
    stall.touch()
    try:
        node.pmcd.reload(config(events))
        wait_for(Path(f"{stall}.waiting").exists, f"a stuck {call}")
        yield
    finally:
        stall.unlink()


@pytest.mark.parametrize("call", ["open", "close"])
def test_a_stuck_reload_holds_up_no_fetch_lock_or_status(pmcd, call):
    # The software group is replaced, the group of raw events stays, and the braces go.
    staying = raw(4, 5)
    node = start(pmcd, software(1, 2, 3) | staying | {"g": "{r8,r9}"})
    with stalled(node, call, software(1, 3, 6, 7) | staying):
        assert pmcd.has("hwperf.event.e6.value") and not pmcd.has("hwperf.event.e2.value")
        assert_counted(pmcd, 1, 3, 4, 5)
        with pmcd.locked("cpu"):
            assert node.kernel.on_now == 0
            wait_for(lambda: "released" in pmcd.tool("status").stdout, "the status")
        assert_counted(pmcd, 1, 3, 4, 5)
        assert node.kernel.on_now == (3 if call == "open" else 2) * CPUS
    wait_for(lambda: node.kernel.open_now == 6 * CPUS, "the rest of the reload")
    assert_counted(pmcd, 1, 3, 4, 5, 6, 7)


def test_an_event_that_was_being_opened_stays_off_under_the_lock(pmcd):
    node = start(pmcd, software(1))
    with stalled(node, "open", software(2, 3)):
        held = pmcd.locked("cpu")
        held.__enter__()
    wait_for(lambda: len(pmcd.values("hwperf.event.e3.enabled")) == CPUS, "the new events")
    assert node.kernel.on_now == 0
    assert set(pmcd.values("hwperf.event.e3.enabled").values()) == {0}
    held.__exit__(None, None, None)
    assert_counted(pmcd, 2, 3)


def test_a_stuck_close_holds_up_no_later_reload_or_signal(pmcd):
    node = start(pmcd, software(1, 2, 3, 4))
    with stalled(node, "close", software(1, 3, 4)):
        pmcd.reload(config(software(1, 4, 5)))
        assert_counted(pmcd, 1, 4, 5)
        pid = pmcd.agent_pid()
        os.kill(pid, signal.SIGTERM)
        wait_for(lambda: not kernel.is_running(pid), "the agent's end")


@pytest.mark.parametrize(("edited", "other"), [(software, raw), (raw, software)])
def test_only_the_group_that_changes_is_replaced_and_its_totals_go_on(pmcd, edited, other):
    node = start(pmcd, edited(1, 2, 3, 4) | other(6, 7))
    assert_counted(pmcd, 1, 3)
    opens, before = node.kernel.opens, pmcd.values("hwperf.event.e3.value")
    with stalled(node, "close", edited(1, 3, 4, 5) | other(6, 7)):
        assert_counted(pmcd, 1, 3, 4, 5, 6, 7)
        values = pmcd.fetch("hwperf.event")
    assert node.kernel.opens - opens == 4 * CPUS
    for cpu, count in before.items():
        # The new event has the time of the new group alone.
        since_the_swap = values["hwperf.event.e5.enabled"][cpu] * 3 / 1e3
        assert values["hwperf.event.e3.value"][cpu] - since_the_swap >= count - 20
    wait_for(lambda: node.kernel.open_now == 6 * CPUS, "the old group to be closed")
    assert_counted(pmcd, 1, 3, 4, 5, 6, 7)


def test_a_renamed_event_keeps_its_group_and_starts_from_nothing(pmcd):
    node = start(pmcd, software(1, 2))
    assert_counted(pmcd, 1, 2)
    opens = node.kernel.opens
    pmcd.reload(config(software(1) | {"renamed": "software/config=2/"}))
    wait_for(lambda: pmcd.values("hwperf.event.renamed.value"), "values")
    values = pmcd.fetch("hwperf.event")
    assert (
        values["hwperf.event.renamed.enabled"]["cpu0"] < values["hwperf.event.e1.enabled"]["cpu0"]
    )
    assert node.kernel.opens == opens


def test_an_event_that_is_tried_again_disturbs_none_that_did_open(pmcd):
    node = SimulatedNode(pmcd)
    refusal = node.rule(SOFTWARE, 2, error=errno.EMFILE, rate=2e6)
    node.start(config(software(1, 2)))
    refusal.error = 0
    assert_counted(pmcd, 1, 2)
    values = pmcd.fetch("hwperf.event")
    assert node.kernel.on_now == node.kernel.open_now == 2 * CPUS
    assert values["hwperf.event.e2.enabled"]["cpu0"] < values["hwperf.event.e1.enabled"]["cpu0"]


def test_a_removed_leader_keeps_no_hardware_counter(pmcd):
    node = start(pmcd, raw(1, 2, 3))
    pmcd.reload(config(raw(2, 3)))
    wait_for(lambda: node.kernel.open_now == 2 * CPUS, "the leader to be closed")
    assert_counted(pmcd, 2, 3)


def test_events_added_one_by_one_stay_one_group(pmcd):
    node = start(pmcd, software(1, 2))
    for last in range(3, 6):
        pmcd.reload(config(software(*range(1, last + 1))))
        assert_counted(pmcd, last)
        assert node.kernel.on_now == CPUS
    assert_counted(pmcd, *range(1, 6))


def test_the_lock_hides_no_fault(pmcd):
    node = SimulatedNode(pmcd)
    node.rule(SOFTWARE, 2, error=errno.EINVAL)
    node.start(config(software(1, 2)))
    assert pmcd.value("hwperf.source.state", "perf") == "degraded"
    with pmcd.locked("cpu"):
        assert pmcd.value("hwperf.source.state", "perf") == "released"
        reason = pmcd.value("hwperf.source.reason", "perf")
        assert reason.startswith("a user holds the lock") and "cannot open e2" in reason


def event_ids(pid):
    """The kernel never gives two events one id, as it does one descriptor number."""
    with kernel.perf_events(pid) as events:
        return {struct.unpack("Q", fcntl.ioctl(e, PERF_EVENT_IOC_ID, bytes(8))) for e in events}


# Both cases count a system call of every process, and both make it.
@pytest.mark.xdist_group("getpriority")
@pytest.mark.parametrize("removed", ["a", "b"])
def test_removing_a_real_tracepoint_closes_it_and_the_rest_count_on(root, pmcd, removed):
    calls = {"a": "getpgid", "b": "getsid", "c": "getpriority"}
    files = " ".join(
        f"/sys/kernel/tracing/events/syscalls/sys_enter_{c}/id" for c in calls.values()
    )
    script = f"mount -t tracefs none /sys/kernel/tracing; cat {files}"
    ids = run("unshare", "-m", "sh", "-c", script, check=False).stdout.split()
    if len(ids) != len(calls):
        pytest.skip("this kernel shows no system call tracepoints")
    events = {name: f"tracepoint/config={id}/" for name, id in zip(calls, ids, strict=True)}
    pmcd.start(config(events, cpus="0")).wait_for_state("perf", "ok")
    pid = pmcd.agent_pid()
    before = event_ids(pid)
    del events[removed]
    pmcd.reload(config(events, cpus="0"))
    wait_for(lambda: not event_ids(pid) & before, "the old group to be closed")
    assert (len(before), len(event_ids(pid))) == (3, 2)

    name = "hwperf.event.c.value"
    count = pmcd.value(name, "cpu0")
    calling = "import os\nfor _ in range(50_000): os.getpriority(os.PRIO_PROCESS, 0)"
    run("taskset", "-c", "0", sys.executable, "-c", calling)
    assert pmcd.value(name, "cpu0") - count == pytest.approx(50_000, abs=1000)
    with pmcd.locked("cpu"):
        assert kernel.counting(pid) == 0
