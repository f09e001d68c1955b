"""Reports of real jobs on two booted nodes, against `sacct`, `getrusage` and the jobs' cgroups.

Each test has a function that runs its jobs. Those of all selected tests run side by side, once with
Slurm's defaults and once with the recipe, and the tests then read pmlogger's archives.

A job's first program runs for some seconds. The agent limits the CPU time that it spends in search
of a job's first task, and under emulation that allows it only about one look a second.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest

from harness import node_jobs, reports
from harness.node_jobs import Job, as_user, documented, salloc, sbatch, wait_until
from harness.nodes import DIR, NODE1, NODE2, NODES

pytestmark = pytest.mark.skipif(
    not os.environ.get("HWPERF_TEST_NODE"), reason="opt-in: qa/check node sets HWPERF_TEST_NODE"
)

MIB = 1 << 20
# Each node sets its clock from a hardware clock that has whole seconds, and so has sacct.
CLOCK_SECONDS = 3
# What a cgroup may use after watch-jobs has last read it.
UNWATCHED_SECONDS = 1
# Slurm ends a job first, and then removes it from its nodes.
CLEAN_UP_SECONDS = 30
SUSPENDED_SECONDS = 15
# A task's own peak may be that of the slurmstepd from which it was forked.
FORKED_BYTES = 6 * MIB
SCOPE = "/sys/fs/cgroup/system.slice/*slurmstepd.scope"

STARTERS = {}
RUNS_LAST = "test_a_reboot_right_after_a_job"


def runs_for(test):
    """Registers the function that runs a test's jobs. The test gets its result as `jobs`."""
    return lambda start: STARTERS.setdefault(test, start)


@dataclass
class Cluster:
    setup: str
    jobs: dict = field(default_factory=dict)
    accounting: dict = field(default_factory=dict)
    cgroup_cpu_seconds: dict = field(default_factory=dict)

    @property
    def has_recipe(self):
        return self.setup == "recipe"

    def text(self, *arguments, **options):
        place = "-a", DIR / self.setup, "-c", DIR / "report.toml"
        return reports.report(*arguments, *place, **options)

    def report(self, *arguments):
        print(self.text(*arguments).stdout)
        return json.loads(self.text(*arguments, "--json").stdout)


@pytest.fixture(scope="module", params=["defaults", "recipe"])
def cluster(request):
    cluster = Cluster(request.param)
    # How long a job waits under emulation depends on the host, and a wait replaces other findings.
    no_waits = "cpu_wait = 100\nio_wait = 100\nmemory_wait = 100\n"
    (DIR / "report.toml").write_text(f'[report]\nmin_measured = "5s"\n{no_waits}')
    items = (item for item in request.session.items if hasattr(item, "callspec"))
    tests = {item.originalname for item in items if item.callspec.id == cluster.setup}

    def run_side_by_side(tests):
        with ThreadPoolExecutor(len(STARTERS)) as pool:
            for test in sorted(tests & set(STARTERS)):
                cluster.jobs[test] = pool.submit(STARTERS[test], cluster)
        node_jobs.wait_for_idle_nodes()

    node_jobs.configure(cluster.setup)
    run_side_by_side(tests - {RUNS_LAST})
    run_side_by_side(tests & {RUNS_LAST})
    cluster.accounting = node_jobs.accounting()
    cluster.cgroup_cpu_seconds = node_jobs.cgroup_cpu_seconds()
    node_jobs.collect_archives(DIR / cluster.setup)
    return cluster


@pytest.fixture
def jobs(cluster, request):
    return cluster.jobs[request.node.originalname].result()


def assert_cpu_time_is_the_kernels(cluster, report, job, run=None):
    """`run` chooses one cgroup of a job that had one for each run."""
    reported = {node["name"]: node["totals"]["cpu_seconds"] for node in report["nodes"]}
    for node in NODES:
        cgroups = cluster.cgroup_cpu_seconds.get((job.number, node.name), [])
        cgroups = cgroups if run is None else cgroups[run : run + 1]
        print(f"{node.name}: {reported.get(node.name)} s reported, and {cgroups} in its cgroups")
        margin = UNWATCHED_SECONDS * len(cgroups)
        expected = pytest.approx(sum(cgroups), abs=margin) if cgroups else None
        assert reported.get(node.name) == expected


def assert_agrees(cluster, report, job, loads=None, run=None):
    """Holds a report against what Slurm and the job's programs say of one of its runs."""
    loads = job.loads if loads is None else loads
    accounted, facts = cluster.accounting[job.number][run or 0], report["job"]
    print(accounted, *loads, sep="\n")
    assert facts["id"] == str(job.number)
    assert (facts["user"], facts["cluster"]) == (accounted.user, "test")
    assert (facts["name"], facts["allocated_nodes"]) == (accounted.name, accounted.nodes)
    assert not facts["running"] and len(report["runs"]) == len(cluster.accounting[job.number])
    assert accounted.start - CLOCK_SECONDS <= facts["start"]
    assert facts["start"] <= min(load["start"] for load in loads) + CLOCK_SECONDS
    assert facts["end"] >= max(load["end"] for load in loads) - CLOCK_SECONDS
    assert facts["end"] <= accounted.end + CLEAN_UP_SECONDS
    nodes = {node["name"]: node["totals"] for node in report["nodes"]}
    assert_cpu_time_is_the_kernels(cluster, report, job, run)
    for name, totals in nodes.items():
        own = [load for load in loads if load["node"] == name]
        used = sum(load["cpu_seconds"] for load in own)
        assert totals["cpu_seconds"] >= 0.98 * used
        peak = max((load["peak_bytes"] for load in own), default=0)
        assert peak - FORKED_BYTES <= totals["memory_peak_bytes"] <= peak + 40 * MIB


def codes(report):
    return {finding["code"] for finding in report["findings"]}


def core_seconds_judged(report):
    return report["totals"]["cpu_seconds"] / report["totals"]["cpu_percent"] * 100


def seconds(report):
    return report["job"]["end"] - report["job"]["start"]


@runs_for("test_steps")
def run_steps(_):
    script = "srun load 6 100; sleep 8; srun --nodes=1 --ntasks=1 --nodelist=node2 load 1"
    return sbatch("ada", script, "--nodes=2 --job-name=fold --account=chem")


def test_steps(cluster, jobs):
    report = cluster.report(jobs.number)
    assert len(jobs.loads) == 3
    assert_agrees(cluster, report, jobs)
    facts = report["job"]
    assert (facts["nodes"], facts["cpus"], facts["account"]) == (2, 2, "chem")
    assert report["totals"]["cpu_seconds"] >= 0.98 * 13
    assert cluster.report(f"{jobs.number}.0")["totals"] == report["totals"]


@runs_for("test_salloc")
def run_salloc(_):
    steps = "srun -n1 --exact load 8 100; sleep 8; srun -n1 --exact load 1"
    return salloc("ada", steps, "--nodelist=node2 -N1 -n2 --job-name=try")


def test_salloc(cluster, jobs):
    report = cluster.report(jobs.number)
    assert len(jobs.loads) == 2
    assert_agrees(cluster, report, jobs)
    assert report["job"]["cpus"] == 2
    assert codes(report) & {"cpu_idle", "cpu_serial"}


@runs_for("test_an_array")
def run_array(_):
    return sbatch("bob", "echo task $SLURM_ARRAY_TASK_ID; load $SLURM_ARRAY_TASK_ID", "-a 6,9")


def test_an_array(cluster, jobs):
    for task in 6, 9:
        report = cluster.report(f"{jobs.number}_{task}")
        job = Job(int(report["job"]["id"]))
        assert f"task {task}\n" in job.output
        assert report["job"]["array_id"] == f"{jobs.number}_{task}"
        assert_agrees(cluster, report, job)
    assert len(cluster.report("--array", jobs.number)["jobs"]) == 2


@runs_for("test_a_job_that_forgot_srun")
def run_without_srun(_):
    return sbatch("ada", "load 10", "--nodes=2")


def test_a_job_that_forgot_srun(cluster, jobs):
    report = cluster.report(jobs.number)
    assert_agrees(cluster, report, jobs)
    if cluster.has_recipe:
        assert (report["job"]["nodes"], report["job"]["cpus"]) == (2, 2)
        assert codes(report) & {"cpu_serial", "cpu_idle", "imbalance"}
    else:
        assert "1 of 2 nodes" in cluster.text(jobs.number).stdout
        assert (report["job"]["nodes"], report["totals"]["cpu_seconds"]) == (1, None)


@runs_for("test_an_idle_allocation")
def run_idle(_):
    return salloc("bob", "sleep 20", "--nodes=2 --account=bio")


def test_an_idle_allocation(cluster, jobs):
    if not cluster.has_recipe:
        # Slurm tells its nodes nothing of such a job.
        assert cluster.text(jobs.number, check=False).returncode == 1
        return
    report, [accounted] = cluster.report(jobs.number), cluster.accounting[jobs.number]
    facts = report["job"]
    assert (facts["user"], facts["account"]) == (accounted.user, "bio")
    assert (facts["nodes"], facts["allocated_nodes"], facts["cpus"]) == (accounted.nodes, 2, 2)
    assert 20 <= seconds(report) <= accounted.end - accounted.start + CLEAN_UP_SECONDS
    assert_cpu_time_is_the_kernels(cluster, report, jobs)
    assert "cpu_idle" in codes(report)


@runs_for("test_a_requeue")
def run_requeued(_):
    script = '[ "$SLURM_RESTART_COUNT" ] && exec load 6; load 10; sleep 1000'
    job = sbatch("ada", script, "--requeue --nodelist=node1")
    job.wait_for_output("cpu_seconds")
    NODE1.run(f"scontrol requeue {job.number}")
    # Slurm puts the next run off by two minutes.
    wait_until(f'[ "$(squeue --noheader --jobs={job.number} --format=%T)" = PENDING ]')
    NODE1.run(f"scontrol update JobId={job.number} StartTime=now+3")
    return job


def test_a_requeue(cluster, jobs):
    assert len(jobs.loads) == len(cluster.accounting[jobs.number]) == 2
    for run, load in enumerate(jobs.loads):
        report = cluster.report(jobs.number, "--run", run + 1)
        assert_agrees(cluster, report, jobs, [load], run)
    assert cluster.report(jobs.number) == report


WAIT_FOR_GO = "echo started; until [ -e $SLURM_JOB_ID.go ]; do sleep 1; done"


@runs_for("test_a_suspended_job")
def run_suspended(_):
    job = sbatch("bob", f"{WAIT_FOR_GO}; load 5", "--nodelist=node1")
    job.wait_for_output("started")
    NODE1.run(f"scontrol suspend {job.number}")
    wait_until(f"grep -qrx --include=cgroup.events 'frozen 1' {SCOPE}/job_{job.number}")
    NODE1.run(f"sleep {SUSPENDED_SECONDS}; touch /share/{job.number}.go")
    NODE1.run(f"scontrol resume {job.number}")
    return job


def test_a_suspended_job(cluster, jobs):
    report = cluster.report(jobs.number)
    assert_agrees(cluster, report, jobs)
    assert report["job"]["cpus"] == 1
    assert 5 <= core_seconds_judged(report) <= seconds(report) - 0.9 * SUSPENDED_SECONDS


@runs_for("test_a_shared_node")
def run_on_one_node(_):
    busy = sbatch("ada", f"{WAIT_FOR_GO}; load 12 200", "--nodelist=node2 --ntasks=1")
    idle = sbatch("bob", f"{WAIT_FOR_GO}; load 1; sleep 11", "--nodelist=node2 -N1 -n2")
    for job in busy, idle:
        job.wait_for_output("started")
    NODE1.run(f"touch /share/{busy.number}.go /share/{idle.number}.go")
    return busy, idle


def test_a_shared_node(cluster, jobs):
    busy, idle = (cluster.report(job.number) for job in jobs)
    for job, report, cpus in zip(jobs, [busy, idle], [1, 2], strict=True):
        assert_agrees(cluster, report, job)
        assert report["job"]["cpus"] == cpus
        assert core_seconds_judged(report) == pytest.approx(cpus * seconds(report), rel=0.1)
    assert "cpu_serial" not in codes(busy)
    assert "cpu_idle" in codes(idle)
    assert busy["totals"]["memory_limit_bytes"] == (400 * MIB if cluster.has_recipe else None)


@runs_for("test_a_job_that_runs_out_of_memory")
def run_out_of_memory(_):
    return sbatch("ada", "load 6; srun load 1 150", "--nodelist=node1 --mem=100M")


def test_a_job_that_runs_out_of_memory(cluster, jobs):
    report = cluster.report(jobs.number)
    # By default Slurm sets no limit, and both programs then come to their ends.
    assert len(jobs.loads) == (1 if cluster.has_recipe else 2)
    assert bool(report["totals"]["oom_kills"]) == cluster.has_recipe
    first = [finding["code"] for finding in report["findings"][:1]]
    assert (first == ["oom_killed"]) == cluster.has_recipe


@runs_for("test_page_cache_is_not_resident")
def run_dd(_):
    script = "load 6; dd if=/dev/zero of=/var/tmp/cached bs=64k count=2400; rm /var/tmp/cached"
    return sbatch("bob", script, "--nodelist=node2 --mem=100M")


def test_page_cache_is_not_resident(cluster, jobs):
    report = cluster.report(jobs.number)
    totals = report["totals"]
    assert totals["memory_resident_peak_bytes"] < 20 * MIB < 80 * MIB < totals["memory_peak_bytes"]
    assert ("memory_unused" in codes(report)) == cluster.has_recipe
    assert totals["oom_kills"] == 0 and totals["io_wait_percent"] is not None


@runs_for("test_a_heterogeneous_job")
def run_components(_):
    options = "--nodelist=node1 --job-name=both : --nodelist=node2 --job-name=both -c2"
    return sbatch("ada", "srun load 6 : load 9", options)


def test_a_heterogeneous_job(cluster, jobs):
    for offset in 0, 1:
        report = cluster.report(f"{jobs.number}+{offset}")
        [load] = [load for load in jobs.loads if load["node"] == f"node{offset + 1}"]
        assert_agrees(cluster, report, Job(jobs.number + offset), [load])
        assert report["job"]["cpus"] == offset + 1


@runs_for("test_the_documented_job")
def run_documented(_):
    return Job(int(as_user("bob", f"{documented('job=')}echo $job").split()[-1]))


def test_the_documented_job(cluster, jobs):
    report = cluster.report(jobs.number)
    assert_cpu_time_is_the_kernels(cluster, report, jobs)
    [node] = [node for node in NODES if node.name == report["nodes"][0]["name"]]
    text = as_user("bob", f"job={jobs.number}\n{documented('hwperf report')}", node)
    assert f"Job {jobs.number}" in text and "2 cores" in text, text


@runs_for("test_a_job_that_asks_for_the_counters")
def run_with_lock(cluster):
    job = sbatch("ada", f"{WAIT_FOR_GO}; load 1", "--comment=perflock --nodelist=node1")
    job.wait_for_output("started")
    holders = 'pminfo -f hwperf.lock.holder.pid | sed -n "s/.* value //p"'
    if cluster.has_recipe:
        wait_until(f'[ "$({holders})" ]')
    seen = NODE1.run(f"for pid in $({holders}); do ps -o user=,cgroup:200= -p $pid; done")
    NODE1.run(f"touch /share/{job.number}.go")
    wait_until(f'[ -z "$({holders})" ]')
    return job, seen.split()


def test_a_job_that_asks_for_the_counters(cluster, jobs):
    job, holder = jobs
    report = cluster.report(job.number)
    assert_agrees(cluster, report, job)
    assert bool(holder) == bool(report["totals"]["lock_seconds"]) == cluster.has_recipe
    if cluster.has_recipe:
        user, cgroup = holder
        assert user == "ada" and f"/system.slice/hwperf-job-{job.number}-" in cgroup


@runs_for(RUNS_LAST)
def run_before_reboot(_):
    job = sbatch("ada", "load 6 50", "--hold --nodelist=node2")
    # With pmlogger stopped, no sample can fall between the job's end and the reboot.
    NODE2.reboot(f"""
        systemctl stop pmlogger
        scontrol release {job.number}
        until [ "$(squeue -h --states=all -j {job.number} -o %T)" = COMPLETED ]; do sleep 1; done
    """)
    return job


def test_a_reboot_right_after_a_job(cluster, jobs):
    assert_agrees(cluster, cluster.report(jobs.number), jobs)
