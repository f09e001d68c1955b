"""Holds one agent against the kernel's own x86 perf drivers. It runs in the guest of qa/x86/boot.

    python3 -m x86.checks SERVER [CHECK...]

Each check begins and ends with an empty config.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import cgroups, dropins
from harness.pmcd import Pmcd
from x86.server import (
    CPUS,
    FLOPS,
    INSTRUCTIONS,
    MULTIPLEXED_TOLERANCE,
    SERVERS,
    TIME_COUNTERS,
    Server,
    coverage,
    expect_rates,
    fetch,
    growth,
    wait_for,
)

# Everything but the jobs is kept off this CPU.
JOB_CPU = 3
SLURM_SCOPE = Path("/sys/fs/cgroup/system.slice/slurmstepd.scope")
ONLY_BUSY = Path("/sys/module/registers/parameters/only_busy")


def defaults_beside_the_watchdog(pmcd: Pmcd, server: Server) -> None:
    assert Path("/proc/sys/kernel/nmi_watchdog").read_text() == "1\n"
    assert coverage(expect_rates(pmcd, server, server.defaults())) == 1, "they are multiplexed"
    assert pmcd.value("hwperf.source.state", "perf") == "ok"


def one_interrupt_for_a_fetch(pmcd: Pmcd, _: Server) -> None:
    def calls() -> int:
        lines = Path("/proc/interrupts").read_text().splitlines()
        return int(next(line for line in lines if "Function call" in line).split()[1 + JOB_CPU])

    fetches, config = 100, pmcd.dir / "logger.conf"
    config.write_text("log mandatory on every 40 msec { hwperf.cpu hwperf.uncore }\n")
    before = calls()
    pmcd.run("pmlogger", "-c", config, "-s", fetches, "-l", "/dev/null", pmcd.dir / "fetches")
    # The kernel interrupts the CPU now and then for reasons of its own.
    assert round((calls() - before) / fetches) == 1, f"{calls() - before} in {fetches} fetches"


def hand_over(pmcd: Pmcd, server: Server) -> None:
    """The user wants every general counter, and the one for top-down where there is such."""
    events = ["branches"] * server.counters + ["{slots,topdown-retiring}"] * bool(
        server.free_levels
    )

    def least_share(*prefix: object) -> float:
        stat = "perf", "stat", "-a", "-x,", "-e", ",".join(events), "sleep", "0.5"
        lines = pmcd.run(*prefix, *stat).stderr.splitlines()
        return min(float(line.split(",")[4]) for line in lines if line[:1] in "<0123456789")

    assert least_share() < 90, "the user's events need no lock, so this shows nothing"
    assert least_share("hwperf", "lock", "--") == 100
    assert coverage(expect_rates(pmcd, server, server.defaults())) == 1


def a_pinned_competitor(pmcd: Pmcd, server: Server) -> None:
    def has_flops_on(*cpus: str) -> bool:
        """Fetches all, as a logger does: groups are joined once each has shown that it fits."""
        return tuple(fetch(pmcd)["cpu.flops"]) == cpus

    def reason() -> str:
        return str(pmcd.value("hwperf.source.reason", "perf"))

    def is_starved() -> bool:
        return has_flops_on("cpu0", "cpu2", "cpu3") and "starved on CPU 1:" in reason()

    def is_whole() -> bool:
        return has_flops_on(*CPUS) and not re.search("starved|split", reason())

    events = ",".join(["branches:D"] * server.counters)
    with subprocess.Popen(["perf", "stat", "-C1", "-o/dev/null", "-e", events]) as rival:
        try:
            wait_for(is_starved, "CPU 1 to starve")
        finally:
            rival.send_signal(signal.SIGINT)
    wait_for(is_whole, "the groups to be joined again")
    assert coverage(expect_rates(pmcd, server, server.defaults())) == 1


def hotplug(pmcd: Pmcd, server: Server) -> None:
    """CPU 2 also reads the counters of its socket, which then move to CPU 3."""
    online, before = Path("/sys/devices/system/cpu/cpu2/online"), fetch(pmcd)
    online.write_text("0")
    try:
        wait_for(lambda: set(pmcd.values("hwperf.cpu.flops")) == {*CPUS} - {"cpu2"}, "CPU 2 to go")
    finally:
        online.write_text("1")
    expect_rates(pmcd, server, server.defaults())
    assert all(min(of.values()) > 0 for of in growth(before, fetch(pmcd)).values())


def each_preset_by_a_reload(pmcd: Pmcd, server: Server) -> None:
    before = fetch(pmcd)
    for presets in ["cache"], ["branch"], ["topdown"] if server.width else []:
        pmcd.write_config(f"[perf]\npresets = {json.dumps(presets)}")
        if presets:
            assert coverage(expect_rates(pmcd, server, presets)) == 1, f"{presets} is multiplexed"
    pmcd.write_config(f"[perf]\npresets = {json.dumps(list(TIME_COUNTERS))}")
    assert coverage(expect_rates(pmcd, server, TIME_COUNTERS, MULTIPLEXED_TOLERANCE)) < 1
    assert all(min(of.values()) > 0 for of in growth(before, fetch(pmcd)).values())


@contextmanager
def slurm_job(pmcd: Pmcd, name: str) -> Iterator[cgroups.Workload]:
    SLURM_SCOPE.mkdir(parents=True, exist_ok=True)
    for parent in SLURM_SCOPE.parents[1], SLURM_SCOPE.parent, SLURM_SCOPE:
        (parent / "cgroup.subtree_control").write_text("+cpuset +memory")
    workload = cgroups.Workload()
    cgroups.make(SLURM_SCOPE / name, JOB_CPU)
    try:
        (step := SLURM_SCOPE / name / "step_0").mkdir()
        (step / "cgroup.procs").write_text(str(workload.pid))
        wait_for(lambda: name in pmcd.values("hwperf.job.cpu.flops"), "the job's counts")
        yield workload
    finally:
        workload.stop()
        cgroups.remove(SLURM_SCOPE / name)


def a_jobs_report(pmcd: Pmcd, server: Server) -> None:
    with dropins.default_logger(pmcd, 1) as archive:
        with slurm_job(pmcd, "job_2") as job:
            job.spin(5)
        # The jobs of earlier checks are in the archive too.
        wait_for(
            lambda: any(run["id"] == "2" for run in cgroups.ended_runs(pmcd, archive)),
            "the job's end to be archived",
        )
    totals = json.loads(pmcd.tool("report", 2, "-a", archive, "--json").stdout)["totals"]
    assert (round(totals["ipc"], 2), round(totals["coverage_percent"])) == (1.5, 100), totals
    shares = server.shares() if server.free_levels else {}
    found = {name: totals["topdown"][f"{name}_percent"] / 100 for name in shares}
    assert all(abs(found[name] - share) < 0.005 for name, share in shares.items()), totals
    assert shares or totals["topdown"] is None, totals
    assert "hwperf.cpu.topdown" not in pmcd.run("pminfo", "-a", archive).stdout


def busy_seconds() -> float:
    """Of the jobs' CPU, plus a constant."""
    idle = Path("/proc/stat").read_text().splitlines()[1 + JOB_CPU].split()[4]
    return time.monotonic() - int(idle) / os.sysconf("SC_CLK_TCK")


def an_exact_job_on_a_half_busy_cpu(pmcd: Pmcd, server: Server) -> None:
    """Multiplexed with the job's counters, the CPU's would show two thirds of the truth."""
    pmcd.write_config("[jobs]\nexact = true")
    ONLY_BUSY.write_text("Y")
    try:
        with slurm_job(pmcd, "job_1") as job:
            # Four counters leave a job none.
            cgroups.wait_for_values(pmcd, "cpu.exact", {"job_1": int(server.counters > 4)})
            wait_for(lambda: "no counters" in str(pmcd.value("hwperf.job.source.reason")), "why")
            names = [f"{of}cpu.{name}" for of in ("", "job.") for name in ("instructions", "flops")]
            before, busy, used = fetch(pmcd, *names), -busy_seconds(), -job.cpu_seconds()
            for _ in range(10):
                job.spin(0.2)
                time.sleep(0.2)
            busy, used = busy + busy_seconds(), used + job.cpu_seconds()
            grown = growth(before, fetch(pmcd, *names))
    finally:
        ONLY_BUSY.write_text("N")
    for name, rate in ("instructions", INSTRUCTIONS), ("flops", FLOPS):
        of_cpu = grown[f"cpu.{name}"][f"cpu{JOB_CPU}"] / rate
        of_job = grown[f"job.cpu.{name}"]["job_1"] / rate
        said = f"{name}: {of_cpu:.2f} s of {busy:.2f} for the CPU, {of_job:.2f} of {used:.2f}"
        assert of_cpu > 0.9 * busy and of_cpu < 1.15 * busy, said
        assert 0.9 * used < of_job < 1.01 * of_cpu, said


CHECKS = [
    defaults_beside_the_watchdog,
    one_interrupt_for_a_fetch,
    hand_over,
    a_pinned_competitor,
    hotplug,
    each_preset_by_a_reload,
    an_exact_job_on_a_half_busy_cpu,
    a_jobs_report,
]


def restore_defaults(pmcd: Pmcd) -> None:
    pmcd.reload("")


def keep_others_off_the_jobs_cpu() -> None:
    """Waking a kernel thread on that CPU, such as RCU's, would count as an interrupt of a fetch."""
    Path("/sys/devices/virtual/workqueue/cpumask").write_text("3")
    for process in Path("/proc").glob("[0-9]*"):
        # The threads that the kernel has for each CPU cannot be moved.
        with suppress(OSError):
            os.sched_setaffinity(int(process.name), {0, 1})


def main(server_name: str, *chosen: str) -> int:
    server, failures = SERVERS[server_name], 0
    keep_others_off_the_jobs_cpu()
    checks = [{check.__name__: check for check in CHECKS}[name] for name in chosen] or CHECKS
    with Pmcd() as pmcd:
        pmcd.start().wait_for_state("perf", "ok", "degraded")
        dropins.install(pmcd)
        for check in checks:
            started, outcome = time.monotonic(), "ok"
            try:
                check(pmcd, server)
            except Exception:
                traceback.print_exc()
                failures, outcome = failures + 1, "FAILED"
            if pmcd.config.read_text():
                restore_defaults(pmcd)
            print(f"{check.__name__:36}{outcome:7}{time.monotonic() - started:4.0f} s", flush=True)
    print(f"test result: - {len(checks) - failures} passed; {failures} failed; 0 ignored")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
