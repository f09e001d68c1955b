"""Real programs in real cgroups, through the agent and pmlogger, each get their own finding."""

import os
import shlex
import subprocess
import sys
import tempfile

import pytest

from harness import cgroups, dropins, wait_for
from harness.reports import report, report_json

MIB, LIMIT_MIB, SECONDS = 1 << 20, 100, 2
CPU = max(os.sched_getaffinity(0))
SPIN = f"timeout {SECONDS} sh -c 'while :; do :; done'"
PYTHON = f"{shlex.quote(sys.executable)} -c"
# For each job, its script, and the findings that it must have.
JOBS = {
    "oom": (f"{PYTHON} 'b\"x\" * {2 * LIMIT_MIB * MIB}'; {SPIN}", ["oom_killed"]),
    "cache": (
        f"dd if=/dev/zero of=cached bs=64k count={LIMIT_MIB * 12}; {SPIN}",
        ["memory_unused"],
    ),
    "spinners": (f"for _ in 1 2 3 4; do {SPIN} & done; wait", ["cpu_wait"]),
    "sync": (f"timeout {SECONDS} dd if=/dev/zero of=synced bs=4k oflag=sync", ["io_wait"]),
    "healthy": (
        f"timeout {SECONDS} {PYTHON} 'held = b\"x\" * {LIMIT_MIB // 2 * MIB}\nwhile True: pass'",
        [],
    ),
}
LIMITED = "oom", "cache", "healthy"


def give_priority(batch):
    """Other work on the CPU would make every job wait for it."""
    for top in batch.tops:
        for name, most in ("cpu.shares", 262_144), ("cpu.weight", 10_000):
            if (top / name).exists():
                (top / name).write_text(str(most))


def run_job(pmcd, batch, name, directory):
    batch.add(f"job_{name}", CPU)
    if name in LIMITED:
        batch.limit_memory(f"job_{name}", LIMIT_MIB * MIB)
        for top in batch.tops:
            for file in "memory.swappiness", "memory.swap.max":
                if (top / f"job_{name}" / file).exists():
                    (top / f"job_{name}" / file).write_text("0")
    joins = "".join(f"echo $$ >{top}/job_{name}/cgroup.procs; " for top in batch.tops)
    subprocess.run(["sh", "-c", joins + JOBS[name][0]], cwd=directory, check=False)
    batch.end(f"job_{name}")
    wait_for(lambda: name in pmcd.values("hwperf.job.ended.id").values(), f"job {name}'s end")


# It gives its jobs a CPU of their own, which other tests would then wait for.
@pytest.mark.serial
def test_real_programs_get_their_findings_and_a_healthy_one_gets_none(pmcd, root):
    unified = cgroups.v2()
    if not (unified and (unified / "io.pressure").exists() and cgroups.cpuset_hierarchy()):
        pytest.skip("needs cgroup v2's pressure files and the cpuset controller")
    configs = {name: pmcd.dir / f"{name}.toml" for name in JOBS}
    for name, config in configs.items():
        # On a busy machine a task waits for its CPU after each write, whatever its priority, and
        # that may be most of its time.
        more = "cpu_wait = 100\nio_wait = 5" if name == "sync" else ""
        config.write_text(f'[report]\nmin_measured = "1s"\n{more}')
    # Unlike /tmp, this is not in memory.
    with (
        cgroups.Batch(("cpu", "cpuacct", "memory")) as batch,
        tempfile.TemporaryDirectory(dir="/var/tmp") as directory,
    ):
        give_priority(batch)
        pmcd.start('[gpu]\nengine = "off"\n[perf]\npresets = []\n' + batch.config())
        dropins.install(pmcd)
        with dropins.default_logger(pmcd, 0.5) as archive:
            for name in JOBS:
                run_job(pmcd, batch, name, directory)
            wait_for(
                lambda: report(name, "-a", archive, "--ended", check=False).returncode == 0,
                "the last final totals",
            )
    results = {name: report_json(name, "-a", archive, "-c", configs[name]) for name in JOBS}
    texts = {name: report(name, "-a", archive, "-c", configs[name]).stdout for name in JOBS}
    print(*texts.values(), sep="\n")
    codes = {name: [it["code"] for it in results[name]["findings"]] for name in JOBS}
    assert codes == {name: expected for name, (_, expected) in JOBS.items()}
    verdicts = {name: it["bottleneck"]["code"] for name, it in results.items() if it["bottleneck"]}
    assert verdicts == {"spinners": "cpu_wait", "sync": "io_wait"}
    assert "fewer cores" not in " ".join(texts["sync"].split())
    cached = results["cache"]["totals"]
    assert cached["memory_resident_peak_bytes"] < 5 * MIB < 70 * MIB < cached["memory_peak_bytes"]
