"""What `hwperf sample` shows of a whole node, and of one job, on a terminal of 80 by 24."""

import json
import os
import pty
import re
import subprocess
import termios

import pytest

from harness import NOBODY, REPO, TOOL, tree, wait_for
from harness.gpu import World
from harness.pmcd import Pmcd
from harness.pmu import steady_node

pytestmark = pytest.mark.xdist_group("sample-overview")

GIB = 1 << 30
# NVML's nvmlClocksEventReason bits.
IDLE, SW_POWER_CAP, HW_THERMAL = 0x1, 0x4, 0x40
# Job N has gpuN. Their names are those that sacct gives.
VARIABLES = {
    2: {"SLURM_ARRAY_JOB_ID": 90, "SLURM_ARRAY_TASK_ID": 10},
    3: {"SLURM_ARRAY_JOB_ID": 90, "SLURM_ARRAY_TASK_ID": 9},
    4: {"SLURM_HET_JOB_ID": 103, "SLURM_JOB_ID_HET_GROUP_0": 103, "SLURM_JOB_ID_HET_GROUP_1": 104},
    7: {"SLURM_JOB_GPUS": 7, "CUDA_VISIBLE_DEVICES": "MIG-7-3"},
}
NAMES = ["100", "101", "90_10", "90_9", "103+1", "105", "106", "107"]


@pytest.fixture(scope="module")
def busy_node():
    """16 CPUs, eight GPUs and eight jobs. The last job has one of two MIG instances."""
    with Pmcd() as pmcd, World(pmcd.dir, gpus=8) as gpus:
        node = steady_node(pmcd)
        gpus.mig(7, {3: ("3g.40gb", 80), 5: ("1g.10gb", 10)})
        for gpu, reasons in enumerate([IDLE, SW_POWER_CAP, SW_POWER_CAP | HW_THERMAL]):
            gpus.set(gpu, throttle_reasons=reasons)
        for gpu in range(8):
            job, cgroup = 100 + gpu, f"sys/fs/cgroup/batch/job_{100 + gpu}"
            variables = {"SLURM_JOB_ID": job, "SLURM_JOB_NUM_NODES": 1} | VARIABLES.get(gpu, {})
            node.write(f"proc/{job}/environ", "".join(f"{k}={v}\0" for k, v in variables.items()))
            node.write(f"proc/{job}/status", f"Name:\ta.out\nUid:\t{NOBODY}\t0\t0\t0")
            files = {
                "cgroup.procs": job,
                "cpuset.cpus": f"{2 * gpu}-{2 * gpu + 1}",
                "cpuset.cpus.effective": f"{2 * gpu}-{2 * gpu + 1}",
                "cpu.stat": "usage_usec 5",
                "memory.current": 9 * GIB,
                "memory.max": 64 * GIB,
                "memory.stat": f"anon {3 * GIB}\nshmem 0",
            }
            for name, text in files.items():
                node.write(f"{cgroup}/{name}", text)
            if gpu < 7:
                node.write(f"var/gpu-jobs/{gpu}", job)
        jobs = 'cgroups = ["/sys/fs/cgroup/batch/job_*"]\ngpu_mapping_dir = "/var/gpu-jobs"\n'
        node.start(f"{gpus.config(interval='200ms')}[jobs]\n{jobs}")
        for name, count in ("gpu.mig", 1), ("array_id", 2), ("het_id", 1), ("user", 8):
            wait_for(lambda n=name, c=count: len(pmcd.values(f"hwperf.job.{n}")) == c, name)
        wait_for(lambda: pmcd.values("hwperf.mig.prof.sm_active"), "GPU readings")
        yield pmcd


def screen(env, *args, until):
    """The lines of the first frame in which each of the patterns is found."""
    ours, its = pty.openpty()
    termios.tcsetwinsize(its, (24, 80))
    command = list(map(str, [TOOL, "sample", "-t", "0.3", *args]))
    with (
        subprocess.Popen(command, env=env | {"TERM": "xterm"}, stdout=its) as process,
        open(ours, "rb", buffering=0) as terminal,
    ):
        os.close(its)
        try:
            shown = b""
            for _ in range(100):
                while b"\x1b[J" not in shown:
                    shown += terminal.read(4096)
                frame, _, shown = shown.partition(b"\x1b[J")
                text = re.sub(r"\x1b\[\w+?(?<=[A-Z])|\r", "", frame.decode())
                if all(re.search(f"(?m){pattern}", text) for pattern in until):
                    return text.splitlines()
        finally:
            process.kill()
    pytest.fail(f"no frame had all of {until}; the last was\n{text}")


def first_words(lines, title):
    start = next(at for at, line in enumerate(lines) if line.startswith(f"{title} "))
    return [line.split()[0] for line in lines[start + 1 : start + 9]]


def test_eight_gpus_and_eight_jobs_fit(busy_node):
    gpu = r"75% +60% .*\d\.0 of 80 GiB .*250 W +45 C"
    wanted = [
        rf"^gpu0 +{gpu} +no +100 +nobody$",
        rf"^gpu1 +{gpu} +power cap +101 +nobody$",
        rf"^gpu2 +{gpu} +heat +90_10 +nobody$",
        r"^socket1 +1\.50 +3\.00 +80\.0 .* 96\.0 .*200 W",
        r"^103\+1 +nobody +0\.0 of 2 cores +1\.50 +20\.0 +3\.0 of 64 GiB +1 at 75%$",
        r"^107 .* 1 MIG$",
    ]
    lines = screen(busy_node.env, until=wanted)
    assert first_words(lines, "gpu") == [f"gpu{number}" for number in range(8)]
    assert first_words(lines, "job") == ["90_9", "90_10", "100", "101", "103+1", *NAMES[5:]]
    assert not any("enabled" in line for line in lines)


def test_a_mig_job_is_shown_its_own_instance_and_not_the_board(busy_node):
    lines = screen(busy_node.env, "--job", 107, until=[r"^gpu7\.gi3 +80% .* 107 +nobody$"])
    assert [line.split()[0] for line in lines if line.startswith("gpu")] == ["gpu7.gi3"]
    assert rows(busy_node, 107, "sm_active") == {"gpu7.gi3"}


def rows(pmcd, job, metric="job.id"):
    done = pmcd.tool("sample", "--json", "-t", "0.05", "-s", 1, "--job", job, metric)
    return {value["instance"] for value in json.loads(done.stdout)["values"]}


@pytest.mark.parametrize(
    "typed, jobs",
    [
        ("90_9", [103]),
        ("90_10.0", [102]),
        ("100.0", [100]),
        ("100.BATCH", [100]),
        ("103+1", [104]),
        ("100,job_105", [100, 105]),
    ],
)
def test_a_job_is_named_as_for_sacct(busy_node, typed, jobs):
    assert rows(busy_node, typed) == {f"job_{job}" for job in jobs}


def test_an_arrays_id_leads_to_its_tasks(busy_node):
    done = busy_node.tool("sample", "-t", "0.05", "--job", 90, check=False)
    assert done.returncode == 1 and done.stderr.endswith("name one of its parts: 90_9, 90_10\n")


def test_scripts_still_get_the_main_readings_of_release_0_2(busy_node):
    done = busy_node.tool("sample", "--json", "-t", "0.3", "-s", 1)
    metrics = {value["metric"] for value in json.loads(done.stdout)["values"]}
    leaves = "cpu.instructions", "uncore.memory.enabled", "job.cpu.count", "gpu.clock.sm"
    assert {f"hwperf.{leaf}" for leaf in leaves} | {"hwrate.cpu.clock"} <= metrics


@pytest.mark.parametrize("board", ["orin-nx-r36", "agx-orin-r39"])
def test_an_orin_fits_with_all_its_zones_in_order(pmcd, board):
    tree.unpack(REPO / f"qa/data/jetson/{board}.tree", pmcd.dir / "board")
    pmcd.start("", ["--sysroot", pmcd.dir / "board"])
    zones = sorted(wait_for(lambda: pmcd.values("hwperf.jetson.temperature"), "the zones"))
    rails = wait_for(lambda: pmcd.values("hwperf.jetson.power.rail"), "the rails")
    text = "\n".join(screen(pmcd.env, until=[r"^gpu0 +\d+%", "total", *zones, *rails]))
    assert "more lines" not in text
    for device in pmcd.values("hwperf.jetson.throttle.state"):
        assert re.search(rf"{device} +no\b", text)
    assert sorted(zones, key=text.index) == zones
