"""Finding jobs, in plain directories laid out as schedulers lay out their cgroups."""

import json
import os
import re
import shutil
import time

import pytest

from harness import NOBODY, kernel, wait_for
from harness.cgroups import fake_job, let_agent_catch_up, wait_for_values

QUIET = '[perf]\npresets = []\n[gpu]\nengine = "off"\n'
SCOPE = "sys/fs/cgroup/system.slice/slurmstepd.scope"


def start(pmcd, extra=""):
    pmcd.start(f'{QUIET}[jobs]\ncgroups = ["{pmcd.dir}/jobs/*/job_*"]\n{extra}')
    return pmcd.dir / "jobs/a"


def add_process(sysroot, cgroup, pid, name, uid):
    (sysroot / f"proc/{pid}").mkdir(parents=True)
    (sysroot / f"proc/{pid}/status").write_text(f"Name:\t{name}\nUid:\t{uid}\t0\t0\t0\n")
    cgroup.mkdir(parents=True)
    (cgroup / "cgroup.procs").write_text(f"{pid}\n")


def test_slurms_layouts_are_found_by_default_in_directories_that_come_later(pmcd, sysroot):
    pmcd.start(QUIET, ["--sysroot", sysroot])
    wait_for_values(pmcd, "source.state", {"": "absent"})
    fake_job(sysroot / SCOPE / "system")
    fake_job(sysroot / SCOPE / "job_1", "0-3")
    fake_job(sysroot / SCOPE / "sEKNKTV3WPV500", "4,6")
    fake_job(sysroot / "sys/fs/cgroup/cpuset/slurm_node1/uid_1234/job_3", "8-9")
    wait_for_values(pmcd, "cpu.list", {"job_1": "0-3", "sEKNKTV3WPV500": "4,6", "job_3": "8-9"})
    assert pmcd.values("hwperf.job.uid") == {"job_3": 1234}
    shutil.rmtree(sysroot / "sys/fs/cgroup/system.slice")
    wait_for_values(pmcd, "id", {"job_3": "3"})
    fake_job(sysroot / SCOPE / "job_4")
    wait_for_values(pmcd, "id", {"job_3": "3", "job_4": "4"})


POD = "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod0_1.slice"
OTHER_PLACES = [
    f"{POD}/system.slice/slurmstepd.scope",
    f"{POD}/cri-containerd-ab12.scope/system.slice/node[1]_slurmstepd.scope",
    "system.slice/docker-ab12.scope/system.slice/slurmstepd.scope",
    "hpc.slice/hpc-jobs.slice/slurmstepd.scope",
    "cpuset/kubepods/burstable/pod0/ab12/slurm/uid_7",
]


def test_a_slurmd_in_a_container_or_another_slice_is_found_when_it_comes(pmcd, sysroot):
    pmcd.start(QUIET, ["--sysroot", sysroot])
    wait_for_values(pmcd, "source.state", {"": "absent"})
    cpus = {}
    for number, place in enumerate(OTHER_PLACES):
        fake_job(sysroot / "sys/fs/cgroup" / place / "system")
        fake_job(sysroot / "sys/fs/cgroup" / place / f"job_{number}", number)
        cpus[f"job_{number}"] = str(number)
        wait_for_values(pmcd, "cpu.list", cpus)
    checked = json.loads(pmcd.tool("check", "--sysroot", sysroot, "--json").stdout)
    assert {job["name"]: job["cpus"] for job in checked["jobs"]["running"]} == cpus


@pytest.mark.usefixtures("root")
def test_a_user_cannot_make_up_jobs_in_a_delegated_cgroup(pmcd, sysroot):
    for place in "user.slice/user-7.slice", "system.slice/delegated.service":
        fake_job(sysroot / "sys/fs/cgroup" / place / "slurmstepd.scope/job_1")
    os.chown(sysroot / "sys/fs/cgroup/system.slice/delegated.service", NOBODY, NOBODY)
    # Nor is a mapping directory distrusted that is not there.
    os.chown(sysroot, NOBODY, NOBODY)
    pmcd.write_config("")
    assert "jobs: 0 running" in pmcd.tool("check", "-c", pmcd.config, "--sysroot", sysroot).stdout


@pytest.mark.usefixtures("root")
def test_a_cgroup_that_is_delegated_after_it_was_found_is_that_users(pmcd):
    job = fake_job(start(pmcd) / "job_1")
    wait_for_values(pmcd, "count", {"": 1})
    os.chown(job, NOBODY, NOBODY)
    wait_for_values(pmcd, "uid", {"job_1": NOBODY})


def test_check_says_that_an_empty_cgroup_claims_no_cpu(pmcd, sysroot):
    for name, populated in ("job_300", 0), ("job_305", 1):
        job = fake_job(sysroot / SCOPE / name, "0-1")
        (job / "cgroup.events").write_text(f"populated {populated}\nfrozen 0\n")
    pmcd.write_config("")
    shown = pmcd.tool("check", "-c", pmcd.config, "--sysroot", sysroot).stdout
    assert "job_300: no process, so it claims no CPU\n  job_305: CPUs 0-1\n" in shown


def test_slurms_own_processes_do_not_make_a_job_roots(pmcd, sysroot):
    job, roots = fake_job(sysroot / SCOPE / "job_1"), fake_job(sysroot / SCOPE / "job_2", 1)
    add_process(sysroot, job / "step_extern/slurm", 10, "slurmstepd", 0)
    add_process(sysroot, job / "step_extern/user/task_special", 11, "sleep", 0)
    add_process(sysroot, roots / "step_batch/user/task_0", 20, "bash", 0)
    pmcd.start(QUIET, ["--sysroot", sysroot])
    wait_for_values(pmcd, "uid", {"job_2": 0})
    add_process(sysroot, job / "step_extern/user/task_0", 12, "a.out", 4_000_000)
    wait_for_values(pmcd, "uid", {"job_1": 4_000_000, "job_2": 0})
    wait_for_values(pmcd, "user", {"job_2": "root"})


def test_any_name_makes_a_distinct_and_harmless_instance(pmcd):
    jobs = start(pmcd)
    names = [b"job_a b", b"job_a c", b'job_"\x1b[2J\\', b"job_\xff", b"job_\xfe", b"job_\xc3\xa9"]
    for name in names:
        fake_job(jobs / os.fsdecode(name))
    fake_job(jobs.with_name("b") / "job_a b")
    wait_for_values(pmcd, "count", {"": 7})
    instances = pmcd.values("hwperf.job.id")
    assert len({name.split(" ")[0] for name in instances}) == 7
    assert instances["job_é"] == "é" and instances["job_a\\x20b#2"] == "a b"
    shown = pmcd.pminfo("-fl", "hwperf.job.id", "hwperf.job.cgroup")
    assert "\x1b" not in shown
    labels = [json.loads(text) for text in re.findall(r"\] labels (\{.*\})", shown)]
    assert {"a b", "a c", "é"} <= {label["jobid"] for label in labels}


def test_a_job_keeps_its_instance_id_across_a_restart(pmcd):
    fake_job(pmcd.dir / "jobs/a/job_2")
    start(pmcd)
    wait_for_values(pmcd, "count", {"": 1})
    [line] = re.findall(r"inst \[.*", pmcd.pminfo("-f", "hwperf.job.id"))
    pmcd.halt()
    fake_job(pmcd.dir / "jobs/a/job_1")
    start(pmcd)
    wait_for_values(pmcd, "count", {"": 2})
    assert line in pmcd.pminfo("-f", "hwperf.job.id")


def test_a_cpuset_that_makes_no_sense_is_named_and_blocks_nothing(pmcd):
    jobs = start(pmcd)
    fake_job(jobs / "job_bad", "zero")
    (jobs / "job_fifo").mkdir()
    os.mkfifo(jobs / "job_fifo/cgroup.procs")
    fake_job(jobs / "job_good", 1)
    wait_for_values(pmcd, "count", {"": 3})
    wait_for(lambda: "job_bad" in pmcd.value("hwperf.job.source.reason"), "the reason")
    cpus = pmcd.values("hwperf.job.cpu.list")
    assert cpus["job_good"] == "1" and "job_bad" not in cpus


def test_a_directory_that_perf_cannot_follow_is_charged_by_cpuset(pmcd):
    fake_job(start(pmcd, "exact = true") / "job_1")
    wait_for_values(pmcd, "cpu.exact", {"job_1": 0})
    wait_for(lambda: "job_1 is charged by" in pmcd.value("hwperf.job.source.reason"), "the reason")


def test_jobs_past_the_limit_are_left_out_and_counted(pmcd):
    for number in range(2050):
        (pmcd.dir / f"jobs/a/job_{number}").mkdir(parents=True)
    start(pmcd)
    wait_for_values(pmcd, "source.reason", {"": "2 jobs are left out; the limit is 2048"})
    assert pmcd.value("hwperf.job.count") == 2048


def test_an_empty_list_turns_jobs_off(pmcd):
    fake_job(start(pmcd) / "job_1")
    wait_for_values(pmcd, "count", {"": 1})
    pmcd.write_config(f"{QUIET}[jobs]\ncgroups = []\n")
    wait_for_values(pmcd, "id", {})
    assert pmcd.value("hwperf.job.source.state") == "off"


def test_without_jobs_the_worker_sleeps(pmcd, sysroot):
    pmcd.start(QUIET, ["--sysroot", sysroot])
    wait_for_values(pmcd, "source.state", {"": "absent"})
    pid = pmcd.agent_pid()
    [worker] = kernel.threads_named(pid, "jobs")

    def sleeps():
        return int(kernel.status(pid, "voluntary_ctxt_switches", worker))

    let_agent_catch_up(pmcd)
    before = sleeps()
    for _ in range(3):
        pmcd.fetch("hwperf.job")
        time.sleep(1)
    assert sleeps() - before <= 1


def test_check_lists_jobs(pmcd, sysroot):
    fake_job(sysroot / "sys/fs/cgroup/cpuset/slurm/uid_7/job_3", "8-9")
    pmcd.write_config("")
    command = ("check", "-c", pmcd.config, "--sysroot", sysroot)
    assert "  job_3: uid 7, CPUs 8-9\n" in pmcd.tool(*command).stdout
    [job] = json.loads(pmcd.tool(*command, "--json").stdout)["jobs"]["running"]
    assert job["cgroup"] == "/sys/fs/cgroup/cpuset/slurm/uid_7/job_3"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('cgroups = ["batch/job_*"]', "absolute"),
        ('cgroups = ["/a/**/job_*"]', "each depth"),
        ("max_exact = 0", "from 1 to 2048"),
        ('keep_ended = "soon"', "not a duration"),
        ('gpu_mapping_dir = "jobs"', "absolute"),
    ],
)
def test_a_bad_setting_is_refused_with_its_line(pmcd, line, cause):
    pmcd.write_config(f"[jobs]\n{line}\n")
    done = pmcd.tool("check", "-c", pmcd.config, check=False)
    assert done.returncode != 0 and "hwperf.toml:2:" in done.stderr and cause in done.stderr
