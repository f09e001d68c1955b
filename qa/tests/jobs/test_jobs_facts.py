"""What the scheduler says of a job: by its prolog, its slurmstepd and its first task."""

import json
import os
import signal
import subprocess
import time

import pytest

from harness import NOBODY, cgroups, wait_for
from harness.cgroups import fake_job, let_agent_catch_up, wait_for_usage, wait_for_values

PERF = '[gpu]\nengine = "off"\n[perf]\npresets = []\n[perf.events]\nclock = "cpu-clock"\n'
CPU = min(os.sched_getaffinity(0))
MARKUP = '<script>alert("x")</script>\x1b[2J'
BATCH = {
    "SLURM_JOB_ID": 4714,
    "SLURM_ARRAY_JOB_ID": 4711,
    "SLURM_ARRAY_TASK_ID": 3,
    "SLURM_JOB_NAME": MARKUP,
    "SLURM_JOB_ACCOUNT": "chem",
    "SLURM_JOB_PARTITION": "long",
    "SLURM_CLUSTER_NAME": "north",
    "SLURM_JOB_NUM_NODES": 4,
    "SLURM_RESTART_COUNT": 2,
    "SLURM_CPUS_ON_NODE": 64,
    "SLURM_JOB_UID": 0,
    "TOKEN": "a-secret-of-the-user",
}


def job_values(pmcd, job, prefix="hwperf.job."):
    fetched = pmcd.fetch(prefix[:-1]).items()
    return {name.removeprefix(prefix): of[job] for name, of in fetched if job in of}


def ended_values(pmcd):
    [name] = wait_for(lambda: pmcd.values("hwperf.job.ended.id"), "a job's end")
    return job_values(pmcd, name, "hwperf.job.ended.")


def test_a_real_tasks_environment_gives_the_facts_but_not_the_owner_or_the_cpus(pmcd, batch):
    pmcd.start(PERF + batch.config())
    batch.add("job_4714", CPU)
    # Slurm's variables come after more than a megabyte of others.
    environment = {f"FILL{n}": "x" * 100_000 for n in range(12)} | BATCH
    environment = {name: str(value) for name, value in environment.items()}
    with subprocess.Popen(
        ["/bin/cat"], env=environment, stdin=subprocess.PIPE, user=NOBODY
    ) as task:
        for top in batch.tops:
            (top / "job_4714/cgroup.procs").write_text(str(task.pid))
        wait_for_values(pmcd, "account", {"job_4714": "chem"})
        running, shown = job_values(pmcd, "job_4714"), pmcd.pminfo("-fl", "hwperf.job")
    batch.end("job_4714")
    expected = {"id": "4714", "array_id": "4711_3", "partition": "long", "cluster": "north"}
    expected |= {"nodes": 4, "restarts": 2, "uid": NOBODY, "cpu.granted": 1, "cpu.cores": 1}
    for values in running, ended_values(pmcd):
        assert {name: values.get(name) for name in expected} == expected
        assert values["name"].startswith('<script>alert("x")</script>')
    assert "\x1b" not in shown
    stored = "".join(file.read_text() for file in pmcd.dir.rglob("jobs.*"))
    assert "chem" in stored and BATCH["TOKEN"] not in stored + shown + pmcd.log()


def test_only_what_the_scheduler_gave_is_a_grant(pmcd, fake_slurm):
    jobs = {
        1: ("1,5", 8, "0-7"),
        2: ("", None, "0-7"),
        3: ("", 8, "0-7"),
        4: ("", 2, "2,6"),
        5: ("", 4, "0-7"),
        6: ("", 900, "0-7"),
    }
    for number, (cpuset, cpus, affinity) in jobs.items():
        variables = {"SLURM_JOB_ID": number} | ({"SLURM_CPUS_ON_NODE": cpus} if cpus else {})
        fake_slurm.start(f"job_{number}", fake_slurm.task(number, variables, affinity), cpuset)
    wait_for(lambda: len(pmcd.values("hwperf.job.restarts")) == len(jobs), "their facts")
    wait_for_values(pmcd, "cpu.granted", {"job_1": 2, "job_3": 8, "job_4": 2, "job_5": 4})
    assert pmcd.values("hwperf.job.cpu.cores") == {"job_1": 1, "job_3": 4, "job_4": 1}
    assert pmcd.value("hwperf.job.cpu.list", "job_4") == "2,6"


@pytest.mark.usefixtures("root")
def test_a_job_alone_is_not_charged_with_cpus_that_it_only_inherits(pmcd):
    fake_job(pmcd.dir / "jobs", CPU)
    (pmcd.dir / "jobs/job_1").mkdir()
    (pmcd.dir / "jobs/job_1/cgroup.procs").write_text(str(os.getpid()))
    pmcd.start(f'{PERF}[jobs]\ncgroups = ["{pmcd.dir}/jobs/job_*"]\n')
    wait_for(lambda: "no counts for job_1" in pmcd.value("hwperf.job.source.reason"), "the reason")
    values = job_values(pmcd, "job_1")
    assert values["cpu.list"] == str(CPU)
    assert not {"cpu.granted", "cpu.cores", "event.clock.value"} & set(values)
    (pmcd.dir / "jobs/job_1/cpuset.cpus").write_text(str(CPU))
    wait_for(lambda: pmcd.value("hwperf.job.event.clock.value", "job_1"), "its counts")


def test_under_sluids_the_number_is_slurmstepds_and_no_environment_can_change_it(pmcd, fake_slurm):
    for pid, uid, title in (10, 0, "[4711.batch]"), (20, 1000, "[9.batch]"):
        (fake_slurm.process(pid, "slurmstepd", uid) / "cmdline").write_text(
            f"slurmstepd: {title}\0"
        )
    forged = fake_slurm.task(11, {"SLURM_JOB_ID": 8, "SLURM_JOB_NAME": "of job 8"})
    fake_slurm.start("sEKNKTV3WPV500", forged, stepd=10)
    fake_slurm.start("sEKNKTV3WPV600", fake_slurm.task(21, {}), stepd=20)
    wait_for_values(pmcd, "id", {"sEKNKTV3WPV500": "4711", "sEKNKTV3WPV600": "sEKNKTV3WPV600"})
    assert pmcd.value("hwperf.job.sluid", "sEKNKTV3WPV500") == "sEKNKTV3WPV500"
    assert pmcd.values("hwperf.job.name") == {}
    assert list(pmcd.values("hwperf.job.batch_step").values()) == [1, 1]


def test_an_environment_that_hangs_is_endless_or_is_unreadable_costs_only_its_facts(
    pmcd, fake_slurm
):
    for number in range(1, 7):
        os.mkfifo(fake_slurm.process(number, "hangs", 1000) / "environ")
    (fake_slurm.process(7, "unreadable", 1000) / "environ").mkdir()
    with (fake_slurm.process(8, "endless", 1000) / "environ").open("w") as endless:
        endless.truncate(1 << 40)
    for number in range(1, 9):
        fake_slurm.start(f"job_{number}", number, str(number - 1))
    wait_for(lambda: len(pmcd.values("hwperf.job.uid")) == 8, "the jobs")
    fake_slurm.start("job_9", fake_slurm.task(9, {"SLURM_JOB_ID": 9, "SLURM_JOB_NAME": "fold"}))
    wait_for_values(pmcd, "name", {"job_9": "fold"})
    assert pmcd.value("hwperf.job.source.state") == "ok"
    (fake_slurm.root / "proc/8/environ").unlink()


def test_with_the_prolog_a_job_is_one_run_from_prolog_to_epilog(pmcd, fake_slurm):
    record = fake_slurm.prolog(61, 1234, account="chem", nodes=2, cpus=8)
    idle = wait_for_usage(pmcd, "job_61")
    expected = {"uid": 1234, "account": "chem", "nodes": 2, "cpu.granted": 8, "cpu.cores": 4}
    assert {name: idle[name] for name in expected} == expected
    assert (idle["cpu.time"], idle["cgroup"], idle["cpu.list"]) == (0, None, None)

    variables = {"SLURM_JOB_ID": 61, "SLURM_JOB_NAME": "fold", "SLURM_JOB_ACCOUNT": "forged"}
    used = 0
    for seconds in 6, 3:
        fake_slurm.start("job_61", fake_slurm.task(7, variables), cpu_seconds=seconds)
        used += seconds * 10**9
        wait_for_values(pmcd, "cpu.time", {"job_61": used})
        wait_for_values(pmcd, "name", {"job_61": "fold"})
        fake_slurm.end("job_61")
        wait_for_values(pmcd, "cpu.list", {})
        wait_for_values(pmcd, "cpu.time", {"job_61": used})
    assert (pmcd.value("hwperf.job.seen"), pmcd.value("hwperf.job.ended.count")) == (1, 0)

    # Not even a crash between its steps loses them.
    let_agent_catch_up(pmcd)
    pmcd.restart_agent()
    wait_for_values(pmcd, "cpu.time", {"job_61": used})
    record.unlink()
    ended = ended_values(pmcd)
    expected |= {"cpu.time": used, "run": idle["run"], "start": idle["start"]}
    assert {name: ended[name] for name in expected} == expected


def test_a_record_long_past_its_time_limit_is_of_a_job_only_while_that_has_a_step(pmcd, fake_slurm):
    fake_slurm.start("job_2", fake_slurm.task(2, {}))
    for number in 1, 2:
        fake_slurm.prolog(number, 1234, int(time.time()) - 3600)
    wait_for_values(pmcd, "uid", {"job_2": 1234})
    fake_slurm.end("job_2")
    assert ended_values(pmcd)["id"] == "2"


def test_a_job_that_only_a_mapping_file_names_lasts_until_its_first_step(pmcd, fake_slurm):
    fake_slurm.write("run/hwperf-gpus/0", "61 1234")
    pmcd.write_config("")
    shown = pmcd.tool("check", "-c", pmcd.config, "--sysroot", fake_slurm.root, "--json").stdout
    assert [job["name"] for job in json.loads(shown)["jobs"]["running"]] == ["job_61"]
    wait_for_values(pmcd, "uid", {"job_61": 1234})
    fake_slurm.start("job_61", fake_slurm.task(7, {}), "1")
    assert ended_values(pmcd)["cpu.time"] == 0
    wait_for_values(pmcd, "cpu.list", {"job_61": "1"})


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.usefixtures("needs_cgroups")
def test_a_suspended_job_leaves_its_cpus_to_the_one_that_runs(pmcd, version):
    freezer = cgroups.v1("freezer") if version == "v1" else cgroups.v2()
    if not freezer:
        pytest.skip("that version of cgroups is not mounted")
    with cgroups.Batch(("freezer",) if version == "v1" else ()) as batch:
        [top] = (top for top in batch.tops if top.parent == freezer)
        pmcd.start(f'{PERF}[jobs]\ncgroups = ["{batch.tops[0]}/job_*", "{top}/job_*"]\n')
        for job in "job_70", "job_71":
            batch.add(job, CPU)
        workload = batch.run("job_70")
        batch.run("job_71")
        # Slurm freezes a step, and not the job.
        step = top / "job_70" / ("step_batch" if version == "v1" else "step_batch/user")
        step.mkdir(parents=True)
        (step / "cgroup.procs").write_text(str(workload.pid))
        file, frozen, thawed = (
            ("freezer.state", "FROZEN", "THAWED")
            if version == "v1"
            else ("cgroup.freeze", "1", "0")
        )
        wait_for_values(pmcd, "cpu.shared", {"job_70": 1, "job_71": 1})
        began = time.monotonic_ns()
        (step / file).write_text(frozen)
        try:
            wait_for_values(pmcd, "cpu.shared", {"job_70": 0, "job_71": 0})
            wait_for(lambda: pmcd.value("hwperf.job.event.clock.value", "job_71"), "its counts")
            assert pmcd.value("hwperf.job.event.clock.value", "job_70") is None
            time.sleep(0.3)
        finally:
            (step / file).write_text(thawed)
        wait_for_values(pmcd, "cpu.shared", {"job_70": 1, "job_71": 1})
        suspended = pmcd.values("hwperf.job.suspended_time")
        assert 0.3e9 < suspended["job_70"] < time.monotonic_ns() - began
        assert suspended == pmcd.values("hwperf.job.suspended_time") and suspended["job_71"] == 0


def test_a_job_that_comes_and_goes_unseen_is_counted(pmcd, fake_slurm):
    fake_slurm.start("job_long2", fake_slurm.task(1, {}))
    wait_for_values(pmcd, "count", {"": 1})
    agent = pmcd.agent_pid()
    os.kill(agent, signal.SIGSTOP)
    try:
        for number in range(2, 32):
            (fake_slurm.scope / f"job_{number}").mkdir()
            (fake_slurm.scope / f"job_{number}").rmdir()
    finally:
        os.kill(agent, signal.SIGCONT)
    wait_for_values(pmcd, "ended.count", {"": 30})
    assert pmcd.value("hwperf.job.seen") == 31
    assert pmcd.values("hwperf.job.ended.cpu.time") == {}
