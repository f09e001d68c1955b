"""What a release leaves for later ones to open: qa/compat/RELEASE. qa/record-release writes it."""

import re
import shutil
import sys
from pathlib import Path

from harness import NOBODY, REPO, TOOL, run, tree, wait_for
from harness.allocations import FakeSlurm
from harness.golden import COMPAT
from harness.gpu import World
from harness.pmcd import Pmcd

# What a release is given, as opposed to what it writes.
INPUTS = "hwperf.toml", "perfevent.conf", "ids"
# The CPU time of the recorded jobs, in seconds. The first has ended, and the second still runs.
JOBS = {"4711": 3, "4712": 5}


def releases() -> list[Path]:
    """The oldest first."""
    directories = (path for path in COMPAT.iterdir() if path.is_dir())
    return sorted(directories, key=lambda path: [int(part) for part in path.name.split(".")])


def start(pmcd: Pmcd, release: Path) -> FakeSlurm:
    """Starts an agent with a release's config and id map, simulated GPUs, a Jetson and Slurm."""
    root, conf = pmcd.dir / "root", pmcd.dir / "pmdas/perfevent/perfevent.conf"
    slurm = FakeSlurm(root)
    shutil.rmtree(root / "sys/devices/system")
    tree.unpack(REPO / "qa/data/jetson/orin-nx-r36.tree", root)
    for real in "/sys/bus/event_source", "/sys/devices/system":
        (root / real[1:]).symlink_to(real)
    slurm.write("proc/sys/kernel/random/boot_id", pmcd.dir.name)
    for file, place in ("ids", pmcd.state_dir / "ids"), ("perfevent.conf", conf):
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(release / file, place)
    world = World(pmcd.dir, gpus=1)
    config = (release / "hwperf.toml").read_text().replace('engine = "off"', 'engine = "embedded"')
    config = re.sub(r'"(lib.*\.so\.\d)"', rf'"{world.dir}/\1"', config)
    pmcd.start(re.sub(r"(?m)^cgroups = .*", "", config), ["--sysroot", root])
    ready = "hwperf.gpu.power", "hwperf.jetson.gpu.load"
    wait_for(lambda: all(pmcd.fetch(*ready).values()), "every source")
    return slurm


def run_jobs(pmcd: Pmcd, slurm: FakeSlurm) -> None:
    for cpu, (job, seconds) in enumerate(JOBS.items()):
        facts = {"JOB_ID": job, "JOB_NAME": "fold", "JOB_ACCOUNT": "chem", "CLUSTER_NAME": "north"}
        task = slurm.task(int(job), {f"SLURM_{name}": value for name, value in facts.items()})
        slurm.process(task, "a.out", NOBODY)
        slurm.start(f"job_{job}", task, str(cpu), cpu_seconds=seconds)
    known = "hwperf.job.name", "hwperf.job.cpu.time"
    wait_for(lambda: all(len(jobs) == len(JOBS) for jobs in pmcd.fetch(*known).values()), "jobs")
    slurm.end(f"job_{min(JOBS)}")
    wait_for(lambda: pmcd.value("hwperf.job.ended.count") == 1, "the first job's end")


def archive_everything(pmcd: Pmcd) -> Path:
    wanted, archive = pmcd.dir / "logger.conf", pmcd.dir / "archive"
    wanted.write_text("log mandatory on every 200 msec { hwperf perfevent }\n")
    pmcd.run(
        "pmlogger", "-H", "node1", "-s", 3, "-c", wanted, "-l", pmcd.dir / "log/logger", archive
    )
    return archive


def record(release: Path) -> None:
    """Writes what this build stores. The inputs that `release` lacks are the last release's."""
    last = [path for path in releases() if path != release][-1]
    release.mkdir(exist_ok=True)
    for name in INPUTS:
        if not (release / name).exists():
            shutil.copyfile(last / name, release / name)
    with Pmcd() as pmcd:
        run_jobs(pmcd, start(pmcd, release))
        archive = archive_everything(pmcd)
        pmcd.halt()
        ranking = pmcd.tool("report", "-a", archive, "--since", 0, "--json").stdout
        (release / "ranking.json").write_text(ranking)
        [state] = pmcd.state_dir.glob("jobs.*")
        shutil.copyfile(state, release / "jobs")
        shutil.copyfile(pmcd.state_dir / "ids", release / "ids")
        for part in pmcd.dir.glob("archive.*"):
            kept = shutil.copy(part, release)
            if part.suffix != ".index":
                run("xz", "--force", kept)


if __name__ == "__main__":
    version = run(TOOL, "--version").stdout.split()[-1]
    directory = Path(sys.argv[1]) if sys.argv[1:] else COMPAT / version.rpartition(".")[0]
    record(directory)
    print(f"Recorded {version} in {directory}")
