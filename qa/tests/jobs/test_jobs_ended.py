"""Whole accounts: CPU time and memory up to a job's end, and its final totals in an archive."""

import os
import shutil
import time

import pytest

from harness import cgroups, dropins, kernel, wait_for
from harness.cgroups import (
    ended_runs,
    fake_job,
    let_agent_catch_up,
    wait_for_usage,
    wait_for_values,
)
from harness.pmu import STEADY, steady_node

NO_GPU = '[gpu]\nengine = "off"\n'
EVENTS = '[perf.events]\nfaults = "page-faults"\nclock = "cpu-clock"\n'
PERF = f'{NO_GPU}[perf]\npresets = []\nmin_interval = "0s"\n{EVENTS}'
A, B = (sorted(os.sched_getaffinity(0)) * 2)[:2]
PAGE, MIB = os.sysconf("SC_PAGESIZE"), 1 << 20
ENDED = "hwperf.job.ended"


def only_run(pmcd):
    wait_for(lambda: pmcd.value(f"{ENDED}.count") == 1, "the job's end")
    fetched = pmcd.fetch(ENDED).items()
    return {name[len(ENDED) + 1 :]: value for name, of in fetched for value in of.values()}


def start_with_fake_jobs(pmcd, extra=""):
    pmcd.start(
        f'{NO_GPU}[perf]\npresets = []\n[jobs]\ncgroups = ["{pmcd.dir}/jobs/job_*"]\n{extra}'
    )
    return pmcd.dir / "jobs"


@pytest.mark.parametrize("controllers", [("cpuacct", "memory"), ()], ids=["v1", "v2"])
@pytest.mark.usefixtures("needs_cgroups")
def test_a_burst_just_before_the_end_is_counted_without_a_fetch(pmcd, controllers):
    if not (cgroups.v1("cpuacct") if controllers else cgroups.v2()):
        pytest.skip("that version of cgroups is not mounted")
    with cgroups.Batch(controllers) as batch:
        pmcd.start(PERF + batch.config())
        workloads, used = {}, {}
        for job, cpu in ("job_quick", A), ("job_slow", B):
            batch.add(job, cpu)
            workloads[job] = batch.run(job)
            used[job] = -workloads[job].cpu_seconds()
        wait_for_values(pmcd, "count", {"": 2})
        # By then the jobs are read as seldom as idle ones.
        time.sleep(2)
        for job, workload in workloads.items():
            workload.spin(1)
            used[job] += workload.cpu_seconds()
            workload.stop()
            # One scheduler removes the cgroup at once, and may beat the agent to it.
            if job == "job_slow":
                let_agent_catch_up(pmcd)
            batch.end(job)
        wait_for_values(pmcd, "ended.count", {"": 2})
    for name, nanoseconds in pmcd.values(f"{ENDED}.cpu.time").items():
        job, unread = name.partition("@")[0], pmcd.value(f"{ENDED}.unread_time", name) / 1e9
        assert used[job] * 0.95 - unread < nanoseconds / 1e9 < used.pop(job) * 1.05
        assert unread == 0 or job == "job_quick"
    assert used == {}


def test_time_and_memory_are_fresh_at_each_fetch_and_outlast_the_agent(pmcd, batch):
    pmcd.start(PERF + batch.config())
    batch.add("job_1", A)
    workload = batch.run("job_1")
    before = workload.cpu_seconds()
    assert wait_for_usage(pmcd, "job_1", "memory.used")["memory.limit"] is None
    wait_for_usage(pmcd, "job_1")
    batch.limit_memory("job_1", 300 * MIB)
    workload.fault(100 * MIB // PAGE)
    workload.spin(0.3)
    first = wait_for_usage(pmcd, "job_1")
    assert first["cpu.time"] / 1e9 == pytest.approx(workload.cpu_seconds() - before, rel=0.03)
    assert first["memory.used"] < 16 * MIB < 100 * MIB <= first["memory.peak"] < 116 * MIB
    assert first["memory.limit"] == 300 * MIB
    pmcd.restart_agent()
    second = wait_for_usage(pmcd, "job_1")
    for name in "run", "start", "memory.peak":
        assert second[name] == first[name], name
    # Where both are mounted, cgroup v1 gives nanoseconds and v2 microseconds.
    assert second["cpu.time"] == pytest.approx(first["cpu.time"], abs=1000)
    assert second["appeared"] > first["appeared"]


@pytest.mark.parametrize("mode", ["", "exact = true"])
def test_a_job_that_ends_under_the_lock_keeps_what_it_did_before(pmcd, batch, mode):
    pmcd.start(PERF + batch.config(mode))
    batch.add("job_1", A)
    workload = batch.run("job_1")
    wait_for(lambda: pmcd.values("hwperf.job.event.faults.value"), "its counts")
    workload.fault(20_000)
    asked = time.monotonic_ns()
    with pmcd.locked("cpu"):
        workload.spin(0.5)
        wait_for_usage(pmcd, "job_1")
        batch.end("job_1")
        run = only_run(pmcd)
        assert 0.5e9 < run["lock_time"] < time.monotonic_ns() - asked
        assert run["event.faults.value"] >= 20_000 and run["cpu.time"] > 0.5e9
        assert run["event.all.enabled"] < run["age"] - 0.45e9

        # One that was never measured has no count, not 0.
        batch.add("job_2", A)
        wait_for_values(pmcd, "id", {"job_2": "2"})
        batch.end("job_2")
        wait_for(lambda: pmcd.value(f"{ENDED}.count") == 2, "its end")
        assert len(pmcd.values(f"{ENDED}.event.faults.value")) == 1


def test_an_agent_that_starts_under_the_lock_counts_lock_time(pmcd):
    fake_job(start_with_fake_jobs(pmcd) / "job_1")
    with pmcd.locked("cpu"):
        pmcd.restart_agent()
        wait_for(lambda: pmcd.value("hwperf.job.lock_time", "job_1"), "lock time")


def test_without_a_kernel_peak_the_largest_reading_serves(pmcd):
    job = fake_job(start_with_fake_jobs(pmcd) / "job_1")
    (job / "memory.max").write_text("max\n")
    for used in 500, 200:
        (job / "memory.current").write_text(f"{used}\n")
        wait_for_values(pmcd, "memory.used", {"job_1": used})
    usage = wait_for_usage(pmcd, "job_1", "memory.used")
    assert (usage["memory.peak"], usage["memory.limit"], usage["cpu.time"]) == (500, None, None)


def test_a_run_is_kept_for_keep_ended_and_a_job_that_leaves_the_config_has_not_ended(pmcd):
    jobs = start_with_fake_jobs(pmcd, 'keep_ended = "2s"')
    fake_job(jobs / "job_1")
    fake_job(jobs / "job_2", 1)
    wait_for_values(pmcd, "count", {"": 2})
    ended = time.monotonic()
    shutil.rmtree(jobs / "job_1")
    wait_for_values(pmcd, "count", {"": 1})
    wait_for_values(pmcd, "ended.id", {})
    assert time.monotonic() - ended >= 2
    pmcd.write_config(f'{NO_GPU}[jobs]\ncgroups = ["{jobs}/other_*"]\n')
    wait_for_values(pmcd, "count", {"": 0})
    assert pmcd.value(f"{ENDED}.count") == 0


def test_memory_stays_bounded_under_10_000_short_jobs(pmcd):
    def mb_in_use():
        """Up to a megabyte of freed heap waits to be given back, and a reload does that."""
        for _ in range(2):
            # A reload is counted just before it gives back, so the second proves the first done.
            pmcd.reload(pmcd.config.read_text())
        return kernel.private_mb(pmcd.agent_pid())

    jobs, private_mb = start_with_fake_jobs(pmcd), {}
    for done in range(500, 10_001, 500):
        for number in range(done - 500, done):
            (pmcd.dir / f"draft/job_{number}").mkdir(parents=True)
        (pmcd.dir / "draft").rename(jobs)
        wait_for_values(pmcd, "count", {"": 500})
        shutil.rmtree(jobs.rename(pmcd.dir / "gone"))
        wait_for_values(pmcd, "count", {"": 0})
        if done % 5000 == 0:
            private_mb[done] = mb_in_use()
    print(private_mb)
    assert private_mb[10_000] - private_mb[5000] < 1
    assert pmcd.value(f"{ENDED}.dropped") == 10_000 - 4096
    ids = pmcd.values(f"{ENDED}.id")
    assert len(ids) == 4096 and "9999" in ids.values()


@pytest.fixture
def node(pmcd):
    """Two sockets of 8 CPUs. Gives the directory of its jobs, and the CPUs of the first socket."""
    simulated = steady_node(pmcd)
    simulated.start(NO_GPU + '[jobs]\ncgroups = ["/sys/fs/cgroup/batch/job_*"]\n')
    packages = simulated.root.glob("sys/devices/system/cpu/cpu*/topology/physical_package_id")
    cpus = [file.parts[-3][3:] for file in packages if int(file.read_text()) == 0]
    return simulated.root / "sys/fs/cgroup/batch", cpus


def test_a_job_is_charged_with_its_sockets_if_no_other_job_touches_any(pmcd, node):
    jobs, first_socket = node
    others = [cpu for cpu in map(str, range(16)) if cpu not in first_socket]
    # One CPU is kept for the system, as with CpuSpecList.
    whole = fake_job(jobs / "job_whole", ",".join(first_socket[1:]))
    fake_job(jobs / "job_part", others[0])
    fake_job(jobs / "job_rest", ",".join(others[1:]))
    wait_for_values(pmcd, "uncore.sockets", {"job_whole": 1, "job_part": 0, "job_rest": 0})
    for name in "memory.read", "energy.package":
        wait_for(lambda name=name: pmcd.values(f"hwperf.job.uncore.{name}"), name)
    time.sleep(1.5)
    assert set(pmcd.values("hwperf.job.uncore.energy.package")) == {"job_whole"}
    assert pmcd.value("hwperf.job.uncore.shared_time", "job_part") > 1.5e9
    whole.rename(jobs / "gone")
    run = only_run(pmcd)
    assert (run["uncore.sockets"], run["cpu.count"], run["uncore.shared_time"]) == (1, 7, 0)
    for name in "memory.read", "memory.write", "memory.total", "energy.package", "energy.dram":
        seconds = run[f"uncore.{name.split('.')[0]}.enabled"] / 1e9
        assert seconds > 1.3
        rate = run[f"uncore.{name}"] / seconds
        assert rate == pytest.approx(STEADY[f"hwperf.uncore.{name}"], rel=0.02)
    flops = run["cpu.flops"] / run["cpu.flops_enabled"] * 1e9
    assert flops == pytest.approx(7 * STEADY["hwperf.cpu.flops"], rel=0.02)

    # A job with a socket of its own and a shared one is charged with neither.
    fake_job(jobs / "job_both", ",".join([*first_socket, others[0]]))
    wait_for_values(pmcd, "uncore.sockets", {"job_both": 0, "job_part": 0, "job_rest": 0})
    assert pmcd.values("hwperf.job.uncore.energy.package") == {}


def test_a_requeued_job_is_two_runs_that_a_replay_finds_under_its_name(pmcd, node):
    jobs, _ = node
    dropins.install(pmcd)

    def samples():
        dump = pmcd.run("pmdumplog", archive, "hwperf.job.cpu.flops", check=False).stdout
        return dump.count('"job_7"')

    with pmcd.logger("hwperf.job", "hwperf.lock") as archive:
        for run, cpus in enumerate(["0-3", "0-1"], 1):
            job = fake_job(jobs / "job_7", cpus)
            wait_for_values(pmcd, "cpu.list", {"job_7": cpus})
            enough = samples() + 15
            wait_for(lambda enough=enough: samples() >= enough, "samples of the run", 60)
            job.rename(jobs / f"gone{run}")
            wait_for(lambda run=run: len(ended_runs(pmcd, archive)) == run, "the run's end")
            time.sleep(0.5)
    replayed = dropins.pmval(pmcd, "hwperf.job.cpu.count", "job_7", "-a", archive, "-t", 0.1)
    assert set(replayed) - {None} == {4, 2}
    gflops = dropins.pmval(pmcd, "hwrate.job.gflops", "job_7", "-a", archive, "-t", 0.3)
    assert {round(rate, -1) for rate in gflops if rate} == {40, 20}
    assert all(rate == pytest.approx(round(rate, -1), rel=0.1) for rate in gflops if rate)
    first, second = ended_runs(pmcd, archive)
    assert first["id"] == second["id"] == "7" and first["run"] != second["run"]
    rates = [run["cpu.flops"] / run["cpu.flops_enabled"] for run in (first, second)]
    assert rates == pytest.approx([40, 20], rel=0.02)
