"""Each file of config/ is loaded by its real tool, on simulated hardware."""

import csv
import re
import shutil
import subprocess

import pytest

import rates
from harness import REPO, dropins, tree, wait_for
from harness.dropins import CONFIG, DSTAT, PMREP, pmrep, pmval
from harness.fullnode import JOB, FullNode
from harness.pmcd import Pmcd

DERIVED = (CONFIG / "derived/hwperf.conf").read_text()
NO_GPU = '[gpu]\nengine = "off"\n'
LIVE = "-t", 0.4, "-s", 3
CLIENTS = "derived", "dstat", "pmchart", "pmieconf", "pmrep"

pytestmark = pytest.mark.xdist_group("drop-ins")
OPTIONAL_GROUPS = {"cpu-topdown", "gpu-all", "gpu-fields", "jetson-processes"}


def start_jetson(pmcd, board="orin-nx-r36"):
    tree.unpack(REPO / f"qa/data/jetson/{board}.tree", pmcd.dir / "board")
    pmcd.start(f'{NO_GPU}[jetson]\ninterval = "100ms"\n', ["--sysroot", pmcd.dir / "board"])
    wait_for(lambda: pmcd.values("hwperf.jetson.power.total"), "the board's readings")
    dropins.install(pmcd)
    return pmcd


def record(pmcd):
    with dropins.default_logger(pmcd, 0.3) as archive:
        wait_for(lambda: dropins.samples_in(pmcd, archive) > 7, "two seconds of samples")
    return archive


@pytest.fixture(scope="module")
def server():
    """With the software events of a machine with no core PMU, so that every name is defined."""
    events = "".join(
        f'{e} = "{e}"\n' for e in ("context_switches", "cpu_migrations", "page_faults")
    )
    with Pmcd() as pmcd:
        node = FullNode(pmcd, gpus=3, more=f"[perf.events]\n{events}")
        node.gpus.mig(2, {1: ("3g.40gb", 55)})
        wait_for(lambda: pmcd.values("hwperf.mig.prof.sm_active"), "the MIG instance")
        pmcd.prioritize()
        yield pmcd


@pytest.fixture(scope="module")
def jetson():
    with Pmcd() as pmcd:
        yield start_jetson(pmcd)


@pytest.fixture(scope="module")
def archives(server, jetson):
    return {server: record(server), jetson: record(jetson)}


def test_the_written_files_are_current():
    assert {file: file.read_text() for file in rates.FILES} == rates.FILES, "run qa/generate"


def test_every_derived_metric_binds_and_has_help(server):
    names = re.findall(r"(?m)^([\w.]+) =", DERIVED)
    done = server.run("pminfo", "-t", "hwrate")
    assert done.stderr == ""
    assert re.findall(r"(?m)^(\S+) \[.+\]$", done.stdout) == names


def test_the_default_groups_hold_every_operand(server, archives):
    """The exception is each CPU's top-down, which is archived only if the config names it."""
    assert "Warning" not in server.log("pmlogger")
    logged = set(server.run("pminfo", "-a", archives[server], "hwperf").stdout.split())
    users = [file for file in CONFIG.glob("*/*") if file.parent.name in CLIENTS]
    text = "".join(re.sub(r"(?m)^(#|rule).*", "", file.read_text()) for file in users)
    text = re.sub(r"\(oneline\).*", "", text)
    text = re.sub(r'(?s)help\s*=\s*".*?";', "", text)
    missing = set(re.findall(r"hwperf(?:\.\w+)+", text)) - logged
    assert {name.rpartition(".")[0] for name in missing} == {"hwperf.cpu.topdown"}


def test_the_optional_groups_name_real_metrics(server):
    for file in (CONFIG / "pmlogconf").iterdir():
        assert server.run("pminfo", *re.findall(r"(?m)^\t(\S+)", file.read_text())).stderr == ""
    offered = re.findall(r"(?m)^#\+ hwperf/(\S+?):(.)", dropins.logger_config(server).read_text())
    assert len(offered) == len(list((CONFIG / "pmlogconf").iterdir()))
    assert {name for name, state in offered if state != "y"} == OPTIONAL_GROUPS


def test_a_logger_that_starts_under_the_lock_gets_the_same_groups(server):
    free = dropins.logger_config(server).read_text()
    with server.locked():
        held = dropins.logger_config(server).read_text()
    assert re.findall(r"(?m)^\t.*", held) == re.findall(r"(?m)^\t.*", free)
    wait_for(lambda: server.values("hwperf.mig.prof.sm_active"), "profiling to resume")


def test_derived_metrics_are_silent_where_their_operands_are_missing(server):
    for names in (["pmcd.numagents"], ["pmcd.numagents", "hwperf.cpu.cycles"]):
        with server.logger(*names) as archive:
            pass
        for command in (["pminfo", "-f"], ["pmprobe"], ["pmval", "pmcd.numagents"]):
            done = server.run(command[0], "-a", archive, *command[1:])
            assert done.stderr == "" and "pmcd.numagents" in done.stdout
            assert "rror" not in done.stdout


def test_logging_all_of_hwperf_archives_no_derived_metric(server):
    with server.logger("hwperf", interval="1 sec") as archive:
        pass
    assert b"hwrate" not in archive.with_suffix(".meta").read_bytes()


def test_no_client_fails_on_a_node_without_the_hardware(jetson):
    done = jetson.run("pminfo", "-f", "hwrate")
    assert done.stderr == "" and "rror" not in done.stdout


@pytest.mark.parametrize(
    "view, expected",
    [
        ("cpu", r"cpu15 +1\.50 +3\.00 +1\.50 +10\.00 +\d+"),
        ("socket", r"socket1 +64\.00 +32\.00 +96\.00 +200\.0 +25\.0 +\d+"),
        ("software", r"cpu0( +(1000\d\d\d|999\d\d\d)){3}"),
        ("gpu", r"gpu1 +7[45]\.\d +60\.0 +25\.0 +40\.0 +2048 +250\.5 +45 +\d+"),
        ("mig", r"gpu2\S* +55\.0 +100 +\d+"),
        ("job", rf"{JOB} +4 +0 +1\.50 +40\.00 +1 +7[45]\.\d +\d+"),
        ("jetson", r"57\.7 +918 +63\.0 +0\.0 +22\.0 +16\.21 +54\.8"),
    ],
)
def test_pmrep_views_live_and_from_the_default_archive(server, jetson, archives, view, expected):
    pmcd = jetson if view == "jetson" else server
    for where in ((), ("-a", archives[pmcd], "-S", "-1.5")):
        done = pmcd.run(*PMREP, *where, *LIVE, f":hwperf-{view}")
        assert done.stderr == "" and re.search(expected, done.stdout), done.stdout


@pytest.mark.parametrize("view", ["cpu", "socket", "gpu", "mig", "job", "thread"])
def test_a_view_of_what_the_node_lacks_has_no_row(jetson, view):
    lines = jetson.run(*PMREP, *LIVE, f":hwperf-{view}").stdout.splitlines()
    rows = [line.split()[1:] for line in lines if re.match(r"\d\d:", line)]
    if view in ("cpu", "socket") and jetson.values("hwperf.cpu.cycles"):
        pytest.skip("this machine has a core PMU")
    assert len(rows) == 3 and all(set(row) <= {"N/A", "~"} for row in rows), lines


def test_the_job_view_keeps_its_names_as_jobs_arrive(pmcd):
    node = FullNode(pmcd)
    jobs = [f"job_{number}" for number in range(100, 104)]
    with dropins.default_logger(pmcd, 0.2) as archive:
        for cpu, job in enumerate(jobs, 4):
            node.cpus.write(f"sys/fs/cgroup/batch/{job}/cpuset.cpus.effective", str(cpu))
            wait_for(lambda job=job: job in pmcd.values("hwperf.job.cpu.cycles"), job)
            until = dropins.samples_in(pmcd, archive) + 3
            wait_for(lambda until=until: dropins.samples_in(pmcd, archive) >= until, "samples")
    # glibc then overwrites what is freed, so that a stale name cannot look right.
    replay = "env", "MALLOC_PERTURB_=63", "GLIBC_TUNABLES=glibc.malloc.tcache_count=0", *PMREP
    shown = pmcd.run(*replay, "-a", archive, "-t", 0.3, ":hwperf-job").stdout
    assert set(re.findall(r"(?m)^\d\d:\S+ +(\S+)", shown)) - {"N/A"} == {JOB, *jobs}


def test_the_jetson_view_on_a_board_with_no_dla(pmcd):
    archive = record(start_jetson(pmcd, "nano-r32"))
    row = pmrep(pmcd, "-a", archive, "-S", "-1.5", *LIVE, ":hwperf-jetson")[-1]
    watts = pmcd.value("hwperf.jetson.power.total") / 1000
    assert row["hwrate.jetson.watts.total"] == pytest.approx(watts, rel=0.01)


def test_jetson_rates_that_no_pmrep_view_shows(jetson):
    load = pmval(jetson, "hwrate.jetson.engine.load", "nvenc", *LIVE)[-1]
    assert load == pytest.approx(37.5, rel=0.01)
    watts = pmval(jetson, "hwrate.jetson.watts.rail", "VDD_SOC", *LIVE)[-1]
    assert watts == pytest.approx(5.25, rel=0.01)


def dstat(pmcd, *plugins):
    output = pmcd.dir / "dstat.csv"
    output.unlink(missing_ok=True)
    done = pmcd.run(*DSTAT, *(f"--hwperf-{name}" for name in plugins), "--output", output, 1, 2)
    assert done.stderr == ""
    return [float(text) if text else None for text in list(csv.reader(output.open()))[-1]]


def test_dstat_plugins(server, jetson):
    expected = {
        "cpu": [48, 72],
        "flops": [160],
        "ipc": [1.5] * 16,
        "socket": [96, 200] * 2,
        "gpu": [75, 60, 250.5, 45] * 2 + [None, 60, 250.5, 45],
        "job": [1.5, 40, 75],
        "lock": [0, 0],
    }
    assert dstat(server, *expected) == pytest.approx(sum(expected.values(), []), rel=0.02)
    assert dstat(jetson, "jetson") == pytest.approx([57.7, 22, 16.21], rel=0.01)
    plugins = re.findall(r"(?m)^\[hwperf-(\w+)", (CONFIG / "dstat/hwperf").read_text())
    assert {*plugins} == {*expected, "jetson"}


@pytest.mark.parametrize("view", sorted(file.name for file in (CONFIG / "pmchart").iterdir()))
def test_pmchart_draws_each_view(server, jetson, archives, view):
    if not (shutil.which("pmchart") and shutil.which("xvfb-run")):
        pytest.skip("needs pmchart and xvfb-run")
    pmcd = jetson if "jetson" in view else server
    picture = pmcd.dir / f"{view}.png"
    dropins.pmchart(pmcd, view, archives[pmcd], picture, "-t", 0.3, "-s", 5, "-v", 5, "-O", "-0")
    assert picture.read_bytes().startswith(b"\x89PNG")
    # pmchart passes over an optional plot in silence.
    names = re.findall(r"metric (\S+)", (CONFIG / "pmchart" / view).read_text())
    assert pmcd.run("pminfo", "-a", archives[pmcd], *names).stdout.split() == names


class Pmie:
    """A pmie on the rules that pmieconf writes, with each action a line on its output."""

    def __init__(self, pmcd):
        rules, self.output = pmcd.dir / "config.pmie", pmcd.dir / "pmie.out"
        for group, name, value in (
            ("global", "syslog_action", "no"),
            ("global", "user_action", "yes"),
            ("global", "delta", "0.2 sec"),
            ("hwperf.lock_held", "threshold", "0.0003"),
        ):
            pmcd.run("pmieconf", "-f", rules, "modify", group, name, value)
        self.log = pmcd.dir / "pmie.log"
        with self.output.open("w") as output, self.log.open("w") as log:
            command = ["pmie", "-v", "-h", pmcd.host, "-c", rules]
            self.process = subprocess.Popen(command, env=pmcd.env, stdout=output, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(30)

    def fired(self):
        return {line for line in self.output.read_text().splitlines() if "@" in line}

    def settle(self):
        """Rates need two samples."""
        wait_for(lambda: self.output.read_text().count("hwperf.bad_config:") > 4, "pmie's samples")
        assert self.fired() == set()

    def expect(self, message):
        wait_for(lambda: any(line.startswith(message) for line in self.fired()), message)


def test_pmie_rules_for_a_server(pmcd):
    node = FullNode(pmcd, gpus=4)
    # pmie keeps an instance's first name, which is the uid until the name service has answered.
    with pmcd.locked("cpu"):
        wait_for(lambda: "root" in pmcd.values("hwperf.lock.user.count"), "the user's name")
    with Pmie(pmcd) as pmie:
        pmie.settle()
        node.gpus.xid(1, 79)
        pmie.expect("New GPU XID error [gpu1]@")
        # After a late reading the agent withholds counters for a sample, which hides a single step.
        node.gpus.grow(0, ecc_dbe=1)
        pmie.expect("New uncorrectable GPU memory error [gpu0]@")
        node.gpus.set(2, throttle_reasons=0x20)
        pmie.expect("GPU is throttled by heat [gpu2]@")
        node.gpus.grow(1, thermal_throttle_seconds=0.5)
        pmie.expect("GPU spent time throttled by heat [gpu1]@")
        with pmcd.locked("cpu"):
            pmie.expect("hwperf lock held for a long time [root]@")
        node.gpus.set(0, remap_failed=1)
        node.gpus.set(1, recovery_action=1)
        pmie.expect("GPU has failed to remap a memory row [gpu0]@")
        pmie.expect("GPU driver asks for a reset [gpu1]@")
        node.gpus.lose(3)
        pmie.expect("GPU has failed a health check [gpu3]@")
        pmie.expect("GPU no longer answers [gpu3]@")
        pmcd.write_config("[perf]\npresest = []\n")
        pmie.expect("hwperf config is bad @")
        pmcd.write_config(node.gpus.config("unix"))
        pmie.expect("hwperf source has failed [gpu]@")


def test_pmie_rules_for_a_jetson(pmcd):
    start_jetson(pmcd)
    board = pmcd.dir / "board/sys"
    with Pmie(pmcd) as pmie:
        pmie.settle()
        zone = next(f for f in board.rglob("type") if f.read_text().strip() == "tj-thermal")
        zone.with_name("temp").write_text("97000\n")
        pmie.expect("Jetson is hot enough to throttle 97C[tj-thermal]@")
        next(board.rglob("oc1_event_cnt")).write_text("9999\n")
        pmie.expect("Jetson was throttled by over-current [oc1]@")
    assert len(pmie.log.read_text().splitlines()) < 20, "absent hardware fills the log"
