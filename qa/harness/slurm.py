"""A one-node cluster of Debian's Slurm, with or without the shipped prolog and epilog.

Needs root, slurmd, slurmctld, slurm-client and munge. The cluster has its own network, with
loopback alone, its own /run, and a cgroup of its own as the root of all that it sees.
"""

import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest  # type: ignore[import-not-found, unused-ignore]

from harness import NOBODY, REPO, TOOL, cgroups, run, wait_for
from harness.pmcd import Pmcd

needed = pytest.mark.skipif(
    not os.environ.get("HWPERF_TEST_SLURM"), reason="opt-in: set HWPERF_TEST_SLURM=1"
)

V1_CONTROLLERS = "cpuset", "freezer", "cpuacct", "memory"
GPUS = 2
SLURM_CONF = """
ClusterName=hwperf
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/spool
SlurmctldLogFile={dir}/slurmctld.log
SlurmdLogFile={dir}/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
JobAcctGatherType=jobacct_gather/cgroup
GresTypes=gpu
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
{prolog}
NodeName=localhost NodeAddr=127.0.0.1 {node} RealMemory=2000 Gres=gpu:{gpus} Features=perflock
PartitionName=main Nodes=localhost Default=YES
"""
PROLOG = f"""
PrologFlags=Contain
Prolog={REPO}/config/slurm/hwperf-prolog
Epilog={REPO}/config/slurm/hwperf-epilog
"""
MOUNT = {
    "v1": """mount -t tmpfs none /sys/fs/cgroup
        for name in cpuset freezer cpuacct memory; do
            mkdir /sys/fs/cgroup/$name
            together=$(grep -E "[:,]$name[:,]" /proc/self/cgroup | cut -d: -f2)
            mount -t cgroup -o $together none /sys/fs/cgroup/$name
        done""",
    "v2": """mount -t tmpfs none /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup
        mkdir /sys/fs/cgroup/{system.slice,init.scope}
        echo $$ >/sys/fs/cgroup/init.scope/cgroup.procs""",
}
BOOT = """
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # glibc resolves nothing where 127.0.0.1 is all there is
mount -t tmpfs -o mode=755 none /run
mount --bind {dir}/bin /usr/local/bin
mount --bind {dir}/pcp.conf /etc/pcp.conf
{mount_cgroups}
munged --foreground --key-file {dir}/munge.key --socket /run/munge.socket \\
    --pid-file /run/munged.pid --seed-file /run/munged.seed &
until [ -S /run/munge.socket ]; do sleep 0.1; done
slurmctld -D &
slurmd -D &
touch {dir}/booted
wait
"""


class Cluster:
    def __init__(self, pmcd: Pmcd, version: str, tops: Sequence[Path], has_prolog: bool) -> None:
        self.dir = pmcd.dir / "slurm"
        for directory in "bin", "state", "spool", "work":
            (self.dir / directory).mkdir(parents=True)
        os.chown(self.dir / "work", NOBODY, NOBODY)
        shutil.copy(TOOL, self.dir / "bin")
        (self.dir / "munge.key").touch(0o600)
        (self.dir / "munge.key").write_bytes(secrets.token_bytes(128))
        settings = Path("/etc/pcp.conf").read_text()
        for name, directory in ("PMDAS", "pmdas"), ("SYSCONF", "etc"):
            settings = re.sub(f"(?m)^(PCP_{name}_DIR)=.*", rf"\1={pmcd.dir}/{directory}", settings)
        (self.dir / "pcp.conf").write_text(settings)
        [node] = re.findall("CPUs=.*ThreadsPerCore=[0-9]+", run("slurmd", "-C").stdout)
        prolog = PROLOG if has_prolog else ""
        conf = SLURM_CONF.format(dir=self.dir, prolog=prolog, node=node, gpus=GPUS)
        (self.dir / "slurm.conf").write_text(conf)
        cgroup_conf = f"CgroupPlugin=cgroup/{version}\nConstrainCores=yes\nIgnoreSystemd=yes\n"
        (self.dir / "cgroup.conf").write_text(f"{cgroup_conf}ConstrainRAMSpace=yes\n")
        # Slurm hands out any device files as GPUs.
        devices = [self.dir / f"nvidia{gpu}" for gpu in range(GPUS)]
        for device, harmless in zip(devices, ["/dev/zero", "/dev/full"], strict=True):
            device.symlink_to(harmless)
        (self.dir / "gres.conf").write_text("".join(f"Name=gpu File={d}\n" for d in devices))
        self.env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        self.env["SLURM_CONF"] = str(self.dir / "slurm.conf")

        enter = "".join(f"echo $$ >{top}/cgroup.procs\n" for top in tops)
        enter += 'exec unshare --mount --net --uts --cgroup bash -ec "$0"'
        boot = BOOT.format(dir=self.dir, mount_cgroups=MOUNT[version])
        with (self.dir / "boot.log").open("w") as log:
            command = ["bash", "-ec", enter, boot]
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        self.enter = f"{shutil.which('nsenter')} --target {self.process.pid} --mount"

    def as_user(self, *command: object, **options: Any) -> subprocess.CompletedProcess[str]:
        user = f"--net --uts --setuid {NOBODY} --setgid {NOBODY} env --chdir {self.dir}/work"
        return run(*self.enter.split(), *user.split(), *command, env=self.env, **options)

    def submit(self, script: str, *options: str) -> str:
        return self.as_user("sbatch", "--parsable", *options, "--wrap", script).stdout.strip()

    def wait_for_output(self, job: str, text: str) -> str:
        output = self.dir / f"work/slurm-{job}.out"
        wait_for(lambda: output.exists() and text in output.read_text(), f"job {job}", 60)
        return output.read_text()

    def wait_for_end(self, job: str) -> None:
        wait_for(
            lambda: job not in self.as_user("squeue", "-ho", "%i").stdout.split(), "its end", 60
        )

    def is_idle(self) -> bool:
        return self.as_user("sinfo", "-h", "-o", "%T", check=False).stdout == "idle\n"


@contextmanager
def cluster(
    pmcd: Pmcd, config: str, env: Mapping[str, str] | None = None, has_prolog: bool = True
) -> Iterator[Cluster]:
    """Starts Slurm, and pmcd with the agent inside its mounts. Gives it once the node is idle."""
    # Slurm refuses v2 on a machine that also has v1.
    version = "v1" if cgroups.v1("cpuset") else "v2"
    mounts = list(map(cgroups.v1, V1_CONTROLLERS)) if version == "v1" else [cgroups.v2()]
    if not all(mounts):
        pytest.skip(f"needs cgroup v2, or v1 with {V1_CONTROLLERS}")
    name = f"hwperf-test-{secrets.token_hex(4)}"
    tops = [mount / name for mount in mounts if mount]
    slurm = None
    try:
        for top in tops:
            cgroups.make(top)
        slurm = Cluster(pmcd, version, tops, has_prolog)
        wait_for((slurm.dir / "booted").exists, "the daemons")
        pmcd.start(config, env=env, launcher=slurm.enter)
        wait_for(slurm.is_idle, "an idle node", 60)
        yield slurm
    finally:
        for top in tops:
            cgroups.remove(top)
        if slurm:
            slurm.process.wait(30)
            print((slurm.dir / "boot.log").read_text())
