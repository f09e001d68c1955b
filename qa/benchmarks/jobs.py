"""How soon a job shows, what following jobs costs, how whole their totals are, and
whether short ones leave anything."""

import fcntl
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.common import CPUS, print_table
from benchmarks.rivals import hwperf_config
from harness import NOBODY, kernel, wait_for
from harness.cgroups import Batch
from harness.pmcd import Pmcd

EVENTS, IDLE_SECONDS, SHORT_JOBS, TURNOVER_SECONDS, RESTARTS = 8, 30, 5, 60, 10
USAGE = "cpuacct", "memory"
MODES = {"by cpuset": "", "exact": "exact = true\nmax_exact = 64"}


@contextmanager
def node(mode: str, *controllers: str) -> Iterator[tuple[Pmcd, Batch]]:
    with Batch(controllers) as batch, Pmcd() as pmcd:
        config = f'{hwperf_config(EVENTS)}[gpu]\nengine = "off"\n{batch.config(MODES[mode])}'
        yield pmcd.start(config), batch


def wait_for_jobs(pmcd: Pmcd, count: int) -> None:
    wait_for(lambda: pmcd.value("hwperf.job.count") == count, f"{count} jobs")


def appearance_ms(pmcd: Pmcd, batch: Batch) -> float:
    """By the job's own age. The fetch's time is in it, so the truth is lower."""
    start = time.monotonic_ns()
    batch.add("job_timed", 0)
    time.sleep(0.6)
    age = int(wait_for(lambda: pmcd.value("hwperf.job.age", "job_timed"), "the job"))
    late = time.monotonic_ns() - start - age
    batch.end("job_timed")
    time.sleep(0.4)
    return late / 1e6


def handover_ms(pmcd: Pmcd) -> float:
    """From asking for the CPU counters to the agent's acknowledgement."""
    pmcd.wait_for_held(False)
    time.sleep(0.2)
    start = time.monotonic_ns()
    with pmcd.lockfile.open() as lock:
        fcntl.lockf(lock, fcntl.LOCK_SH, 1, 1)
        with Path(f"{pmcd.lockfile}.agent").open() as agent:
            fcntl.lockf(agent, fcntl.LOCK_SH, 1, 1)
            return (time.monotonic_ns() - start) / 1e6


def steady_row(mode: str, jobs: int) -> list[object]:
    with node(mode, *USAGE) as (pmcd, batch):
        for number in range(jobs):
            batch.add(f"job_{number}", number % CPUS)
            batch.run(f"job_{number}")
        wait_for_jobs(pmcd, jobs)
        time.sleep(15)
        pid = pmcd.agent_pid()
        wakeups, cpu = kernel.wakeups(pid), kernel.cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        wakeups, cpu = kernel.wakeups(pid) - wakeups, kernel.cpu_seconds(pid) - cpu
        idle = [f"{wakeups / IDLE_SECONDS:.2f}", f"{100 * cpu / IDLE_SECONDS:.4f}"]
        shown = median(appearance_ms(pmcd, batch) for _ in range(9))
        handed = median(handover_ms(pmcd) for _ in range(21))
        return [mode, jobs, *idle, f"{shown:.0f}", f"{handed:.2f}"]


def short_job_row(cpu_seconds: float) -> list[object]:
    """Each job spins, and its cgroup is removed as soon as its process has been reaped."""
    with node("by cpuset", *USAGE) as (pmcd, batch):
        # The thread that reads usage ends with the last job, and its count of wake-ups with it.
        batch.add("job_idle", CPUS - 1)
        wait_for_jobs(pmcd, 1)
        pid = pmcd.agent_pid()
        wakeups, cpu = kernel.wakeups(pid), kernel.cpu_seconds(pid)
        for number in range(SHORT_JOBS):
            batch.add(f"job_{number}", 0)
            workload = batch.run(f"job_{number}")
            workload.spin(cpu_seconds)
            workload.stop()
            batch.end(f"job_{number}")
        wakeups, cpu = kernel.wakeups(pid) - wakeups, kernel.cpu_seconds(pid) - cpu
        wait_for(lambda: pmcd.value("hwperf.job.ended.count") == SHORT_JOBS, "their ends")
        used = pmcd.values("hwperf.job.ended.cpu.time").values()
        errors = [abs(float(nanoseconds) / 1e9 / cpu_seconds - 1) for nanoseconds in used]
        costs = [f"{wakeups / SHORT_JOBS:.0f}", f"{1000 * cpu / SHORT_JOBS:.1f}"]
        return [cpu_seconds, f"{100 * max(errors):.1f}", *costs]


def turnover_percent(jobs: int) -> float:
    """The agent's share of a core while one job ends each second, beside so many that sleep."""

    def start(name: str) -> subprocess.Popen[bytes]:
        batch.add(name, 0)
        variables = {"SLURM_JOB_ID": name.removeprefix("job_"), "SLURM_JOB_NAME": "sleep"}
        task = subprocess.Popen(["/bin/sleep", "3600"], env=variables, user=NOBODY)
        for top in batch.tops:
            (top / name / "cgroup.procs").write_text(str(task.pid))
        return task

    with node("by cpuset", *USAGE) as (pmcd, batch):
        tasks = deque((f"job_{number}", start(f"job_{number}")) for number in range(jobs))
        wait_for_jobs(pmcd, jobs)
        # The agent spreads its inspections of 2,000 new jobs over 25 s, and that is not turnover.
        time.sleep(30)
        pid = pmcd.agent_pid()
        cpu, began = kernel.cpu_seconds(pid), time.monotonic()
        for second in range(TURNOVER_SECONDS):
            name, task = tasks.popleft()
            task.kill()
            task.wait()
            batch.end(name)
            tasks.append((name := f"job_{jobs + second}", start(name)))
            time.sleep(max(0, began + second + 1 - time.monotonic()))
        share = (kernel.cpu_seconds(pid) - cpu) / (time.monotonic() - began)
        wait_for(lambda: pmcd.value("hwperf.job.ended.count") == TURNOVER_SECONDS, "their ends")
        for _, task in tasks:
            task.kill()
            task.wait()
    return 100 * share


def print_turnover() -> None:
    rows = ([jobs, f"{turnover_percent(jobs):.2f}"] for jobs in (20, 2000))
    print_table("One job ends and one starts each second", ["Jobs", "% of a core"], rows)


def restart_row(jobs: int) -> list[object]:
    """pmcd is stopped as systemd stops it, and so kills an agent that has not ended in 150 ms."""
    kept = []
    with node("by cpuset", *USAGE) as (pmcd, batch):
        for number in range(jobs):
            batch.add(f"job_{number}", number % CPUS)
        for _ in range(RESTARTS):
            wait_for_jobs(pmcd, jobs)
            time.sleep(2)
            before = pmcd.values("hwperf.job.appeared").items()
            pmcd.terminate()
            wait_for_jobs(pmcd.start(None), jobs)
            kept.append(len(before & pmcd.values("hwperf.job.appeared").items()))
    return [jobs, f"{kept.count(jobs)} of {RESTARTS}"]


def churn_rows() -> Iterator[list[object]]:
    with node("exact") as (pmcd, batch):
        pid = pmcd.agent_pid()
        for done in range(50, 10_001, 50):
            names = [f"job_{number}" for number in range(done - 50, done)]
            for name in names:
                batch.add(name, 0)
            wait_for_jobs(pmcd, 50)
            for name in names:
                batch.end(name)
            wait_for_jobs(pmcd, 0)
            if done in (100, 1000, 5000, 10_000):
                time.sleep(1)
                yield [done, len(kernel.descriptors(pid)), f"{kernel.private_mb(pid):.2f}"]


def main() -> None:
    cases = [("by cpuset", 0), ("by cpuset", 32), ("exact", 2), ("exact", 32)]
    print_table(
        f"With {EVENTS} events and nobody fetching",
        ["Mode", "Jobs", "Wake-ups/s", "% of a core", "A job shows, ms", "Hand-over, ms"],
        (steady_row(mode, jobs) for mode, jobs in cases),
    )
    print_table(
        "Short jobs",
        ["CPU seconds", "Worst error, %", "Wake-ups a job", "Agent's CPU a job, ms"],
        map(short_job_row, [0.3, 3]),
    )
    print_turnover()
    print_table("Restarts of pmcd", ["Jobs", "All kept their totals"], map(restart_row, [32, 2000]))
    print_table("After short jobs", ["Jobs", "Descriptors", "Private memory, MB"], churn_rows())


if __name__ == "__main__":
    main()
