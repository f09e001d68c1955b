"""Slurm on the booted nodes: its two setups, its jobs, and what it and they say of themselves."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness import manual, run
from harness.nodes import NODE1, NODES, SHARE, Node, on_both

SACCT_FIELDS = "jobidraw,user,jobname,nnodes,start,end"


def documented(start: str) -> str:
    """The block of docs/slurm.md that starts so."""
    return manual.block("docs/slurm.md", start)


def configure(setup: str) -> None:
    """Restarts Slurm with its `defaults`, or with the `recipe`."""
    script = "cp /root/node/slurm.conf /etc/slurm; rm -f /etc/slurm/cgroup.conf\n"
    if setup == "recipe":
        script += documented("install")
        for file in "slurm.conf", "cgroup.conf":
            script += f"printf %s {shlex.quote(documented(f'# {file}'))} >>/etc/slurm/{file}\n"
    NODE1.run("scancel --partition=all")
    wait_until('[ -z "$(squeue --noheader)" ]')
    on_both(lambda node: node.run(f"{script}systemctl stop slurmd slurmctld"))
    on_both(lambda node: node.run("systemctl start slurmctld slurmd"))
    wait_for_idle_nodes()


def wait_until(condition: str) -> None:
    """Waits for a shell's condition on the controller's node."""
    NODE1.run(f"until {condition}; do sleep 2; done")


def wait_for_idle_nodes() -> None:
    wait_until('[ "$(squeue --noheader; sinfo --noheader --format=%T)" = idle ]')


def as_user(user: str, script: str, node: Node = NODE1) -> str:
    return node.run(f"cd /share; runuser -u {user} -- bash -euc {shlex.quote(script)}")


@dataclass(frozen=True)
class Accounted:
    """A run of a job, as `sacct --completion` has it."""

    user: str
    name: str
    nodes: int
    start: float
    end: float


@dataclass(frozen=True)
class Job:
    number: int

    @property
    def output(self) -> str:
        file = SHARE / f"{self.number}.out"
        return file.read_text() if file.exists() else ""

    @property
    def loads(self) -> list[dict[str, Any]]:
        """What each of the job's `load` programs has said, in the order of their ends."""
        return [json.loads(line) for line in re.findall(r"(?m)^\{.*\}$", self.output)]

    def wait_for_output(self, text: str) -> None:
        NODE1.wait_for(lambda: text in self.output, f"job {self.number} to print {text}")


def sbatch(user: str, script: str, options: str) -> Job:
    options = f"--parsable --output=%j.out --open-mode=append {options}"
    return Job(int(as_user(user, f"sbatch {options} --wrap {shlex.quote(script)}").split()[-1]))


def salloc(user: str, script: str, options: str) -> Job:
    """Returns when the script, which runs outside the allocation, has ended."""
    script = f"echo job $SLURM_JOB_ID; exec >>$SLURM_JOB_ID.out; {script}"
    output = as_user(user, f"salloc {options} sh -ec {shlex.quote(script)}")
    [number] = re.findall(r"(?m)^job (\d+)$", output)
    return Job(int(number))


def accounting() -> dict[int, list[Accounted]]:
    def when(text: str) -> float:
        return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()

    runs: dict[int, list[Accounted]] = {}
    listing = NODE1.run(f"sacct --completion --allusers --noheader --parsable2 -o {SACCT_FIELDS}")
    # It also complains of the fields that Slurm itself has written for arrays and components.
    for line in re.findall(r"(?m)^\d+\|.*", listing):
        number, user, name, nodes, start, end = line.split("|")
        accounted = Accounted(user.partition("(")[0], name, int(nodes), when(start), when(end))
        runs.setdefault(int(number), []).append(accounted)
    return runs


def cgroup_cpu_seconds() -> dict[tuple[int, str], list[float]]:
    """For a job and node, the CPU time that watch-jobs last saw in each cgroup that it had."""
    seconds: dict[tuple[int, str], dict[str, float]] = {}
    for node in NODES:
        for line in node.run("cat /var/log/watch-jobs").splitlines():
            job, cgroup, microseconds = line.split()
            seconds.setdefault((int(job), node.name), {})[cgroup] = int(microseconds) / 1e6
    return {place: list(cgroups.values()) for place, cgroups in seconds.items()}


def collect_archives(directory: Path) -> None:
    """Waits until each node's pmlogger has taken a sample of the jobs, and copies the archives."""

    def collect(node: Node) -> None:
        since = node.run("date +%s").strip()

        def has_sample() -> bool:
            node.run("tar cf /share/$HOSTNAME.tar -C /var/log/pcp/pmlogger $HOSTNAME || [ $? = 1 ]")
            run("tar", "xf", SHARE / f"{node.name}.tar", "-C", directory)
            when = datetime.fromtimestamp(int(since) + 1, UTC).strftime("@%a %b %d %T %Y")
            newest = max((directory / node.name).glob("*.meta"), key=lambda f: f.stat().st_mtime)
            dump = run(
                "pmdumplog", "-Z", "UTC", "-S", when, newest, "hwperf.job.count", check=False
            )
            return "(hwperf.job.count): value" in dump.stdout

        node.wait_for(has_sample, "pmlogger's next sample", pause=10)

    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    on_both(collect)
