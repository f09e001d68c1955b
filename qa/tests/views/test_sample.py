"""`hwperf sample`, on the kernel's software events and on simulated hardware."""

import csv
import json
import os
import pty
import re
import signal
import subprocess
import termios
import time
from contextlib import contextmanager

import pytest

from harness import NOBODY, REPO, TOOL, run, tree, users
from harness.gpu import World
from harness.pmu import STEADY, SimulatedNode, steady_node

CLOCK = '[perf]\npresets = []\n[perf.events]\nclock = "cpu-clock"\n[gpu]\nengine = "off"\n'


class Tool:
    """The tool on a node of its own, whose lockfile no agent watches."""

    def __init__(self, pmcd, node=None, config='[gpu]\nengine = "off"\n'):
        self.lockfile = pmcd.lockfile
        self.lockfile.parent.mkdir(parents=True)
        self.lockfile.touch()
        pmcd.write_config(f'{config}[lock]\npath = "{self.lockfile}"\n')
        self.command = [TOOL, "sample", "-c", pmcd.config, "-t", "0.2"]
        self.env = dict(os.environ)
        if node:
            self.command += ["--sysroot", node.root]
            self.env |= node.environment()

    def run(self, *args, **options):
        return run(*self.command, *args, env=self.env, **options)

    def values(self, *args):
        return by_name(json.loads(self.run("--json", "-s", 3, *args).stdout.splitlines()[-1]))

    @contextmanager
    def running(self, *args, stdout=subprocess.PIPE):
        command = list(map(str, [*self.command, *args]))
        with subprocess.Popen(command, env=self.env, stdout=stdout, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def held(self, pmcd):
        return users.holding(pmcd, users.fcntl_holder(self.lockfile), os.getuid())


def by_name(sample):
    return {(v["metric"], v["instance"]): v["value"] for v in sample["values"]}


def until(process, is_wanted):
    for _ in range(200):
        if is_wanted(sample := json.loads(process.stdout.readline())):
            return sample
    raise TimeoutError("no such sample came")


@pytest.fixture
def node(pmcd):
    return steady_node(pmcd)


@pytest.fixture
def tool(pmcd, node):
    return Tool(pmcd, node)


def test_rates_are_in_base_units(tool):
    values = tool.values()
    assert values["hwrate.cpu.ipc", "cpu15"] == pytest.approx(1.5, rel=0.01)
    assert values["hwrate.cpu.clock", "cpu0"] == pytest.approx(3e9, rel=0.01)
    assert values["hwperf.cpu.flops", "cpu3"] == pytest.approx(10e9, rel=0.01)
    assert values["hwperf.uncore.memory.total", "socket1"] == pytest.approx(96e9, rel=0.01)
    assert values["hwperf.uncore.energy.package", "socket0"] == pytest.approx(200, rel=0.01)


def test_a_node_without_jobs_hears_nothing_of_them(tool):
    assert "jobs" not in tool.run("-s", 2).stderr


def test_with_no_value_it_gives_the_reason_of_the_source_that_was_asked_for(tool):
    done = tool.run("-s", 1, "jetson.gpu", check=False)
    assert done.stdout == ""
    assert re.findall(r"(\w+) \(\w+\)", done.stderr) == ["jetson"]


def test_a_job_does_not_keep_it_waiting_for_absent_hardware(pmcd):
    root = pmcd.dir / "bare"
    (root / "sys/fs/cgroup/batch/a").mkdir(parents=True)
    config = '[perf]\npresets = []\n[gpu]\nengine = "off"\n'
    tool = Tool(pmcd, config=config + '[jobs]\ncgroups = ["/sys/fs/cgroup/batch/*"]\n')
    done = tool.run("--sysroot", root, "jetson", check=False, timeout=30)
    assert done.returncode == 1 and "no metric has a value here" in done.stderr


def test_a_big_node_is_shown_by_socket(tool, node):
    node.grow(64)
    lines = [line.split() for line in tool.run("-s", 1, "ipc", "flops").stdout.splitlines()]
    assert lines[0][1:] == ["lock", "free"]
    assert lines[2:6] == [
        ["cpu", "ipc", "flops"],
        ["G/s"],
        ["socket0", "1.50", "320.00"],
        ["socket1", "1.50", "320.00"],
    ]
    assert "cpu63" in tool.run("-s", 1, "--per", "cpu").stdout
    assert ("hwrate.cpu.ipc", "cpu63") in tool.values()


def test_a_hybrid_socket_sums_the_cores_that_can_count(pmcd):
    tool = Tool(pmcd, SimulatedNode(pmcd, "intel-adl-hybrid"))
    each = [value for value in tool.values("cpu.flops").values() if value is not None]
    assert 0 < len(each) < len(tool.values("cpu.cycles"))
    [total] = tool.values("--per", "socket", "cpu.flops").values()
    assert total == pytest.approx(sum(each), rel=0.05)


def test_csv_has_a_row_for_each_value_and_for_the_lock(tool):
    rows = list(csv.DictReader(tool.run("--csv", "-s", 2, "memory.read").stdout.splitlines()))
    assert [row["instance"] for row in rows] == ["cpu", "gpu", "socket0", "socket1"] * 2
    assert (rows[0]["metric"], rows[0]["value"]) == ("hwperf.lock.held", "0")
    assert rows[-1]["unit"] == "B/s"
    assert float(rows[-1]["value"]) == pytest.approx(STEADY[rows[-1]["metric"]], rel=0.01)


def test_it_releases_the_counters_under_the_lock_and_shows_no_value(pmcd, tool, node):
    flops = "hwperf.cpu.flops", "cpu0"
    with tool.running("--json", "flops") as process:
        until(process, lambda sample: by_name(sample).get(flops))
        with tool.held(pmcd) as holder:
            until(process, lambda sample: sample["lock"]["cpu"]["held"])
            assert node.kernel.on_now == 0
            assert by_name(until(process, bool))[flops] is None
            assert f"lock held (cpu,gpu) by {holder.pid} python3" in tool.run("-s", 2).stdout
        assert by_name(until(process, lambda s: by_name(s)[flops]))[flops] == pytest.approx(
            10e9, rel=0.01
        )


def test_a_short_lock_does_not_dilute_a_real_rate(pmcd, root):
    tool = Tool(pmcd, config=CLOCK)
    tool.command[-1] = "3"
    with tool.running("--json") as process:
        until(process, bool)
        with tool.held(pmcd):
            time.sleep(0.7)
        sample = until(process, lambda sample: sample["lock"]["cpu"]["seconds"] > 0)
    assert sample["lock"]["cpu"]["seconds"] > 0.1 * sample["seconds"]
    assert by_name(sample)["hwperf.event.clock.value", "cpu0"] == pytest.approx(100, rel=0.02)


def test_it_warns_of_the_agent_unless_the_lock_is_ours(pmcd, root):
    pmcd.start(CLOCK)
    command = "sample", "-c", pmcd.config, "-s", 1, "-t", "0.1", "--csv"
    assert "compete" in pmcd.tool(*command).stderr
    done = pmcd.tool("lock", "--", TOOL, *command, "--ignore-lock")
    assert done.stderr == "" and "hwperf.event.clock.value,cpu0," in done.stdout
    assert "hwperf.lock.held,cpu,,\n" in done.stdout


def test_without_privilege_it_says_what_to_grant(pmcd, root):
    with open("/proc/sys/kernel/perf_event_paranoid") as level:
        if int(level.read()) < 1:
            pytest.skip("any user may count on this machine")
    tool = Tool(pmcd, config=CLOCK)
    tool.command[0] = users.public_tool(pmcd)
    done = tool.run(user=NOBODY, group=NOBODY, check=False)
    assert done.returncode == 1 and done.stdout == ""
    assert "CAP_" in done.stderr and "perf_event_paranoid" in done.stderr


def test_gpus_and_jobs(pmcd, node):
    node.write("sys/fs/cgroup/batch/=job\x1b/cpuset.cpus.effective", "0-3")
    config = World(pmcd.dir).config() + '[jobs]\ncgroups = ["/sys/fs/cgroup/batch/*"]\n'
    tool, job = Tool(pmcd, node, config), "hwperf.job.cpu.flops"
    with tool.running("--json") as process:
        wanted = {job, "hwperf.gpu.prof.sm_active"}
        sample = until(process, lambda s: wanted <= {n for (n, _), v in by_name(s).items() if v})
    values = by_name(sample)
    assert values["hwperf.gpu.power", "gpu1"] == pytest.approx(250.5)
    assert values["hwperf.gpu.memory.used", "gpu1"] == 2 << 30
    assert [v for (name, _), v in values.items() if name == job] == [pytest.approx(40e9, rel=0.02)]
    shown = tool.run("--csv", "-s", 5, "job.cpu.count").stdout
    assert ",'=job" in shown and "\x1b" not in shown


def test_every_gpu_metric_fits_a_terminal(pmcd):
    tool = Tool(pmcd, config=World(pmcd.dir, gpus=8).config())
    with tool.running("-s", 500, "gpu") as process:
        lines = iter(process.stdout.readline, "")
        shown = [next(line for line in lines if re.match(r"temperature \(C\) +45", line))]
        shown += [next(lines) for _ in range(300)]
    assert max(map(len, shown)) <= 81
    assert any(re.match(r"power \(W\) +250\.50 +250\.50", line) for line in shown)


def test_a_jetson(pmcd):
    tree.unpack(REPO / "qa/data/jetson/orin-nx-r36.tree", pmcd.dir / "board")
    values = Tool(pmcd).values("--sysroot", pmcd.dir / "board", "jetson")
    assert values["hwperf.jetson.gpu.load", "gpu0"] == pytest.approx(57.7)
    assert values["hwperf.jetson.power.total", ""] == pytest.approx(16.21, abs=0.01)


@pytest.mark.parametrize(
    "args, code, message",
    [
        (["flosp"], 1, 'did you mean "flops"'),
        (["[x"], 1, '"[x"'),
        (["-s", 1, "jetson"], 1, "not a Jetson"),
        (["gpu.temp"], 1, 'did you mean "gpu.temperature"'),
        (["-a", "archive"], 1, "hwperf report -a"),
        (["-s", 0], 2, "--count"),
        (["--csv", "--json"], 2, "cannot be used with"),
    ],
)
def test_mistakes_are_named(tool, args, code, message):
    done = tool.run(*args, check=False)
    assert done.returncode == code and message in done.stderr


def test_a_closed_pipe_ends_it_quietly(tool):
    with tool.running("--csv") as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(30) == 0


def test_on_a_terminal_it_redraws_within_the_window_until_interrupted(tool):
    ours, its = pty.openpty()
    termios.tcsetwinsize(its, (12, 50))
    tool.env["TERM"] = "xterm"
    with (
        tool.running("--per", "cpu", stdout=its) as process,
        open(ours, "rb", buffering=0) as terminal,
    ):
        os.close(its)
        shown = b""
        while shown.count(b"\x1b[J") < 2:
            shown += terminal.read(4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    frame = shown.decode().split("\x1b[H")[2].split("\x1b[J")[0]
    lines = frame.replace("\x1b[2K", "").splitlines()
    assert len(lines) == 11 and max(map(len, lines)) <= 50
    assert "1.50" in lines[2] and "more lines" in lines[-1]
