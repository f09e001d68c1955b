"""The state of the jobs source: its faults, the lock, and a worker that is stuck."""

import json
import os
import time
from contextlib import contextmanager

import pytest

from harness import REPO, compile_c, wait_for
from harness.cgroups import fake_job, let_agent_catch_up, wait_for_usage, wait_for_values

CLOCK = "hwperf.job.event.clock.value"
PERF = '[perf]\npresets = []\nmin_interval = "0s"\n[perf.events]\nclock = "cpu-clock"\n'
CPUS = sorted(os.sched_getaffinity(0))
UNTRUSTED = "mapping can be written by everyone"
STUCK = "the search for jobs is not responding"


def start(pmcd, perf="[perf]\npresets = []\n", env=None):
    (pmcd.dir / "mapping").mkdir()
    jobs = f'cgroups = ["{pmcd.dir}/jobs/job_*"]\ngpu_mapping_dir = "{pmcd.dir}/mapping"\n'
    pmcd.start(f'{perf}[gpu]\nengine = "off"\n[jobs]\n{jobs}', env=env)


def status(pmcd):
    sources = json.loads(pmcd.tool("status", "--json").stdout)["sources"]
    return next((source for source in sources if source["name"] == "jobs"), {})


def wait_for_status(pmcd, state):
    """Asks only `hwperf status`, so no fetch is what makes the agent notice."""
    wait_for(lambda: status(pmcd).get("state") == state, f"jobs to be {state}")
    return status(pmcd)["reason"]


@pytest.fixture
def stall_env():
    source = REPO / "qa/doubles/stalled_mount.c"
    return {"LD_PRELOAD": str(compile_c(source, "-shared", "-fPIC", name="stalled_mount.so"))}


@contextmanager
def stalled(path, prompt):
    """The agent blocks on `path`, which `prompt` makes it open, until the block ends."""
    stall = path.with_name(f"{path.name}.stall")
    stall.touch()
    try:
        prompt()
        wait_for(stall.with_suffix(".blocked").exists, "the agent to block")
        yield
    finally:
        stall.unlink(missing_ok=True)
        stall.with_suffix(".blocked").unlink(missing_ok=True)


def stalled_mapping(pmcd):
    return stalled(pmcd.dir / "mapping", lambda: (pmcd.dir / "mapping/0").write_text("1\n"))


def test_a_fault_is_in_the_status_and_once_in_the_log(pmcd):
    fake_job(pmcd.dir / "jobs/job_1")
    start(pmcd)
    wait_for_status(pmcd, "ok")
    (pmcd.dir / "mapping").chmod(0o777)
    assert UNTRUSTED in wait_for_status(pmcd, "degraded")
    shown = " ".join(pmcd.tool("status").stdout.split())
    assert UNTRUSTED in shown.partition("jobs degraded")[2]
    assert pmcd.log().count(UNTRUSTED) == 1
    assert set(pmcd.values("hwperf.source.state")) == {"perf", "gpu", "jetson"}
    (pmcd.dir / "mapping").chmod(0o755)
    assert wait_for_status(pmcd, "ok") == ""


def test_under_the_lock_the_state_is_released_and_a_fault_stays_in_the_reason(pmcd):
    fake_job(pmcd.dir / "jobs/job_1")
    start(pmcd)
    (pmcd.dir / "mapping").chmod(0o777)
    wait_for_values(pmcd, "source.state", {"": "degraded"})
    with pmcd.locked("cpu"):
        assert pmcd.value("hwperf.job.source.state") == "released"
        reason = pmcd.value("hwperf.job.source.reason")
        assert reason.startswith("a user holds the lock") and UNTRUSTED in reason
    wait_for_values(pmcd, "source.state", {"": "degraded"})


def test_denied_watches_are_not_tried_again_and_jobs_and_edits_are_still_found(pmcd, sysroot):
    source, denials = REPO / "qa/doubles/denied_watches.c", pmcd.dir / "denials"
    preload = compile_c(source, "-shared", "-fPIC", name="denied_watches.so")
    launcher = f"/usr/bin/env LD_PRELOAD={preload} HWPERF_DENIALS={denials}"
    scope = sysroot / "sys/fs/cgroup/system.slice/slurmstepd.scope"
    scope.mkdir(parents=True)
    config = '[gpu]\nengine = "off"\n[perf]\npresets = []\n'
    pmcd.start(config, ["--sysroot", sysroot], launcher=launcher)
    wait_for_values(pmcd, "source.state", {"": "absent"})
    for path in sysroot, pmcd.config.parent:
        wait_for(lambda path=path: str(path) in denials.read_text(), f"a denial of {path}")
    let_agent_catch_up(pmcd)
    attempts = denials.read_text()

    fake_job(scope / "job_1")
    fake_job(sysroot / "sys/fs/cgroup/hpc.slice/slurmstepd.scope/job_2", 1)
    wait_for_values(pmcd, "id", {"job_1": "1", "job_2": "2"})
    assert wait_for_status(pmcd, "ok") == ""
    pmcd.write_config(f"{config}[jobs]\ncgroups = []\n")
    wait_for_status(pmcd, "off")
    assert denials.read_text() == attempts
    for subject in "jobs", "changes to the config":
        assert pmcd.log().count(f"polling for {subject}, since a watch was denied") == 1


def test_a_stuck_worker_serves_no_job_delays_no_hand_over_and_recovers(pmcd, stall_env):
    fake_job(pmcd.dir / "jobs/job_1")
    start(pmcd, env=stall_env)
    wait_for_values(pmcd, "id", {"job_1": "1"})
    with stalled_mapping(pmcd):
        (pmcd.dir / "jobs/job_1").rename(pmcd.dir / "ended")
        fake_job(pmcd.dir / "jobs/job_2")
        assert STUCK in wait_for_status(pmcd, "degraded")
        wait_for(lambda: STUCK in pmcd.log(), "the log to say so")
        served = {name for name, values in pmcd.fetch("hwperf.job").items() if values}
        of_no_job = "source.state", "source.reason", "event.all.count"
        assert served == {f"hwperf.job.{name}" for name in of_no_job}
        assert pmcd.value("hwperf.job.source.state") == "degraded"
        pmcd.tool("lock", "--", "true")
    # The list that was made before the stall is never served.
    assert wait_for(lambda: pmcd.values("hwperf.job.id"), "jobs") == {"job_2": "2"}
    wait_for_status(pmcd, "ok")


def test_a_cgroup_that_is_not_read_in_time_has_no_value_and_not_an_old_one(pmcd, stall_env):
    stat = fake_job(pmcd.dir / "jobs/job_1") / "cpu.stat"
    stat.write_text("usage_usec 5\n")
    start(pmcd, env=stall_env)
    assert wait_for_usage(pmcd, "job_1")["cpu.time"] == 5000
    with stalled(stat, lambda: pmcd.values("hwperf.job.cpu.time")):
        stat.write_text("usage_usec 7\n")
        for _ in range(2):
            assert pmcd.values("hwperf.job.cpu.time") == {}
    assert wait_for_usage(pmcd, "job_1")["cpu.time"] == 7000

    # A job that ends meanwhile keeps its last reading.
    with stalled(stat, lambda: pmcd.values("hwperf.job.cpu.time")):
        stat.parent.rename(pmcd.dir / "gone")
    wait_for_values(pmcd, "ended.count", {"": 1})
    assert list(pmcd.values("hwperf.job.ended.cpu.time").values()) == [7000]


def test_a_cpu_that_changed_hands_during_a_stall_is_charged_to_nobody(pmcd, root, stall_env):
    if len(CPUS) < 2:
        pytest.skip("needs two CPUs")
    fake_job(pmcd.dir / "jobs/job_stays", CPUS[0])
    leaves = fake_job(pmcd.dir / "jobs/job_leaves", CPUS[1])
    start(pmcd, PERF, stall_env)
    wait_for(lambda: len(pmcd.values(CLOCK)) == 2, "the jobs' counts")
    with stalled_mapping(pmcd):
        (leaves / "cpuset.cpus.effective").write_text("\n")
        fake_job(pmcd.dir / "jobs/job_comes", CPUS[1])
        wait_for_status(pmcd, "degraded")
        assert pmcd.values(CLOCK) == {}
        time.sleep(1)
        ended = time.monotonic_ns()
    wait_for(lambda: "job_comes" in pmcd.values(CLOCK), "the new job's count")
    values = pmcd.fetch("hwperf.job.event.clock.enabled", "hwperf.job.age")
    charged, age = values["hwperf.job.event.clock.enabled"], values["hwperf.job.age"]
    assert charged["job_comes"] <= time.monotonic_ns() - ended
    assert charged["job_leaves"] < age["job_leaves"] - 3e9
    assert charged["job_stays"] > charged["job_leaves"] + 3e9
