"""`hwperf sample` as an ordinary user runs it: through pmcd."""

import fcntl
import json
import re
import shutil
import subprocess
from contextlib import ExitStack
from itertools import takewhile

import pytest

import rates
from harness import NOBODY, TOOL, cuda, dropins, run, users, wait_for
from harness.cgroups import fake_job
from harness.fullnode import JOB, FullNode
from harness.pmcd import Pmcd

EVENTS = "".join(f'{e} = "{e}"\n' for e in ("context_switches", "cpu_migrations", "page_faults"))

pytestmark = pytest.mark.xdist_group("sample-pmcd")


@pytest.fixture(scope="module")
def node():
    with Pmcd() as pmcd:
        full = FullNode(pmcd, more=f"[perf.events]\n{EVENTS}")
        pmcd.prioritize()
        yield full


def by_name(line):
    return {(v["metric"], v["instance"]): v["value"] for v in json.loads(line)["values"]}


def last_values(pmcd, *args, tool=TOOL, interval=0.5, **options):
    done = pmcd.run(tool, "sample", "--json", "-t", interval, "-s", 4, *args, **options)
    assert done.stderr == ""
    return by_name(done.stdout.splitlines()[-1])


def running(pmcd, *args, interval="200ms", output="--json"):
    count = str(60_000 // int(interval.removesuffix("ms")))
    command = [TOOL, "sample", *output.split(), "-t", interval, "-s", count, *args]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=pmcd.env, stdout=pipe, stderr=pipe, text=True)


def test_a_user_gets_the_agents_readings(node, root):
    as_nobody = {"tool": users.public_tool(node.pmcd), "user": NOBODY, "group": NOBODY}
    values = last_values(node.pmcd, **as_nobody)
    assert values["hwperf.cpu.flops", "cpu3"] == pytest.approx(10e9, rel=0.01)
    assert values["hwperf.event.page_faults.value", "cpu3"] == pytest.approx(1e6, rel=0.01)
    assert values["hwperf.gpu.power", "gpu1"] == pytest.approx(250.5)
    by_socket = last_values(node.pmcd, "--per", "socket", "cpu.flops", **as_nobody)
    assert by_socket["hwperf.cpu.flops", "socket1"] == pytest.approx(80e9, rel=0.01)


def test_each_rate_has_the_name_and_value_that_pcp_gives_it(node):
    names = [f"hwrate.{name}" for name in rates.RATES]
    assert node.pmcd.pminfo("hwrate").split() == sorted(names)
    ours = last_values(node.pmcd, *names, interval=1.5)
    theirs = dropins.pmrep(node.pmcd, "-t", 1.5, "-s", 5, "hwrate")[-1]
    theirs = {name: value for name, value in theirs.items() if value is not None}
    ours = {"-".join(filter(None, key)): value for key, value in ours.items()}
    assert len({name.split("-")[0] for name in theirs}) > 30
    for name, value in theirs.items():
        # The two clients' intervals differ, and GPUs are read a few times in each.
        slack = 0.25 if "coverage" in name else 0.02
        assert ours[name] == pytest.approx(value, rel=slack), name


def test_a_job_is_shown_with_its_cpus_and_gpus_alone(node):
    values = last_values(node.pmcd, "--job", "7")
    assert {instance for _, instance in values} == {JOB, "gpu1", "cpu0", "cpu1", "cpu2", "cpu3"}
    assert values["hwperf.job.cpu.flops", JOB] == pytest.approx(40e9, rel=0.02)
    assert last_values(node.pmcd, "--job", JOB, "job.age")["hwperf.job.age", JOB] < 1000
    done = node.pmcd.tool("sample", "-t", 0.1, "--job", "8", check=False)
    assert done.returncode == 1 and "job 8 is not running" in done.stderr


def test_it_ends_with_its_job(pmcd):
    node = FullNode(pmcd, gpus=0)
    with running(pmcd, "--job", "7") as process:
        process.stdout.readline()
        shutil.rmtree(node.cpus.root / "sys/fs/cgroup/batch" / JOB)
        assert "job 7 has ended" in process.communicate(timeout=50)[1]
    assert process.returncode == 0


def test_a_restart_of_the_agent_does_not_end_a_job(pmcd):
    """A new agent takes many passes to find so many jobs."""
    for number in range(1000):
        fake_job(pmcd.dir / f"batch/job_{number}", number)
    pmcd.start(f'{cuda.NO_OTHER_SOURCES}[jobs]\ncgroups = ["{pmcd.dir}/batch/*"]')
    with running(pmcd, "--job", "999", "job.cpu.count", interval="10ms") as process:
        samples = map(by_name, process.stdout)
        assert any(samples)
        pmcd.restart_agent()
        assert not all(samples) and any(samples)
        process.kill()


def test_it_goes_on_when_its_last_row_has_gone(pmcd):
    job = fake_job(pmcd.dir / "batch/job_1")
    pmcd.start(f'{cuda.NO_OTHER_SOURCES}[jobs]\ncgroups = ["{pmcd.dir}/batch/*"]')
    wait_for(lambda: pmcd.values("hwperf.job.cpu.count"), "the job")
    with running(pmcd, "job.cpu.count") as process:
        samples = map(by_name, process.stdout)
        assert any(samples)
        job.rename(pmcd.dir / "gone")
        assert not all(samples)
        process.kill()


def test_a_lock_that_cannot_be_seen_is_not_called_free(pmcd):
    pmcd.start(cuda.NO_OTHER_SOURCES)
    with pmcd.lockfile.open() as lock, ExitStack() as stack:
        fcntl.lockf(lock, fcntl.LOCK_SH)
        pmcd.wait_for_held(True)
        formats = {
            "--json": '"held":null,"seconds":null',
            "--csv": "held,cpu,,",
            "": "lock unknown",
        }
        outputs = {}
        for flag in formats:
            process = stack.enter_context(running(pmcd, "lock.held", output=flag))
            stack.callback(process.kill)
            outputs[flag] = iter(process.stdout)
            assert any("held" in line for line in outputs[flag])
        pmcd.halt()
        for flag, unknown in formats.items():
            before = "".join(takewhile(lambda line, end=unknown: end not in line, outputs[flag]))
            assert not re.search('"held":false|held,cpu,0|lock free', before)
            assert any(unknown in line for line in outputs[flag])


def test_a_host_is_named_as_in_pcps_tools(node):
    elsewhere = {"PATH": "/usr/bin"}
    done = run(TOOL, "sample", "-h", node.pmcd.host, "-s", 1, "-t", 0.3, "IPC,flops", env=elsewhere)
    assert "1.50" in done.stdout and "flops" in done.stdout
    for flag in "-h", "--help":
        assert "Usage: hwperf sample" in run(TOOL, "sample", flag).stdout


def test_it_follows_a_reload_and_a_restart(pmcd):
    node = FullNode(pmcd, gpus=0)
    flops, added = ("hwperf.cpu.flops", "cpu0"), ("hwperf.event.page_faults.value", "cpu0")
    with running(pmcd) as process:
        samples = map(by_name, process.stdout)
        assert added not in next(samples)
        pmcd.write_config(f"{node.config}[perf.events]\n{EVENTS}")
        assert any(sample.get(added) for sample in samples)
        pmcd.restart_agent()
        assert any(not sample.get(flops) for sample in samples)
        rate = next(sample[flops] for sample in samples if sample.get(flops))
        process.kill()
    assert rate == pytest.approx(10e9, rel=0.01)


def test_a_host_that_does_not_answer_is_named(tmp_path):
    host = f"unix:{tmp_path}/none"
    done = subprocess.run([TOOL, "sample", "--host", host], capture_output=True, text=True)
    assert done.returncode == 1 and f"no hwperf agent answers through pmcd at {host}" in done.stderr


def test_threads_show_here_and_in_their_pmrep_view(pmcd):
    pmcd.start(cuda.NO_OTHER_SOURCES)
    dropins.install(pmcd)
    recorded = cuda.RecordedRun.load(cuda.RECORDING.read_text().split("\n## ")[1].split("\n")[0])
    with cuda.program(pmcd) as program:
        recorded.replay(program)
        wait_for(lambda: len(cuda.by_thread(pmcd)) >= len(recorded.names), "the threads")
        shown = {row for name, row in last_values(pmcd) if name.endswith("thread.kernel_time")}
        view = pmcd.run(*dropins.PMREP, "-t", 0.6, "-s", 3, ":hwperf-thread").stdout
    assert {row.partition(" ")[2] for row in shown} >= set(recorded.true_seconds)
    for name, seconds in recorded.true_seconds.items():
        last = [line for line in view.splitlines() if f" {name} " in line][-1]
        assert float(last.split()[-1]) == pytest.approx(seconds, abs=0.011)
