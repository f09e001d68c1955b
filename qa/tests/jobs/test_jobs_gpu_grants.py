"""The GPUs that Slurm gives to a job, by its prolog or its environment, on simulated GPUs."""

import subprocess
from contextlib import ExitStack

import pytest

from harness import BIN, NOBODY, REPO, run, wait_for
from harness.cgroups import fake_job, wait_for_values
from harness.gpu import MIB, World

GPU = "hwperf.job.gpu"
# The minors of gpu0 to gpu3. With the usual gres.conf, Slurm's GPU 0 is therefore gpu2.
MINORS = 2, 3, 0, 1


class Node:
    """Four GPUs, of which gpuN is 10 * (N + 1) percent busy."""

    def __init__(self, pmcd, stack):
        self.pmcd, self.stack = pmcd, stack
        self.world = world = stack.enter_context(World(pmcd.dir, gpus=4))
        for gpu, minor in enumerate(MINORS):
            world.field(gpu, 55, minor)
            world.script({f"nvml.{gpu}.minor": minor})
            world.set(gpu, utilization=10 * (gpu + 1))
        (pmcd.dir / "gres.conf").write_text("Name=gpu File=/dev/nvidia[0-3]\n")
        self.conf = {"SLURM_CONF": str(pmcd.dir / "slurm.conf")}
        jobs = f'cgroups = ["{pmcd.dir}/jobs/job_*"]\ngpu_mapping_dir = "{pmcd.dir}/mapping"\n'
        config = f"[perf]\npresets = []\n{world.config(interval='100ms')}[jobs]\n{jobs}"
        pmcd.start(config, env=self.conf)

    def script(self, stage, job, **variables):
        given = {"SLURM_JOB_ID": str(job), "SLURM_JOB_UID": str(NOBODY), "SLURM_JOB_NUM_NODES": "1"}
        given |= self.conf | {"PATH": str(BIN), "HWPERF_SLURM_DIR": str(self.pmcd.dir / "slurm")}
        done = run(REPO / f"config/slurm/hwperf-{stage}", env=self.pmcd.env | given | variables)
        assert done.stderr == ""

    def start(self, job, **variables):
        """Gives the job a cgroup with one task, and returns the task's pid."""
        environment = {"SLURM_JOB_ID": str(job), "SLURM_JOB_NUM_NODES": "1"} | variables
        task = subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env=environment, user=NOBODY)
        self.stack.enter_context(task)
        fake_job(self.pmcd.dir / f"jobs/job_{job}", job, (task.pid,))
        return task.pid

    def expect(self, name, **values):
        wait_for_values(self.pmcd, f"gpu.{name}", values)

    def wait_for_reason(self, text):
        wait_for(lambda: text in self.pmcd.value("hwperf.job.source.reason"), text)

    def percent_busy(self, job):
        def read():
            values = self.pmcd.fetch(GPU)
            enabled, busy = (values[f"{GPU}.{name}"].get(job) for name in ("enabled", "busy_time"))
            return busy and enabled > 1e6 and 100 * busy / enabled

        return wait_for(read, "a second of charges")


@pytest.fixture
def node(pmcd, root):
    with ExitStack() as stack:
        yield Node(pmcd, stack)


def test_a_job_holds_the_prologs_gpu_from_before_its_first_step(node, pmcd):
    node.script("prolog", 1, SLURM_JOB_GPUS="0", CUDA_VISIBLE_DEVICES="0")
    # A site's own prolog has taken Slurm's number for the index.
    (pmcd.dir / "mapping/0").write_text("1\n")
    node.expect("reserved", job_1="gpu2")
    assert node.percent_busy("job_1") == pytest.approx(30, rel=0.15)
    node.world.processes(2, (node.start(1, SLURM_JOB_GPUS="1,2,3"), MIB, 30))
    node.expect("opened", job_1="gpu2")
    assert pmcd.values(f"{GPU}.list") == {"job_1": "gpu2"}
    assert pmcd.values(f"{GPU}.granted") == {"job_1": 1}
    assert "believed" not in pmcd.value("hwperf.job.source.reason")


def test_a_job_whose_epilog_was_lost_gives_its_gpu_to_the_next(node, pmcd):
    node.script("prolog", 1, SLURM_JOB_GPUS="0,1")
    node.expect("list", job_1="gpu2,gpu3")
    node.script("prolog", 2, SLURM_JOB_GPUS="1")
    node.expect("list", job_1="gpu2", job_2="gpu3")
    assert node.percent_busy("job_2") == pytest.approx(40, rel=0.15)
    assert pmcd.values(f"{GPU}.shared_time") == {"job_1": 0, "job_2": 0}


def test_without_the_prolog_a_job_holds_the_gpus_of_its_environment(node, pmcd):
    node.start(1, SLURM_JOB_GPUS="0", CUDA_VISIBLE_DEVICES="0")
    node.start(2, SLURM_STEP_ID="0", SLURM_STEP_GPUS="2", SLURM_GPUS_ON_NODE="1")
    node.start(3)
    node.expect("reserved", job_1="gpu2", job_2="gpu0", job_3="")
    # A step may have only some of its job's GPUs.
    node.expect("granted", job_1=1, job_3=0)
    assert node.percent_busy("job_1") == pytest.approx(30, rel=0.15)
    assert pmcd.value(f"{GPU}.opened", "job_1") == ""

    (pmcd.dir / "gres.conf").unlink()
    node.start(4, SLURM_JOB_GPUS="1")
    node.wait_for_reason("gives job_4 Slurm's GPU 1, which cannot be identified")
    assert pmcd.value(f"{GPU}.list", "job_4") == ""


def test_a_mapping_by_slurms_numbers_gives_way_to_the_environment(node, pmcd):
    (pmcd.dir / "mapping").mkdir()
    (pmcd.dir / "mapping/0").write_text("1\n")
    task = node.start(1, SLURM_JOB_GPUS="0")
    node.expect("reserved", job_1="gpu0")
    node.world.processes(2, (task, MIB, 30))
    node.expect("reserved", job_1="gpu2")
    node.wait_for_reason("give job_1 gpu0, which is not believed")
    node.world.processes(2)
    node.expect("memory.used", job_1=0)

    pmcd.halt()
    pmcd.start(None, env=node.conf)
    node.expect("opened", job_1="gpu2")
    node.expect("list", job_1="gpu2")


def test_a_forged_environment_takes_no_gpu_and_shares_none(node, pmcd):
    node.script("prolog", 1, SLURM_JOB_GPUS="0")
    node.start(2, SLURM_JOB_GPUS="1")
    node.world.processes(0, (node.start(3, SLURM_JOB_ID=""), MIB, 10))
    node.start(4, SLURM_JOB_ID="")
    (pmcd.dir / "mapping/1").write_text("4\n")
    held = {"job_1": "gpu2", "job_2": "gpu3", "job_3": "gpu0", "job_4": "gpu1"}
    node.expect("list", **held)
    node.start(5, SLURM_JOB_GPUS="0,1,2,3")
    node.wait_for_reason("gives job_5 gpu0,gpu1,gpu2,gpu3, which is not believed")
    assert pmcd.values(f"{GPU}.list") == held | {"job_5": ""}
    assert set(pmcd.values(f"{GPU}.shared_time").values()) == {0}
    assert pmcd.values(f"{GPU}.granted") == {"job_1": 1, "job_2": 1, "job_4": 1}
    assert pmcd.value("hwperf.job.source.state") == "ok"


def test_a_mig_job_gets_its_instance(node, pmcd):
    node.world.mig(1, {3: ("3g.40gb", 30), 5: ("1g.10gb", 10), 6: ("1g.10gb", 0)})
    node.script("prolog", 1, SLURM_JOB_GPUS="4", CUDA_VISIBLE_DEVICES="MIG-1-5")
    task = node.start(2, SLURM_JOB_GPUS="3", CUDA_VISIBLE_DEVICES="MIG-1-3")
    of_old_driver = f"MIG-{node.world.keys['nvml.1.uuid']}/6/0"
    node.start(3, SLURM_JOB_GPUS="5", CUDA_VISIBLE_DEVICES=of_old_driver)
    instances = {"job_1": "gpu1.gi5", "job_2": "gpu1.gi3", "job_3": "gpu1.gi6"}
    node.expect("mig", **instances)
    node.world.processes(1, (task, MIB, 30), mig=3)
    node.expect("opened", job_1="", job_2="gpu1", job_3="")
    assert pmcd.values(f"{GPU}.mig") == instances
    assert pmcd.values(f"{GPU}.granted") == dict.fromkeys(instances, 1)
    assert pmcd.values(f"{GPU}.busy_time") == {}
    node.script("epilog", 1)
    ended = wait_for(lambda: pmcd.values("hwperf.job.ended.gpu.mig"), "the job's end")
    assert list(ended.values()) == ["gpu1.gi5"]
