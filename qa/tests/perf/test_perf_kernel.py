"""The perf source on this machine's own kernel."""

import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import TOOL, kernel, run, wait_for

pytestmark = pytest.mark.usefixtures("root")
CPUS = os.sysconf("SC_NPROCESSORS_ONLN")
PMUS = Path("/sys/bus/event_source/devices")
HAS_CORE_PMU = (PMUS / "cpu").exists() or any(PMUS.glob("*/cpus"))
PAGES = 50_000
TOUCH = f"""
import mmap
memory = mmap.mmap(-1, {PAGES} * mmap.PAGESIZE, mmap.MAP_PRIVATE)
memory.madvise(mmap.MADV_NOHUGEPAGE)
memory[::mmap.PAGESIZE] = bytes({PAGES})
"""


def config(**events):
    entries = "".join(f'{name} = "{event}"\n' for name, event in events.items())
    return f'[perf]\npresets = []\nmin_interval = "0s"\n[perf.events]\n{entries}'


def start(pmcd, text, **options):
    pmcd.start(text, **options).wait_for_state("perf", "ok", "degraded")


def total(pmcd, name):
    return sum(pmcd.values(f"hwperf.event.{name}.value").values())


def perf_descriptors(pmcd):
    return sum("perf_event" in link for link in kernel.descriptors(pmcd.agent_pid()).values())


def reload(pmcd, text, marker):
    """`marker` is an entry that only the new config has."""
    pmcd.write_config(text)
    wait_for(lambda: pmcd.has(f"hwperf.event.{marker}.value"), "the reload")
    wait_for(lambda: pmcd.values(f"hwperf.event.{marker}.value"), "its events to be opened")


def test_an_empty_config_counts_the_best_that_the_machine_has(pmcd):
    start(pmcd, "")
    if HAS_CORE_PMU:
        wait_for(lambda: sum(pmcd.values("hwperf.cpu.cycles").values()) > 0, "cycles")
    else:
        assert "no core PMU" in pmcd.value("hwperf.source.reason", "perf")
        assert len(pmcd.values("hwperf.event.context_switches.value")) == CPUS
        assert not pmcd.values("hwperf.cpu.cycles")


def test_every_spelling_and_mode_counts_a_known_workload(pmcd):
    spellings = {"a": "page-faults", "b": "PAGE_FAULTS", "c": "software/config=2/", "d": "faults:u"}
    start(pmcd, config(**spellings, kernel="faults:k"))
    assert perf_descriptors(pmcd) == 5 * CPUS
    run(sys.executable, "-c", TOUCH)
    values = pmcd.fetch("hwperf.event")
    counts = {
        name: sum(values[f"hwperf.event.{name}.value"].values()) for name in (*spellings, "kernel")
    }
    assert min(counts[name] for name in spellings) >= PAGES
    assert counts["d"] + counts["kernel"] == pytest.approx(counts["a"], rel=0.01)
    assert counts["kernel"] < counts["a"] - PAGES * 0.99


def test_the_time_stamp_counter_agrees_with_perf_stat(pmcd):
    if not (PMUS / "msr/events/tsc").exists():
        pytest.skip("this machine has no msr PMU")
    start(pmcd, config(tsc="msr/tsc/"))
    stat = run("perf", "stat", "-x,", "-C0", "-e", "msr/tsc/", "sleep", "0.5").stderr.split(",")
    values = pmcd.fetch("hwperf.event.tsc")
    ours = values["hwperf.event.tsc.value"]["cpu0"] / values["hwperf.event.tsc.enabled"]["cpu0"]
    assert ours == pytest.approx(int(stat[0]) / int(stat[3]), rel=0.02)


def test_what_was_counted_before_a_lock_is_kept_and_nothing_under_it(pmcd):
    start(pmcd, config(faults="page-faults", clock="cpu-clock"))
    before = total(pmcd, "faults")
    run(sys.executable, "-c", TOUCH)
    with pmcd.locked("cpu"):
        still = pmcd.fetch("hwperf.event.clock")
        time.sleep(1)
        assert pmcd.fetch("hwperf.event.clock") == still
        assert not still["hwperf.event.clock.value"] and still["hwperf.event.clock.enabled"]
    assert total(pmcd, "faults") - before >= PAGES
    clock = pmcd.fetch("hwperf.event.clock")
    assert clock["hwperf.event.clock.value"] == pytest.approx(
        clock["hwperf.event.clock.enabled"], abs=0.5e9
    )


def test_totals_outlive_regrouping_removal_and_redefinition(pmcd):
    start(pmcd, config(kept="cpu-clock", back="cpu-clock", changed="cpu-clock"))
    time.sleep(2)
    before = {name: total(pmcd, name) for name in ("kept", "back", "changed")}
    reload(pmcd, config(first="cs", kept="cpu-clock", changed="faults"), "first")
    assert not pmcd.has("hwperf.event.back.value")
    wait_for(lambda: perf_descriptors(pmcd) == 3 * CPUS, "the old events to be closed")
    reload(
        pmcd, config(second="cs", kept="cpu-clock", back="cpu-clock", changed="faults"), "second"
    )
    assert all(total(pmcd, name) >= count > 0 for name, count in before.items())


def test_more_events_than_one_group_can_hold_all_count(pmcd):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2500:
        pytest.skip("needs a hard limit of 2,500 open files")
    text = config(**{f"e{number}": "cpu-migrations" for number in range(2200)})
    start(
        pmcd,
        text.replace("[perf]", '[perf]\ncpus = "0"'),
        launcher="/usr/bin/prlimit --nofile=256:",
    )
    values = pmcd.fetch("hwperf.event")
    assert (
        sum(name.endswith(".value") and list(v) == ["cpu0"] for name, v in values.items()) == 2200
    )


def test_out_of_descriptors_it_says_so_honours_the_lock_and_recovers(pmcd):
    start(pmcd, config(first="cs"))
    pid = pmcd.agent_pid()
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (64, limits[1]))
    reload(pmcd, config(**{f"e{number}": "cs" for number in range(70)}), "e0")
    pmcd.wait_for_state("perf", "degraded")
    assert "limit of 64 open files" in pmcd.value("hwperf.source.reason", "perf")
    with pmcd.locked("cpu"):
        assert not pmcd.values("hwperf.event.e0.value")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    pmcd.wait_for_state("perf", "ok")
    wait_for(lambda: perf_descriptors(pmcd) == 70 * CPUS, "one descriptor for each counter")


def test_check_tries_the_events_here_and_none_under_a_system_root(tmp_path):
    (tmp_path / "a.toml").write_text(config(good="cs", bad="software/config=999/"))
    text = run(TOOL, "check", "-c", tmp_path / "a.toml").stdout
    assert re.findall(r"cannot open (\w+)", text) == ["bad"]
    (tmp_path / "sys").symlink_to("/sys")
    text = run(TOOL, "check", "-c", tmp_path / "a.toml", "--sysroot", tmp_path).stdout
    assert "cannot open" not in text and "config 0x3e7" in text


@pytest.mark.serial
@pytest.mark.parametrize("event", ["cycles", "instructions", "cpu-clock"])
def test_perf_stat_counts_between_our_counts_for_a_shorter_and_a_longer_time(pmcd, event):
    if event != "cpu-clock" and not HAS_CORE_PMU:
        pytest.skip("this machine has no core PMU; the guest tests have one")
    start(pmcd, config(ours=event).replace("[perf]", '[perf]\ncpus = "0"'))
    spin = ["taskset", "-c", "0", "sh", "-c", "while :; do :; done"]
    output = pmcd.dir / "stat.csv"
    stat = ["perf", "stat", "-x,", "-C0", "-e", event, "-D-1", "--control=fd:0,1", "-o", output]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(spin) as spinner, subprocess.Popen(stat, **pipes) as perf:

        def our_counts_around(command):
            before = total(pmcd, "ours")
            perf.stdin.write(command)
            assert b"ack" in perf.stdout.readline()
            return before, total(pmcd, "ours")

        try:
            our_counts_around(b"ping\n")
            before_start, after_start = our_counts_around(b"enable\n")
            time.sleep(3)
            before_end, after_end = our_counts_around(b"disable\n")
        finally:
            spinner.kill()
            perf.send_signal(signal.SIGINT)
            perf.wait()
    rows = [line.split(",") for line in output.read_text().splitlines() if event in line]
    theirs = sum(float(n) * (1e6 if unit == "msec" else 1) for n, unit, *_ in rows if n[0] != "<")
    assert (before_end - after_start) * 0.999 <= theirs <= (after_end - before_start) * 1.001
