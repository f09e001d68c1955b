"""Jobs of a real Slurm, with the shipped prolog and the agent's default config."""

import contextlib
import sys
import time

import pytest

from harness import NOBODY, slurm, wait_for
from harness.cgroups import ended_runs
from harness.gpu import World

pytestmark = slurm.needed

CLOCK = "hwperf.event.clock.value"
EVENTS = '[perf.events]\nclock = "cpu-clock"\nfaults = "page-faults"\n'
# It ends at its busiest, and says what the kernel has counted for it.
WORK = """
import os, resource, time
while time.process_time() < 2:
    pass
memory = b"x" * (200 << 20)
usage = resource.getrusage(resource.RUSAGE_SELF)
print(usage.ru_utime + usage.ru_stime, flush=True)
os._exit(0)
"""


@pytest.fixture
def cluster(pmcd, root):
    with slurm.cluster(pmcd, f'[gpu]\nengine = "off"\n{EVENTS}') as started:
        yield started


def wait_for_counting(pmcd):
    first = wait_for(lambda: pmcd.values(CLOCK), "counts")
    wait_for(lambda: all(now > first[cpu] for cpu, now in pmcd.values(CLOCK).items()), "growth")


def test_a_job_shows_up_under_its_id(pmcd, cluster):
    job = cluster.submit("grep Cpus_allowed_list /proc/self/status; sleep 300", "--ntasks=1")
    cpus = cluster.wait_for_output(job, "\n").split()[-1]
    name = f"job_{job}"
    wait_for(lambda: pmcd.values("hwperf.job.user") == {name: "nobody"}, "the job")
    assert pmcd.values("hwperf.job.id") == {name: job}
    wait_for(lambda: pmcd.value("hwperf.job.cpu.list", name) == cpus, f"CPUs {cpus}")
    wait_for(lambda: pmcd.value("hwperf.job.event.clock.value", name), "its charge")
    assert pmcd.value("hwperf.lock.count", "cpu") == 0
    cluster.as_user("scancel", job)
    wait_for(lambda: pmcd.value("hwperf.job.count") == 0, "the job to go", 60)


def wait_for_facts(pmcd, job, expected):
    def facts():
        return {name: pmcd.value(f"hwperf.job.{name}", f"job_{job}") for name in expected}

    with contextlib.suppress(TimeoutError):
        wait_for(lambda: facts() == expected, "the facts")
    assert facts() == expected


def test_without_the_prolog_the_facts_come_from_the_first_task(pmcd, root):
    with slurm.cluster(pmcd, '[gpu]\nengine = "off"\n', has_prolog=False) as cluster:
        common = {"user": "nobody", "partition": "main", "cluster": "hwperf", "nodes": 1}
        job = cluster.submit("sleep 300", "--array=3", "--job-name=<b>fold", "--account=chem")
        task = {"name": "<b>fold", "account": "chem", "array_id": f"{job}_3", "cpu.granted": 1}
        wait_for_facts(pmcd, job, common | task)
        cluster.as_user("scancel", job)

        # The step has one of the job's two CPUs.
        step = "srun --ntasks=1 --exact sleep 300"
        cluster.as_user("sh", "-c", f"salloc --ntasks=2 --job-name=try {step} >/dev/null 2>&1 &")
        allocation = {"name": "try", "account": None, "array_id": None, "cpu.granted": 2}
        wait_for_facts(pmcd, int(job) + 1, common | allocation)


def test_an_idle_allocation_has_an_owner_and_a_grant(pmcd, cluster):
    cluster.as_user("salloc", "--no-shell", "--ntasks=2", "--account=chem")
    wait_for_facts(pmcd, 1, {"user": "nobody", "account": "chem", "cpu.granted": 2, "nodes": 1})
    cluster.as_user("scancel", 1)
    wait_for(lambda: pmcd.value("hwperf.job.count") == 0, "the job to go", 60)
    assert list(pmcd.values("hwperf.job.ended.id").values()) == ["1"]


@pytest.mark.parametrize(
    ("wrapper", "options"),
    [("", ["--comment=perflock"]), ("", ["--constraint=perflock"]), ("srun hwperf lock --", [])],
    ids=["comment", "constraint", "srun"],
)
def test_a_job_takes_the_lock_and_scancel_gives_it_back(pmcd, cluster, wrapper, options):
    wait_for_counting(pmcd)
    # The job's very first act sees the counters off.
    fetch = f"pminfo -h {pmcd.host} -f {CLOCK}; echo started; sleep 300"
    job = cluster.submit(f"{wrapper} sh -c '{fetch}'", *options)
    assert "No value(s) available" in cluster.wait_for_output(job, "started")
    assert pmcd.values("hwperf.lock.held") == {"cpu": 1, "gpu": 1}
    holders = "hwperf.lock.holder.uid"
    wait_for(lambda: list(pmcd.values(holders).values()) == [NOBODY], "the holder's name")
    cluster.as_user("scancel", job)
    pmcd.wait_for_held(False)
    wait_for_counting(pmcd)
    wait_for(cluster.is_idle, "an idle node, not a drained one", 60)
    assert pmcd.values(holders) == {}


def test_a_short_job_is_whole_in_the_archive(pmcd, cluster):
    (cluster.dir / "work/work.py").write_text(WORK)
    with pmcd.logger("hwperf.job", interval="12 sec") as archive:
        job = cluster.submit(f"exec {sys.executable} work.py", "--ntasks=1", "--mem=400M")
        cpu_seconds = float(cluster.wait_for_output(job, "\n"))
        [run] = wait_for(lambda: ended_runs(pmcd, archive), "the next sample", 60)
    assert (run["id"], run["user"], run["cpu.count"]) == (job, "nobody", 1)
    assert run["cpu.time"] / 1e9 == pytest.approx(cpu_seconds, rel=0.05)
    assert 200 << 20 < run["memory.peak"] < 240 << 20
    assert 0 < run["memory.resident_peak"] < run["memory.peak"] and run["memory.oom_kills"] == 0
    assert run["memory.limit"] == 400 << 20
    assert run["event.faults.value"] > 0


def test_the_oom_kills_of_steps_and_of_the_script_are_counted(pmcd, cluster):
    (cluster.dir / "work/work.py").write_text(WORK.replace("< 2:", "< 0.3:"))
    work = f"{sys.executable} work.py"
    job = cluster.submit(f"srun {work}; srun {work}; exec {work}", "--ntasks=1", "--mem=100M")
    cluster.wait_for_end(job)
    kills = wait_for(lambda: pmcd.values("hwperf.job.ended.memory.oom_kills"), "the job's end")
    assert list(kills.values()) == [3]


def test_a_requeued_job_is_two_runs(pmcd, cluster):
    job = cluster.submit("echo run ${SLURM_RESTART_COUNT:-0}; sleep 300", "--requeue")
    cluster.wait_for_output(job, "run 0")
    cluster.as_user("scontrol", "requeue", job)
    wait_for(lambda: pmcd.value("hwperf.job.ended.count") == 1, "the first run's end", 60)

    def runs_again():
        # Slurm puts a requeued job off by two minutes, once the first run has been cleaned up.
        cluster.as_user("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)
        time.sleep(0.5)
        return "run 1" in (cluster.dir / f"work/slurm-{job}.out").read_text()

    wait_for(runs_again, "the second run", 200)
    cluster.as_user("scancel", job)
    wait_for(lambda: pmcd.value("hwperf.job.ended.count") == 2, "the second run's end", 60)
    assert list(pmcd.values("hwperf.job.ended.id").values()) == [job, job]
    assert sorted(pmcd.values("hwperf.job.ended.restarts").values()) == [0, 1]


def test_a_gpu_that_is_reserved_and_never_opened_shows_with_no_config(pmcd, root):
    with World(pmcd.dir, gpus=slurm.GPUS) as world, slurm.cluster(pmcd, world.config()) as cluster:
        jobs = [cluster.submit("sleep 300", "--gres=gpu:1", "--ntasks=1") for _ in range(2)]
        # Slurm counts by device file, and the simulated boards' minors run against their indexes.
        reserved = {f"job_{jobs[0]}": "gpu1", f"job_{jobs[1]}": "gpu0"}
        wait_for(lambda: pmcd.values("hwperf.job.gpu.reserved") == reserved, f"{reserved}", 60)
        cluster.as_user("scancel", *jobs)
        wait_for(lambda: pmcd.value("hwperf.job.ended.count") == 2, "their ends", 60)
        assert sorted(pmcd.values("hwperf.job.ended.gpu.reserved").values()) == ["gpu0", "gpu1"]
        assert list(pmcd.values("hwperf.job.ended.gpu.opened").values()) == ["", ""]
        files = "find", "/run/hwperf-gpus", "-type", "f"
        wait_for(lambda: not cluster.as_user(*files).stdout, "the epilogs")
