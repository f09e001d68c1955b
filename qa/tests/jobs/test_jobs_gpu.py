"""GPU time and energy for each job, on simulated GPUs."""

import os
import subprocess
import time

import pytest

from harness import wait_for
from harness.cgroups import fake_job, wait_for_values
from harness.gpu import MIB, World
from harness.reports import report_json

GPU = "hwperf.job.gpu"
PID, OTHER_PID = os.getpid(), os.getppid()


@pytest.fixture
def world(pmcd):
    """gpu0 is 80% busy and draws 300 W; gpu1, 20% and 100 W. There are two jobs."""
    with World(pmcd.dir, gpus=2) as gpus:
        for gpu, (load, watts) in enumerate([(80, 300), (20, 100)]):
            gpus.set(gpu, utilization=load)
            gpus.grow(gpu, energy_joules=watts)
        fake_job(pmcd.dir / "jobs/job_1", 0, (PID,))
        fake_job(pmcd.dir / "jobs/job_2", 1, (OTHER_PID,))
        jobs = f'cgroups = ["{pmcd.dir}/jobs/job_*"]\ngpu_mapping_dir = "{pmcd.dir}/mapping"\n'
        pmcd.start(f"[perf]\npresets = []\n{gpus.config(interval='100ms')}[jobs]\n{jobs}")
        wait_for_values(pmcd, "gpu.count", {"job_1": 0, "job_2": 0})
        yield gpus


@pytest.fixture
def pid_of_no_job():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process.pid


def map_gpu(pmcd, name, text):
    (pmcd.dir / "mapping").mkdir(exist_ok=True)
    (pmcd.dir / "mapping" / name).write_text(text)


def means(pmcd, job):
    """Percent busy and watts for each GPU of the job, since it was first charged."""

    def totals():
        values = pmcd.fetch(GPU)
        read = [values[f"{GPU}.{name}"].get(job) for name in ("enabled", "busy_time", "energy")]
        return read if None not in read and read[0] > 2e6 else None

    microseconds, busy, millijoules = wait_for(totals, "two seconds of charges")
    return 100 * busy / microseconds, 1000 * millijoules / microseconds


def test_a_job_is_charged_for_the_gpus_of_its_processes(pmcd, world, pid_of_no_job):
    assert pmcd.values(f"{GPU}.energy") == {}
    world.processes(0, (PID, 700 * MIB, 80), (pid_of_no_job, 50 * MIB, 0))
    world.processes(1, (OTHER_PID, 200 * MIB, 20))
    wait_for_values(pmcd, "gpu.list", {"job_1": "gpu0", "job_2": "gpu1"})
    wait_for_values(pmcd, "gpu.memory.used", {"job_1": 700, "job_2": 200})
    assert means(pmcd, "job_1") == pytest.approx((80, 300), rel=0.15)
    assert means(pmcd, "job_2") == pytest.approx((20, 100), rel=0.15)

    world.processes(0)
    wait_for_values(pmcd, "gpu.list", {"job_1": "", "job_2": "gpu1"})
    final = pmcd.value(f"{GPU}.energy", "job_1")
    time.sleep(0.5)
    assert pmcd.value(f"{GPU}.energy", "job_1") == final > 0


def test_the_mapping_directory_charges_a_job_that_has_no_process_and_under_the_lock(pmcd, world):
    with pmcd.locked():
        map_gpu(pmcd, "0", "1\n")
        map_gpu(pmcd, "1", "\ufeffjob_1\r\n99\r\n")
        wait_for_values(pmcd, "gpu.list", {"job_1": "gpu0,gpu1", "job_2": ""})
        assert means(pmcd, "job_1") == pytest.approx((50, 200), rel=0.15)
    (pmcd.dir / "mapping/0").unlink()
    wait_for_values(pmcd, "gpu.count", {"job_1": 1, "job_2": 0})


def test_an_ended_job_keeps_its_gpus_and_shows_the_one_that_it_never_opened(pmcd, world):
    map_gpu(pmcd, "0", "1\n")
    map_gpu(pmcd, "1.sluid", "job_1\n")
    for mebibytes in 900, 300:
        world.processes(0, (PID, mebibytes * MIB, 80))
        wait_for_values(pmcd, "gpu.memory.used", {"job_1": mebibytes})
    wait_for(lambda: pmcd.value(f"{GPU}.enabled", "job_1"), "a charge")
    charged = pmcd.value(f"{GPU}.enabled", "job_1")
    time.sleep(2)
    world.processes(0)
    (pmcd.dir / "jobs/job_1").rename(pmcd.dir / "gone")
    wait_for_values(pmcd, "ended.count", {"": 1})
    fetched = pmcd.fetch("hwperf.job.ended.gpu").items()
    run = {name.split(".gpu.")[1]: value for name, of in fetched for value in of.values()}
    assert (run["list"], run["reserved"], run["opened"]) == ("gpu0,gpu1", "gpu0,gpu1", "gpu0")
    assert (run["count"], run["memory.peak"]) == (2, 900)
    assert run["enabled"] - charged > 2 * 1.9e6
    means = 100 * run["busy_time"] / run["enabled"], 1000 * run["energy"] / run["enabled"]
    assert means == pytest.approx((50, 200), rel=0.15)


def test_a_shared_gpu_and_a_mig_instance_are_flagged_and_charged_to_nobody(pmcd, world):
    map_gpu(pmcd, "0", "1\n2\n")
    map_gpu(pmcd, "1.3", "2\n")
    wait_for_values(pmcd, "gpu.shared", {"job_1": 1, "job_2": 2})
    time.sleep(0.5)
    values = pmcd.fetch(GPU)
    assert values[f"{GPU}.energy"] == values[f"{GPU}.busy_time"] == {}
    assert values[f"{GPU}.enabled"] == {"job_1": 0, "job_2": 0}
    assert values[f"{GPU}.shared_time"]["job_1"] >= 0.5e9
    map_gpu(pmcd, "0", "1\n")
    assert means(pmcd, "job_1") == pytest.approx((80, 300), rel=0.15)


def test_a_frozen_engine_leaves_no_value_and_a_time_that_stands_still(pmcd, world):
    map_gpu(pmcd, "0", "1\n")
    wait_for(lambda: pmcd.value(f"{GPU}.energy", "job_1"), "a charge")
    world.freeze()
    wait_for_values(pmcd, "gpu.energy", {})
    enabled = pmcd.values(f"{GPU}.enabled")
    time.sleep(0.5)
    assert pmcd.values(f"{GPU}.enabled") == enabled != {}
    world.thaw()
    wait_for(lambda: pmcd.value(f"{GPU}.energy", "job_1"), "charges to go on")


def test_a_mapping_that_anyone_can_write_is_not_believed(pmcd, world):
    map_gpu(pmcd, "0", "1\n")
    wait_for_values(pmcd, "gpu.count", {"job_1": 1, "job_2": 0})
    (pmcd.dir / "mapping/0").chmod(0o666)
    wait_for_values(pmcd, "gpu.count", {"job_1": 0, "job_2": 0})
    wait_for(lambda: "not trusted" in pmcd.value("hwperf.job.source.reason"), "the reason")
    assert pmcd.tool("check", "-c", pmcd.config, check=False).returncode == 1


def wait_for_reason(pmcd, text):
    wait_for(lambda: text in pmcd.value("hwperf.job.source.reason"), f"a reason with {text}")


def test_a_mapping_that_the_jobs_processes_contradict_is_not_believed(pmcd, world):
    map_gpu(pmcd, "0", "1\n")
    wait_for_values(pmcd, "gpu.granted", {"job_1": 1})
    world.processes(1, (PID, MIB, 20))
    wait_for_values(pmcd, "gpu.list", {"job_1": "gpu1", "job_2": ""})
    wait_for_reason(pmcd, "give job_1 gpu0, which is not believed: its processes have used gpu1")
    assert pmcd.values(f"{GPU}.granted") == {}
    assert pmcd.value("hwperf.job.source.state") == "ok"

    world.processes(1)
    wait_for_values(pmcd, "gpu.list", {"job_1": "", "job_2": ""})
    (pmcd.dir / "jobs/job_1").rename(pmcd.dir / "gone")
    wait_for_values(pmcd, "ended.count", {"": 1})
    ended = {name: pmcd.values(f"hwperf.job.ended.gpu.{name}") for name in ("list", "reserved")}
    assert [list(values.values()) for values in ended.values()] == [["gpu1"], [""]]


def test_a_report_does_not_blame_a_job_for_a_gpu_that_was_never_its_own(pmcd, world):
    def has_logged(gpus):
        dump = pmcd.run("pmdumplog", archive, f"{GPU}.list", check=False).stdout
        return dump.count(f'value "{gpus}"') >= 4

    world.set(0, utilization=0)
    map_gpu(pmcd, "0", "1\n")
    with pmcd.logger("hwperf.job", "hwperf.gpu") as archive:
        wait_for(lambda: has_logged("gpu0"), "samples with the wrong GPU")
        world.processes(1, (PID, MIB, 20))
        wait_for(lambda: has_logged("gpu1"), "samples with the right one")
    shown = report_json(1, "-a", archive)
    assert (shown["job"]["gpus"], shown["findings"]) == (1, [])
    assert shown["totals"]["gpu_energy_joules"] is None


def test_other_prologs_files_are_read_and_what_is_not_is_named(pmcd, world):
    world.mig(1, {3: ("3g.40gb", 30), 5: ("1g.10gb", 10)})
    map_gpu(pmcd, world.keys["nvml.0.uuid"], "1 1000\n")
    map_gpu(pmcd, "MIG-1-5", "2 1000\n")
    map_gpu(pmcd, "gpu1.gi3", "1,2\n")
    wait_for_values(pmcd, "gpu.mig", {"job_1": "gpu1.gi3", "job_2": "gpu1.gi3,gpu1.gi5"})
    assert pmcd.values(f"{GPU}.list") == {"job_1": "gpu0,gpu1", "job_2": "gpu1"}
    assert pmcd.values(f"{GPU}.granted") == {"job_1": 2, "job_2": 2}
    assert "mapping" not in pmcd.tool("check", "-c", pmcd.config).stdout

    map_gpu(pmcd, "first", "1\n")
    map_gpu(pmcd, "0", "\njob=2\n")
    map_gpu(pmcd, "7", "2\n")
    wait_for_reason(pmcd, "give job_2 gpu7, which cannot be identified")
    strict = pmcd.tool("check", "--strict", "-c", pmcd.config, check=False)
    for problem in "mapping/first: ignored, since its name", "mapping/0: line 2 is not a job id":
        wait_for_reason(pmcd, problem)
        assert problem in strict.stdout and problem in strict.stderr


def test_a_process_is_followed_from_one_real_cgroup_to_another(pmcd, batch):
    with World(pmcd.dir, gpus=2) as world:
        batch.add("job_1", 0)
        first = batch.run("job_1")
        pmcd.start(f"[perf]\npresets = []\n{world.config(interval='100ms')}{batch.config()}")
        world.processes(0, (first.pid, MIB, 0))
        world.processes(1, (PID, MIB, 0))
        wait_for_values(pmcd, "gpu.list", {"job_1": "gpu0"})
        batch.add("job_11", 1)
        for top in batch.tops:
            (top / "job_11/cgroup.procs").write_text(str(first.pid))
        wait_for_values(pmcd, "gpu.list", {"job_1": "", "job_11": "gpu0"})
