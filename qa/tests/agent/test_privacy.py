"""Who gets the names of users' programs and jobs, from every source and in every file."""

import re
import resource
import shutil
import subprocess
import urllib.request
from contextlib import ExitStack

import pytest

from harness import NOBODY, cuda, sandbox, users, wait_for
from harness.cgroups import fake_job
from harness.downloads import Unavailable
from harness.gpu import World
from harness.jetson import Board
from harness.pmcd import Pmcd
from harness.prometheus import address, pmproxy

OTHER = 60_417
# The names that a user has given to a holder of the lock, a job, and processes of three sources.
HOLDER, JOB, ON_GPU, TRACED, ON_JETSON = (
    "s3cr_hold",
    "s3cr_job",
    "s3cr_gpu",
    "s3cr_cuda",
    "s3cr_jet",
)
COMMANDS = {HOLDER, ON_GPU, TRACED}
SHOW_ALL = "-f", "-l", "hwperf"


def secrets(text):
    return set(re.findall(r"s3cr_[a-z]+", text))


class Site:
    """A pmcd in a mount namespace with a /proc of its own, and one user's work beside it."""

    def __init__(self, stack, options):
        self.stack, self.pmcd = stack, stack.enter_context(Pmcd())
        mount = f"mount -t proc -o {options} proc /proc && echo ready && exec cat"
        keeper = stack.enter_context(
            subprocess.Popen(
                ["unshare", "--mount", "sh", "-c", mount],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        assert keeper.stdout.readline() == b"ready\n"
        self.enter = [shutil.which("nsenter"), f"--mount=/proc/{keeper.pid}/ns/mnt"]

    def start(self):
        pmcd = self.pmcd
        world = self.stack.enter_context(World(pmcd.dir, gpus=1))
        extra = f'[jobs]\ncgroups = ["{pmcd.dir}/jobs/job_*"]\n[cuda]\nenabled = true\n'
        self.config = world.config("nvml", "50ms", extra)
        pmcd.start(self.config, launcher=" ".join([*self.enter, f"--wd={pmcd.dir}/log"]))
        self.traced = self.stack.enter_context(self.traced_program())
        self.traced.do("on(1, launch_as, b'camera', 1, 1000)")
        task = self.run_user(ON_GPU, "env", "SLURM_JOB_ID=7", f"SLURM_JOB_NAME={JOB}")
        fake_job(pmcd.dir / "jobs/job_7", pids=(task.pid,))
        world.processes(0, (task.pid, 1 << 26, 50))
        self.holder = self.run_user(HOLDER, users.public_tool(pmcd), "lock", "--only", "cpu")
        for name in (
            "job.restarts",
            "gpu.proc.memory.used",
            "cuda.thread.kernels",
            "lock.holder.pid",
        ):
            wait_for(lambda name=name: any(pmcd.fetch(f"hwperf.{name}").values()), name)
        wait_for(lambda: " holds the " in pmcd.log(), "the hold to be logged")
        return self

    def traced_program(self):
        python = self.pmcd.dir / TRACED
        python.symlink_to("/usr/bin/python3")
        return cuda.program(self.pmcd, uid=NOBODY, python=python)

    def run_user(self, name, *launcher):
        """Runs a shell under this name, as the user."""
        shell = self.pmcd.dir / name
        shell.symlink_to("/bin/sh")
        command = [str(word) for word in (*launcher, shell, "-c", "echo ready; read line")]
        return self.stack.enter_context(users.holding(self.pmcd, command))

    def run(self, uid, *command):
        become = "setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"
        return self.pmcd.run(*self.enter, *become, *command, check=False).stdout

    def served(self, uid=OTHER):
        return self.run(uid, "pminfo", "-h", self.pmcd.host, *SHOW_ALL)

    def served_over_tcp(self):
        return self.run(OTHER, "pminfo", "-h", address(self.pmcd), *SHOW_ALL)

    def status(self, uid, *options):
        return self.run(uid, users.public_tool(self.pmcd), "status", *options)

    def configure(self, privacy):
        self.pmcd.reload(f"{self.config}[privacy]\n{privacy}\n")


@pytest.fixture
def site():
    """Makes a site whose /proc has these options."""
    if not sandbox.available():
        pytest.skip("needs root, and the right to make a mount namespace")
    try:
        cuda.toolkit(cuda.RECORDED_RELEASE)
    except Unavailable as error:
        pytest.skip(f"needs NVIDIA's headers for CUDA, from PyPI: {error}")
    with ExitStack() as stack:
        yield lambda options: Site(stack, options)


def test_under_hidepid_no_name_reaches_a_client_an_archive_or_a_file(site):
    node = site("hidepid=2").start()
    pmcd = node.pmcd
    assert secrets(node.run(0, "ps", "-eo", "comm")) >= COMMANDS
    assert not secrets(node.run(OTHER, "ps", "-eo", "comm"))

    for served in node.served(), node.served(NOBODY), node.served(0), node.served_over_tcp():
        assert not secrets(served)
        for kept in f'"{node.traced.pid}.0 camera"', f'"{node.holder.pid}"', '"7"', '"nobody"':
            assert kept in served
    guess = "pmval", "-s1", "-i", f"'{node.holder.pid} {HOLDER}'", "hwperf.lock.holder.pid"
    assert "samples" not in node.run(OTHER, *guess)
    assert not secrets(node.status(OTHER) + node.status(OTHER, "--json"))
    assert f"nobody, pid {node.holder.pid}, for " in node.status(OTHER)
    assert secrets(node.status(NOBODY)) == secrets(node.status(0)) == {HOLDER}
    sample = users.public_tool(pmcd), "sample", "-s1", "-t0.1", "job", "lock", "gpu.proc", "cuda"
    shown = node.run(OTHER, *sample)
    assert "camera" in shown and not secrets(shown)

    shutil.rmtree(pmcd.dir / "jobs/job_7")
    wait_for(lambda: pmcd.values("hwperf.job.ended.id"), "the job's end")
    groups = "hwperf.job", "hwperf.lock", "hwperf.gpu.proc", "hwperf.cuda"
    with pmcd.logger(*groups) as archive:
        cuda.wait_until_logged(pmcd, archive, "hwperf.cuda.thread.kernels", "camera")
    assert f"pid {node.holder.pid} of uid {NOBODY} holds" in pmcd.log()
    readable = node.run(OTHER, "grep", "-rla", "s3cr_", pmcd.dir, "-D", "skip")
    assert readable + "".join(secrets(pmcd.run("pmdumplog", "-a", archive).stdout)) == ""

    node.configure("show_under_hidepid = true")
    assert secrets(node.served()) == COMMANDS | {JOB}
    assert secrets(node.served_over_tcp()) == {JOB}
    assert secrets(node.status(OTHER)) == {HOLDER}


def test_without_hidepid_only_clients_without_credentials_lack_the_commands(site):
    node = site("rw").start()
    # pmcd gives each of these the number of the client before it.
    assert secrets(node.served()) == COMMANDS | {JOB}
    assert secrets(served := node.served_over_tcp()) == {JOB}
    assert f'"{node.traced.pid}.0 camera"' in served
    assert secrets(node.status(OTHER)) == secrets(node.pmcd.log()) == {HOLDER}

    node.configure("show_without_credentials = true")
    assert secrets(node.served_over_tcp()) == COMMANDS | {JOB}
    node.run(0, "mount", "-o", "remount,hidepid=1", "/proc")
    wait_for(lambda: not secrets(node.served()), "the new option to be seen")
    assert not secrets(node.served_over_tcp() + node.status(OTHER, "--json"))


def test_pmproxy_does_not_lend_its_credentials_to_its_callers(site):
    node = site("rw").start()
    with pmproxy(node.pmcd) as port:
        query = f"hostspec={node.pmcd.host}&names=hwperf.lock.holder.command,hwperf.lock.holder.pid"

        def page():
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics?{query}") as answer:
                return answer.read().decode()

        assert node.pmcd.host.startswith("unix:")
        assert f'instname="{node.holder.pid}"' in page() and not secrets(page())
        node.configure("show_without_credentials = true")
        assert secrets(page()) == {HOLDER}


def test_a_client_that_the_agent_cannot_tell_from_pmproxy_gets_no_commands(site):
    node = site("rw").start()
    pid = node.pmcd.agent_pid()
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    served = node.run(OTHER, "pminfo", "-f", "hwperf.lock.holder")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert f'"{node.holder.pid}"' in served and not secrets(served)


def test_a_jetsons_processes_have_no_names_where_inits_proc_has_hidepid(pmcd):
    board = Board(pmcd, "orin-nx-r36")
    board.set_clients((ON_JETSON.encode(), 3335, 100))
    board.set_process(3335, ON_JETSON.encode(), 1000)
    board.start()
    wait_for(lambda: secrets(pmcd.pminfo(*SHOW_ALL)) == {ON_JETSON}, "the process")
    assert not secrets(pmcd.run("pminfo", "-h", address(pmcd), *SHOW_ALL).stdout)
    board.write("/proc/1/mounts", "proc /proc proc rw,relatime,hidepid=invisible 0 0")
    wait_for(lambda: not secrets(pmcd.pminfo(*SHOW_ALL)), "the option to be seen")
    assert "3335" in board.values("proc.memory")
