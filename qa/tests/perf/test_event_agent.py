"""Vendors' names, tracepoints and groups in the running agent."""

import errno
import sys
from pathlib import Path

import pytest

from harness import dropins, run, wait_for
from harness.perf_tool import install_script
from harness.pmu import RAPL_COUNTS_PER_JOULE, RAW, SimulatedNode, steady_node

EVENTS = '[perf]\npresets = []\nmin_interval = "0s"\n[perf.events]\n'
# Two invented events, as perf prints them.
TABLE = r"""printf '  a.b\n       [A]\n        cpu/event=0x51,umask=1/\n'
printf '  unc_a.b\n       [A. Unit: uncore_imc]\n        uncore_imc_0/event=5/\n'"""


def rate(pmcd, name, instance, time="enabled"):
    def read():
        values = pmcd.fetch(f"hwperf.event.{name}")
        count = values[f"hwperf.event.{name}.value"].get(instance)
        return count and count / values[f"hwperf.event.{name}.{time}"][instance] * 1e9

    return wait_for(read, f"a count of {name}")


def test_perf_is_asked_once_without_privilege_and_only_if_needed(pmcd):
    calls = pmcd.dir / "calls"
    record = f"grep -E '^(CapPrm|NoNewPrivs)' /proc/$$/status | xargs >>{calls}"
    node = SimulatedNode(pmcd)
    node.rule(RAW, 0x151, rate=7e6)
    kernels = 'a = "cycles:D"\nb = "amd_umc/event=1/"\nc = "power/energy-gpu/"\nd = "sched:x"\n'
    node.start(EVENTS + kernels, install_script(pmcd.dir / "bin", f"{record}\n{TABLE}"))
    assert not calls.exists()

    pmcd.reload(EVENTS + 'core = "a.b"')
    assert rate(pmcd, "core", "cpu3") == pytest.approx(7e6, rel=0.01)
    pmcd.reload(EVENTS + 'core = "a.b"\nimc = "unc_a.b"')
    assert rate(pmcd, "imc", "socket1") == pytest.approx(2e6, rel=0.01)
    assert calls.read_text() == "CapPrm: 0000000000000000 NoNewPrivs: 1\n"


def test_the_agent_works_while_perf_is_slow_and_then_takes_its_names(pmcd):
    go = pmcd.dir / "go"
    env = install_script(pmcd.dir / "bin", f"until [ -e {go} ]; do sleep 0.1; done\n{TABLE}")
    node = SimulatedNode(pmcd)
    launcher = " ".join(f"{name}={value}" for name, value in node.environment().items())
    text = EVENTS + 'late = "a.b"\nearly = "cycles"'
    pmcd.start(text, ["--sysroot", node.root], env, f"/usr/bin/env {launcher}")
    assert rate(pmcd, "early", "cpu0") and pmcd.values("hwperf.event.late.value") == {}
    assert pmcd.value("hwperf.source.state", "perf") != "ok"
    with pmcd.locked("cpu"):
        assert node.kernel.on_now == 0
    go.touch()
    assert rate(pmcd, "late", "cpu0")
    pmcd.wait_for_state("perf", "ok")


def test_a_perf_that_failed_is_asked_again_on_a_reload(pmcd):
    asked = pmcd.dir / "asked"
    fail_once = f"[ -e {asked} ] || {{ touch {asked}; echo broken >&2; exit 3; }}"
    text = EVENTS + 'late = "a.b"\nearly = "cycles"'
    SimulatedNode(pmcd).start(text, install_script(pmcd.dir / "bin", f"{fail_once}\n{TABLE}"))
    assert "perf list: exit status: 3: broken" in pmcd.value("hwperf.source.reason", "perf")
    pmcd.reload(text + "\n# again")
    assert rate(pmcd, "late", "cpu0")


def test_a_name_gets_its_pmu_when_the_driver_is_loaded(pmcd):
    script = f'[ -e "$SYSFS_PATH/bus/event_source/devices/uncore_imc_0" ] || exit 0\n{TABLE}'
    node = SimulatedNode(pmcd)
    boxes = {box: pmcd.dir / box.name for box in node.pmus.glob("uncore_imc_[01]")}
    for box, aside in boxes.items():
        box.rename(aside)
    text = EVENTS + 'imc = "unc_a.b"\nearly = "cycles"'
    node.start(text, install_script(pmcd.dir / "bin", script))
    # The first fetch of a count looks for new drivers, and the next look is ten seconds later.
    assert "imc: " in pmcd.value("hwperf.source.reason", "perf")
    for box, aside in boxes.items():
        aside.rename(box)
    assert rate(pmcd, "imc", "socket0")


def test_a_group_counts_at_the_same_times_while_it_is_multiplexed(pmcd):
    node = SimulatedNode(pmcd)
    node.set_core_counters(8)
    others = "".join(f'e{code} = "r{code}"\n' for code in range(10, 17))
    node.start(EVENTS + others + 'g = "{r1,r2,cs}"')
    rate(pmcd, "g_r1", "cpu0")
    values = pmcd.fetch("hwperf.event")
    times = {
        tuple(values[f"hwperf.event.g_{member}.{time}"]["cpu0"] for time in ("running", "enabled"))
        for member in ("r1", "r2", "cs")
    }
    [(running, enabled)] = times
    assert running < 0.9 * enabled


def test_a_group_has_no_values_where_one_event_cannot_be_opened(pmcd):
    node = SimulatedNode(pmcd)
    node.rule(RAW, 2, cpu=5, error=errno.ENOENT)
    node.start(EVENTS + 'g = "{r1,r2}"')
    wait_for(lambda: len(pmcd.values("hwperf.event.g_r1.value")) == 15, "15 CPUs' values")
    assert "cpu5" not in pmcd.values("hwperf.event.g_r1.value")


def test_another_processors_entry_has_names_and_is_no_fault(pmcd):
    SimulatedNode(pmcd).start(EVENTS + 'a = "cycles"\nzen.amd = "{r1,r2}"')
    assert pmcd.values("hwperf.event.zen_r2.value") == {}
    assert pmcd.value("hwperf.source.state", "perf") == "ok"


def test_200_watts_read_as_200_when_the_kernel_lists_every_cpu(pmcd):
    node = steady_node(pmcd)
    node.set_pmu("power", {"cpumask": "0-15"})
    node.start('[perf.events]\nown = "power/energy-pkg/"')
    assert rate(pmcd, "own", "socket1") == pytest.approx(200 * RAPL_COUNTS_PER_JOULE, rel=0.01)
    values = pmcd.fetch("hwperf.uncore.energy")
    microjoules = values["hwperf.uncore.energy.package"]["socket0"]
    watts = microjoules / values["hwperf.uncore.energy.enabled"]["socket0"] * 1e3
    assert watts == pytest.approx(200, rel=0.01)


def test_real_tracepoints_count_by_name_and_in_a_group(root, pmcd):
    mount = "mountpoint -q /sys/kernel/tracing || mount -t tracefs none /sys/kernel/tracing"
    probe = f"{mount}; cat /sys/kernel/tracing/events/syscalls/sys_enter_getsid/id"
    if run("unshare", "-m", "sh", "-c", probe, check=False).returncode != 0:
        pytest.skip("this kernel shows no system call tracepoints")
    launcher = Path(pmcd.dir / "with-tracefs")
    launcher.write_text(f'#!/bin/sh\nexec unshare -m sh -c \'{mount}; exec "$@"\' sh "$@"\n')
    launcher.chmod(0o755)
    text = 'one = "syscalls:sys_enter_getsid"\nboth = "syscalls:sys_e*_getsid"\n'
    group = 'g = "{page-faults,syscalls:sys_exit_getsid/name=calls/}"'
    pmcd.start(EVENTS + text + group, launcher=str(launcher)).wait_for_state("perf", "ok")

    def totals():
        names = ("one", "both", "g_calls")
        return [sum(pmcd.values(f"hwperf.event.{name}.value").values()) for name in names]

    before = totals()
    run(sys.executable, "-c", "import os\nfor _ in range(50_000): os.getsid(0)")
    gained = [after - earlier for after, earlier in zip(totals(), before, strict=True)]
    assert gained == pytest.approx([50_000, 100_000, 50_000], abs=2000)
    values = pmcd.fetch("hwperf.event")
    assert values["hwperf.event.g_calls.enabled"] == values["hwperf.event.g_page_faults.enabled"]


def test_check_refuses_more_events_than_the_default_logger_starts_with(pmcd):
    def config(events):
        # Skipped events have all their names too, and cost no counter.
        return EVENTS + "".join(f'e{n} = "nowhere/event=1/"\n' for n in range(events))

    def logger_starts():
        command = "pmlogger", "-C", "-h", pmcd.host, "-c", dropins.logger_config(pmcd)
        return pmcd.run(*command, cwd=pmcd.dir, check=False).returncode == 0

    pmcd.start(config(1750))
    dropins.install(pmcd)
    assert pmcd.tool("check").returncode == 0 and logger_starts()
    # PCP's own groups, which this pmcd lacks, have about a thousand.
    assert len(pmcd.pminfo("hwperf.event", "hwperf.job").split()) < 16380 - 2000

    pmcd.write_config(config(1751))
    refused = pmcd.tool("check", check=False)
    assert refused.returncode == 1 and "too many for pmlogger" in refused.stderr
    pmcd.reload(config(2100) + "[pmlogger]\ndefault_groups = false")
    wait_for(lambda: pmcd.has("hwperf.job.event.e2099.value"), "the agent to take them")
    assert pmcd.tool("check").returncode == 0 and not logger_starts()
