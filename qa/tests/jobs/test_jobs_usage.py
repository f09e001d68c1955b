"""Jobs' resident memory, OOM kills, waits and top-down counts."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

import pytest

from harness import cgroups, kernel, wait_for
from harness.cgroups import let_agent_catch_up, wait_for_usage, wait_for_values
from harness.pmu import RAW, steady_node

CONFIG = '[gpu]\nengine = "off"\n[perf]\npresets = []\n'
MIB = 1 << 20
CPU = min(os.sched_getaffinity(0))
# At each line of input it frees what it holds, and takes so many MiB of private and shared memory.
HOLDER = """
import mmap, sys
for line in sys.stdin:
    held = []
    for size, kind in zip(map(int, line.split()), (mmap.MAP_PRIVATE, mmap.MAP_SHARED)):
        held.append(mmap.mmap(-1, size << 20, kind))
        held[-1][::4096] = bytes(size << 8)
    print(flush=True)
"""


@pytest.fixture
def disk():
    """Unlike /tmp, this is never a tmpfs, whose files are shared memory."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        yield directory


def start(batch, cgroup, *command):
    """Starts a program that is in the cgroup from its first instruction."""
    files = [top / cgroup / "cgroup.procs" for top in batch.tops]
    enter = "".join(f"echo $$ >{file}; " for file in files)
    command = ["sh", "-ec", f'{enter} exec "$@"', "sh", *command]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def hold(holder, sizes=""):
    holder.stdin.write(f"{sizes}\n".encode())
    return holder.stdout.readline()


def restart(pmcd, batch):
    pmcd.halt()
    pmcd.start(CONFIG + batch.config())


def ended(pmcd, job):
    def fetch():
        fetched = pmcd.fetch("hwperf.job.ended")
        run = next((run for run in fetched["hwperf.job.ended.id"] if f"{job}@" in run), None)
        return run and {n.removeprefix("hwperf.job.ended."): v.get(run) for n, v in fetched.items()}

    return wait_for(fetch, f"the end of {job}")


def test_resident_memory_leaves_out_cached_files_and_its_peak_is_kept(pmcd, batch, disk):
    pmcd.start(CONFIG + batch.config())
    batch.add("job_1", CPU)
    with start(batch, "job_1", sys.executable, "-c", HOLDER) as holder:
        hold(holder, "48 32")
        write = "dd", "if=/dev/zero", f"of={disk}/f", "bs=1M", "count=150"
        start(batch, "job_1", *write).communicate()
        job = wait_for_usage(pmcd, "job_1", "memory.resident")
        # A machine that is short of memory keeps only a part of the file cached.
        assert 80 * MIB < job["memory.resident"] < 100 * MIB < job["memory.peak"]
        hold(holder)
        restart(pmcd, batch)
        job = wait_for_usage(pmcd, "job_1", "memory.resident")
        assert job["memory.resident"] < 20 * MIB < 80 * MIB < job["memory.resident_peak"]
    batch.end("job_1")
    job = ended(pmcd, "job_1")
    assert 80 * MIB < job["memory.resident_peak"] < 100 * MIB and job["memory.oom_kills"] == 0


def add_step(batch, step):
    batch.add(f"job_1/{step}")
    batch.add(task := f"job_1/{step}/task_0")
    holder = start(batch, task, sys.executable, "-c", HOLDER)
    hold(holder)
    return holder


def test_oom_kills_outlast_their_steps_and_a_restart(pmcd, batch):
    pmcd.start(CONFIG + batch.config())
    batch.add("job_1", CPU)
    batch.add("job_2", CPU)
    batch.limit_memory("job_1", 100 * MIB)
    for name in "memory.swappiness", "memory.swap.max":
        for file in filter(os.path.exists, (top / "job_1" / name for top in batch.tops)):
            file.write_text("0")
    with add_step(batch, "step_batch"):
        for number in 1, 2:
            with add_step(batch, f"step_{number}") as step:
                if cgroups.v1("memory"):
                    wait_for(lambda: step.pid in watched_by(pmcd), "a watch on the step's process")
                hold(step, "300")
                assert step.wait() == -signal.SIGKILL
            let_agent_catch_up(pmcd)
            batch.end(f"job_1/step_{number}")
            wait_for_values(pmcd, "memory.oom_kills", {"job_1": number, "job_2": 0})
            if number == 1:
                restart(pmcd, batch)
    batch.end("job_1")
    assert ended(pmcd, "job_1")["memory.oom_kills"] == 2


def watched_by(pmcd):
    """The processes for which the agent has a pidfd."""
    agent, pids = pmcd.agent_pid(), set()
    for number, target in kernel.descriptors(agent).items():
        with suppress(FileNotFoundError), open(f"/proc/{agent}/fdinfo/{number}") as info:
            if "pidfd" in target:
                pids.update(map(int, re.findall(r"(?m)^Pid:\s*(\d+)", info.read())))
    return pids


def test_waits_are_those_of_the_kernel(pmcd, batch, disk):
    if not cgroups.v2() or not os.path.exists("/proc/pressure/cpu"):
        pytest.skip("needs cgroup v2, and a kernel that keeps pressure stall information")
    pmcd.start(CONFIG + batch.config())
    spin = "import time\nwhile time.process_time() < 0.2: pass"
    write = "dd", "if=/dev/zero", f"of={disk}/f", "bs=64k", "count=300", "oflag=dsync"
    for job, commands in ("job_cpu", [(sys.executable, "-c", spin)] * 3), ("job_io", [write]):
        batch.add(job, CPU)
        for process in [start(batch, job, *command) for command in commands]:
            process.communicate()

        def kernels(resource, job=job):
            text = (cgroups.v2() / batch.tops[0].name / job / f"{resource}.pressure").read_text()
            return int(re.search(r"some .*total=(\d+)", text)[1]) * 1000

        def agree(job=job):
            served = wait_for_usage(pmcd, job, "wait.cpu")
            waits = {f"wait.{name}": kernels(name) for name in ("cpu", "io", "memory")}
            return waits.items() <= served.items() and waits

        waits = wait_for(agree, f"the kernel's waits for {job}")
        batch.end(job)
        assert waits.items() <= ended(pmcd, job).items()
        assert waits[f"wait.{job.removeprefix('job_')}"] > (0.3e9 if job == "job_cpu" else 0)


def test_the_files_of_cgroup_v2_are_read_and_steps_add_up(pmcd, fake_slurm):
    """The files are as Linux 6.12 writes them, cut down to the keys that look alike."""

    def run_step(anonymous):
        job = fake_slurm.start("job_1", fake_slurm.task(1, {}))
        stat = f"anon {anonymous}\nfile 900\nshmem 50\nanon_thp 7\nshmem_thp 3\ninactive_anon 9"
        fake_slurm.write(job / "memory.stat", stat)
        fake_slurm.write(job / "memory.events", "max 9\noom 5\noom_kill 2\noom_group_kill 1")
        line = "avg10=0.00 avg60=0.00 avg300=0.00 total="
        fake_slurm.write(job / "cpu.pressure", f"some {line}7\nfull {line}3")
        fake_slurm.write(job / "memory.current", 1000)
        wait_for_values(pmcd, "memory.resident", {"job_1": anonymous + 50})

    fake_slurm.prolog(1, 1000)
    run_step(100)
    wait_for_values(pmcd, "wait.cpu", {"job_1": 7000})
    fake_slurm.end("job_1")
    wait_for_values(pmcd, "memory.resident", {})
    run_step(20)
    job = wait_for_usage(pmcd, "job_1", "wait.cpu")
    expected = {"memory.resident_peak": 150, "memory.oom_kills": 4, "wait.cpu": 14_000}
    assert (expected | {"wait.io": None, "wait.memory": None}).items() <= job.items()


def test_a_job_is_charged_with_top_down_and_scalar_flops(pmcd):
    node = steady_node(pmcd)
    # The masks are those of Linux's arch/x86/events/intel/core.c.
    shares = {
        "slots": (0x04, 1),
        "retiring": (0x80, 0.4),
        "bad_speculation": (0x81, 0.1),
        "frontend_bound": (0x82, 0.2),
        "backend_bound": (0x83, 0.3),
        "heavy_operations": (0x84, 0.04),
        "branch_mispredicts": (0x85, 0.08),
        "fetch_latency": (0x86, 0.15),
        "memory_bound": (0x87, 0.25),
    }
    for mask, share in shares.values():
        node.rule(RAW, mask << 8, rate=share * 10e9)
    job = cgroups.fake_job(node.root / "sys/fs/cgroup/batch/job_1", "0-3")
    node.start('[gpu]\nengine = "off"\n[jobs]\ncgroups = ["/sys/fs/cgroup/batch/job_*"]\n')

    def has_true_rates(job):
        time = job["cpu.topdown.enabled"]
        rates = {name: (job[f"cpu.topdown.{name}"] or 0) / (time or 1) for name in shares}
        rates["scalar"] = (job["cpu.scalar_flops"] or 0) / (job["cpu.flops_enabled"] or 1)
        expected = {name: 4 * 10 * share for name, (_, share) in shares.items()} | {"scalar": 4 * 2}
        return rates == pytest.approx(expected, rel=0.01)

    # Groups are read a moment apart, so this waits until that no longer shows.
    wait_for(lambda: has_true_rates(wait_for_usage(pmcd, "job_1", "cpu.cycles")), "the rates")
    job.rename(node.root / "gone")
    final = ended(pmcd, "job_1")
    assert final["cpu.topdown.enabled"] > 0 and final["cpu.scalar_flops"] > 0
    for name, (_, share) in shares.items():
        assert final[f"cpu.topdown.{name}"] / final["cpu.topdown.slots"] == pytest.approx(
            share, 0.01
        )
