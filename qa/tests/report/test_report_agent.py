"""Reports from what the real agent and pmlogger have recorded."""

import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
from pytest import approx

from harness import NOBODY, REPO, cgroups, cuda, dropins, reports, run, slurm, users, wait_for
from harness.cgroups import ended_runs, fake_job, let_agent_catch_up
from harness.downloads import Unavailable
from harness.fullnode import FullNode
from harness.jetson import Board
from harness.pmu import STEADY
from harness.reports import report, report_json

CONFIG = '[gpu]\nengine = "off"\n[perf]\npresets = []\n[perf.events]\nfaults = "page-faults"\n'
CPUS = (sorted(os.sched_getaffinity(0)) * 2)[:2]
PAGE, MIB = os.sysconf("SC_PAGESIZE"), 1 << 20
# It waits to be seen, works until it has used 3 s, and says what the kernel has charged it with.
SLURM_JOB = """
import mmap, resource, time
time.sleep(1)
for _ in range(10):
    with mmap.mmap(-1, 10_000 * mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(10_000)
while time.process_time() < 3:
    pass
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.process_time(), "done")
"""


def faults_of_the_machine():
    return int(re.search(r"pgfault (\d+)", Path("/proc/vmstat").read_text())[1])


def whole_report(job, archive):
    """Once the logger, which is still writing, has taken the job's final totals."""

    def finished():
        time.sleep(0.5)
        done = report(job, "-a", archive, "--json", check=False)
        result = json.loads(done.stdout or "null")
        return result if result and result["nodes"][0]["final_totals"] else None

    return wait_for(finished, f"job {job} in the archive", 90)


@pytest.mark.parametrize("is_exact", [True, False], ids=["exact", "by_cpuset"])
def test_jobs_of_3_s_are_whole_in_the_archive_and_report_of_a_6_s_logger(pmcd, root, is_exact):
    if not cgroups.cpuset_hierarchy() or len(set(CPUS)) < 2:
        pytest.skip("needs the cpuset controller and two CPUs")
    cpus, pages = dict(zip("12", CPUS, strict=True)), {"1": 60_000, "2": 30_000}
    events = CONFIG.replace("presets = []", 'presets = []\nmin_interval = "0s"')
    events += 'clock = "cpu-clock"\n'
    with cgroups.Batch() as batch:
        pmcd.start(events + batch.config(f"exact = {json.dumps(is_exact)}"))
        dropins.install(pmcd)
        with dropins.default_logger(pmcd, 6) as archive:
            node_before, start = pmcd.values("hwperf.event.faults.value"), time.time()
            workloads, seconds = {}, {}
            for job, cpu in cpus.items():
                batch.add(f"job_{job}", cpu)
                workloads[job] = batch.run(f"job_{job}", NOBODY)
                seconds[job] = -workloads[job].cpu_seconds()
            wait_for(lambda: len(pmcd.values("hwperf.job.event.faults.value")) == 2, "the jobs")
            for job, workload in workloads.items():
                workload.fault(pages[job])
                workload.spin(1.2)
            for job, workload in workloads.items():
                seconds[job] += workload.cpu_seconds()
                workload.stop()
            let_agent_catch_up(pmcd)
            for job in workloads:
                batch.end(f"job_{job}")
            wait_for(lambda: pmcd.value("hwperf.job.ended.count") == 2, "their ends")
            node, end = pmcd.values("hwperf.event.faults.value"), time.time()
            results = {job: whole_report(job, archive) for job in pages}
    runs = {ended["id"]: ended for ended in ended_runs(pmcd, archive)}
    for job, cpu in cpus.items():
        ended, result, totals = runs[job], results[job], results[job]["totals"]
        assert (ended["user"], ended["cpu.list"], ended["lock_time"]) == ("nobody", str(cpu), 0)
        assert start - 0.1 < ended["start"] < ended["end"] - 2.4 < end - 2.4
        assert 2.4e9 < ended["event.all.enabled"] < ended["age"] * 1.05
        assert (result["job"]["user"], result["findings"]) == ("nobody", [])
        assert totals["coverage_percent"] > 50 and totals["flops"] is None
        for used in ended["cpu.time"] / 1e9, totals["cpu_seconds"]:
            assert used == approx(seconds[job], rel=0.05)
        for peak in ended["memory.peak"], totals["memory_peak_bytes"]:
            assert pages[job] * PAGE < peak < pages[job] * PAGE + 16 * MIB
        # By cpuset, whatever else runs on the CPU is charged too.
        most = pages[job] * 1.05 if is_exact else node[f"cpu{cpu}"] - node_before[f"cpu{cpu}"]
        for faults in ended["event.faults.value"], totals["events"]["faults"]:
            assert pages[job] <= faults <= most


@slurm.needed
def test_a_slurm_job_as_its_own_user_reports_it(pmcd, root):
    with slurm.cluster(pmcd, CONFIG) as cluster:
        dropins.install(pmcd)
        (pmcd.dir / "job.py").write_text(SLURM_JOB)
        with dropins.default_logger(pmcd, 12) as archive:
            others = -faults_of_the_machine()
            job = cluster.submit(f"{sys.executable} {pmcd.dir}/job.py", "--ntasks=1", "--mem=200M")
            faults, seconds = map(float, cluster.wait_for_output(job, "done").split()[:2])
            cluster.wait_for_end(job)
            others += faults_of_the_machine() - faults
            expected = whole_report(job, archive)
    command = users.public_tool(pmcd), "report", job, "-a", archive, "--json"
    result = json.loads(run(*command, user=NOBODY, group=NOBODY, env=reports.ENV, cwd="/").stdout)
    totals = result["totals"]
    print(totals["cpu_seconds"], seconds, totals["events"], faults, others)
    assert totals == expected["totals"] and result["job"]["user"] == "nobody"
    assert totals["cpu_seconds"] == approx(seconds, rel=0.05)
    assert 0.95 * faults < totals["events"]["faults"] < 1.05 * faults + others
    assert totals["memory_limit_bytes"] == 200 << 20


def test_a_job_across_a_lock_a_restart_and_a_change_of_archive(pmcd):
    """The simulated CPUs count at a steady rate, and the simulated GPU is idle."""
    node = FullNode(pmcd)
    node.gpus.set(0, utilization=0)
    batch, directory = node.cpus.root / "sys/fs/cgroup/batch", pmcd.dir / "node"
    directory.mkdir()

    def samples(archive):
        taken = dropins.samples_in(pmcd, archive)
        time.sleep(1)
        wait_for(lambda: dropins.samples_in(pmcd, archive) >= taken + 4, "samples", 90)

    with dropins.default_logger(pmcd, 0.1) as first:
        node.cpus.write("var/gpu-jobs/0", "8")
        start = time.time()
        fake_job(batch / "job_8", "4-5")
        wait_for(lambda: pmcd.value("hwperf.job.cpu.flops", "job_8"), "the job")
        samples(first)
        with pmcd.locked():
            samples(first)
        samples(first)
    locked = pmcd.value("hwperf.lock.time", "cpu") / 1e6
    counted = pmcd.value("hwperf.job.cpu.flops", "job_8")
    with dropins.default_logger(pmcd, 0.1) as second:
        samples(second)
    # The last that the first agent is known to have counted.
    logged = pmcd.run("pmval", "-r", "-i", "job_8", "-U", second, "hwperf.job.cpu.flops").stdout
    before = int(logged.split()[-1])
    assert before > counted
    pmcd.restart_agent()
    with dropins.default_logger(pmcd, 0.1) as third:
        wait_for(lambda: pmcd.value("hwperf.job.gpu.enabled", "job_8"), "the GPU")
        samples(third)
        (batch / "job_8").rename(batch / ".gone")
        (after,) = wait_for(lambda: pmcd.values("hwperf.job.ended.cpu.flops"), "its end").values()
        end = time.time()
        samples(third)
    for file in pmcd.dir.glob("archive-*"):
        file.rename(directory / file.name)
    (config := pmcd.dir / "report.toml").write_text('[report]\nmin_measured = "1s"')

    result = report_json(8, "-a", directory, "-c", config)
    totals, rate = result["totals"], 2 * STEADY["hwperf.cpu.flops"]
    assert len(result["runs"]) == 1 and result["nodes"][0]["restarts"] == 1
    assert start - 0.1 < result["job"]["start"] < result["job"]["end"] < end
    assert totals["flops"] == approx(before + after, rel=1e-6)
    assert totals["flops_per_second"] == approx(rate, rel=0.01)
    assert totals["ipc"] == approx(1.5, rel=0.01)
    assert totals["lock_seconds"] == approx(locked, rel=0.05)
    seconds = result["job"]["end"] - result["job"]["start"]
    assert totals["coverage_percent"] == approx(100 * totals["flops"] / rate / seconds, rel=0.01)
    assert [(f["code"], f["places"][0].split()[1]) for f in result["findings"]] == [
        ("gpu_unused", "gpu0")
    ]
    assert report_json(7, "-a", directory, "-c", config)["findings"] == []

    whole = report_json("-a", directory)["totals"]
    assert whole["flops_per_second"] == approx(16 * STEADY["hwperf.cpu.flops"], rel=0.01)
    assert whole["memory_bytes_per_second"] == approx(
        2 * STEADY["hwperf.uncore.memory.total"], rel=0.01
    )
    # A reading of energy may be 0.1 s old, at each end of the lock and of either agent's records.
    assert whole["cpu_energy_joules"] == approx(
        2 * 200 * whole["flops"] / whole["flops_per_second"], abs=2 * 200 * 0.1 * 3
    )


def test_a_robots_flight(pmcd):
    """The board's files stand still, so each mean is the value that the agent serves."""
    board = Board(pmcd, "orin-nx-r36").start()
    live, config, archive = board.fetch(), pmcd.dir / "fast.conf", pmcd.dir / "flight"
    shipped = (REPO / "examples/robot/pmlogger.conf").read_text()
    config.write_text(re.sub(r"every (\d+) seconds?", r"every \g<1>0 msec", shipped))
    pmcd.run("pmlogger", "-c", config, "-l", pmcd.dir / "log/logger", "-T", "3sec", archive)
    result = report_json("-a", archive)
    (node,), totals = result["nodes"], result["totals"]
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    assert boot in pmcd.run("pmdumplog", archive, "hwperf.boot").stdout
    assert time.monotonic() <= pmcd.value("hwperf.uptime") / 1e6 <= time.monotonic()
    assert result["job"] is None and totals["cpu_seconds"] is None
    assert totals["gpu_busy_percent"] == approx(live["gpu.load"]["gpu0"], rel=0.01)
    assert totals["board_watts"] == approx(live["power.total"][""] / 1e3, rel=0.01)
    assert totals["temperature_peak_celsius"] == approx(max(live["temperature"].values()))
    rails = {rail["name"]: rail["watts"] * 1e3 for rail in node["rails"]}
    assert rails == approx(live["power.rail"], rel=0.01)
    engines = {engine["name"]: engine["busy_percent"] for engine in node["engines"]}
    assert engines["nvdla0"] == approx(live["dla.load"]["nvdla0"], rel=0.01)
    text = report("-a", archive, "--html", pmcd.dir / "flight.html").stdout
    assert re.search(r"(?s)GPU +58% busy.*Engines.*nvdla0 +63%.*Power rails.*Temperatures", text)
    assert "Board power" in (pmcd.dir / "flight.html").read_text()


def test_gpu_time_by_thread_of_a_flight_and_of_a_job(pmcd, root):
    """The program replays what CUPTI gave on an H100, between two samples or across several."""
    try:
        cuda.toolkit(cuda.RECORDED_RELEASE)
    except Unavailable as error:
        pytest.skip(f"needs NVIDIA's headers: {error}")
    recorded = cuda.RecordedRun.load("cb,graph")
    cuda.start_agent(pmcd, f'[jobs]\ncgroups = ["{pmcd.dir}/jobs/job_*"]\n')
    with pmcd.logger("hwperf.cuda", "hwperf.job", interval="500 msec") as archive:
        os.chown(fake_job(pmcd.dir / "jobs/job_1"), NOBODY, NOBODY)
        os.chown(fake_job(pmcd.dir / "jobs/job_2"), NOBODY - 1, NOBODY)
        wait_for(lambda: report(1, "-a", archive, check=False).returncode == 0, "a sample")
        with cuda.program(pmcd, uid=NOBODY) as traced:
            recorded.replay(traced)
            traced.finish()
        cuda.wait_for_end(pmcd)
        ended = time.time()
        wait_for(lambda: report_json("-a", archive)["end"] > ended, "the next sample")
    for args in [], [1]:
        threads = report_json("-a", archive, *args)["nodes"][0]["threads"]
        times = {thread["name"]: thread["kernel_seconds"] for thread in threads}
        assert {name: times[name] for name in recorded.true_seconds} == approx(
            recorded.true_seconds, rel=0.01
        )
        assert list(times.values()) == sorted(times.values(), reverse=True)
        assert {thread["process"] for thread in threads} == {f"{traced.pid} python3"}
    assert report_json("-a", archive, 2)["nodes"][0]["threads"] == []
    text = report("-a", archive, "--html", pmcd.dir / "flight.html").stdout
    assert re.search(
        r"(?s)Threads +[\d.]+ms in detector.*GPU time by thread.*detector +\d+ python3", text
    )
    assert re.search(r'class="end row"[^>]*>detector<', (pmcd.dir / "flight.html").read_text())


def test_jobs_are_the_same_in_what_pmlogger_pmlogextract_and_pmlogger_daily_make(pmcd):
    """Three loggers overlap, one of them with a single metric. A fourth takes over from them."""
    pmcd.start(CONFIG + f'[jobs]\ncgroups = ["{pmcd.dir}/batch/job_*"]\n')
    dropins.install(pmcd)
    top, seconds = pmcd.dir / "archives", {"1": 0.25, "2": 0.5, "3": 1.5}

    def work(job, share, archive):
        if not (usage := pmcd.dir / f"batch/job_{job}/cpu.stat").exists():
            fake_job(usage.parent)
        usage.with_name("draft").write_text(f"usage_usec {seconds[job] * share * 1e6:.0f}\n")
        usage.with_name("draft").replace(usage)
        used = seconds[job] * share * 1e9
        wait_for(lambda: pmcd.value("hwperf.job.cpu.time", f"job_{job}") == used, "its CPU time")
        taken = dropins.samples_in(pmcd, archive)
        wait_for(lambda: dropins.samples_in(pmcd, archive) > taken + 1, "samples")

    def end(job, archive):
        (pmcd.dir / f"batch/job_{job}").rename(pmcd.dir / f"batch/.gone{job}")
        whole_report(job, archive)

    with dropins.default_logger(pmcd, 0.25) as first:
        work("3", 0.5, first)
        with pmcd.logger("hwperf.job.cpu.time", interval="100 msec") as side:
            work("1", 1, first)
            end("1", first)
        with dropins.default_logger(pmcd, 0.2) as overlapping:
            work("2", 0.5, overlapping)
    with dropins.default_logger(pmcd, 0.25) as second:
        for job in "23":
            work(job, 1, second)
            end(job, second)

    def file(directory, **names):
        (top / directory).mkdir(parents=True)
        for name, archive in names.items():
            for part in archive.parent.glob(f"{archive.name}.*"):
                shutil.copy(part, top / directory / f"{name}{part.suffix}")
        return top / directory

    def ranked(directory, since=0, until=4e9):
        result = report_json("-a", directory, "--since", since, "--until", until)
        assert result["faults"] == []
        rows = [row for row in result["jobs"] if not row["job"]["running"]]
        return sorted(
            (row["job"]["id"], row["job"]["nodes"], row["totals"]["cpu_seconds"]) for row in rows
        )

    file("loggers", first=first, second=second, side=side, overlapping=overlapping)
    extracted = file("extracted")
    pmcd.run("pmlogextract", "-V", 3, "-v", 20, first, second, extracted / "merged")
    pmcd.run("pmlogextract", "-s", 7, first, extracted / "excerpt")
    (rule := pmcd.dir / "rename").write_text("global { hostname -> renamed }\n")
    pmcd.run(
        dropins.PROGRAMS / "pmlogrewrite",
        "-c",
        rule,
        second,
        file("renamed", first=first) / "second",
    )

    day = time.strftime("%Y%m%d", time.localtime(time.time() - 86400))
    daily = file("daily", **{f"{day}.00.10": first, f"{day}.12.00": second})
    (control := pmcd.dir / "control").write_text(
        f"$version=1.1\nLOCALHOSTNAME n n {daily} -c none\n"
    )
    (log := pmcd.dir / "log/pmlogger/daily.log").parent.mkdir()
    (pmcd.dir / "var/config/pmlogrewrite").mkdir(exist_ok=True)
    # Where the pmlogger service is enabled, it exits with 1 for finding no logger to rotate.
    options = "-c", control, "-l", log, "-f", "-D", "-x", 0
    pmcd.run(dropins.PROGRAMS / "pmlogger_daily", *options, check=False)
    assert sorted(one.name for one in daily.glob(f"{day}*")) == [
        f"{day}.{suffix}" for suffix in ("0.xz", "index", "meta.xz")
    ], log.read_text()

    expected = [(job, 1, approx(used)) for job, used in seconds.items()]
    cut = report_json(2, "-a", daily)["job"]["start"] + 0.1
    for directory in *top.iterdir(), top:
        assert ranked(directory) == expected, directory
        assert [ranked(directory, until=cut), ranked(directory, cut)] == [
            expected[:1],
            expected[1:],
        ]
