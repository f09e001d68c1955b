"""Archives as sites really have them: packed, old, misnamed, cut short and damaged."""

import json
import os
import pty
import random
import re
import shutil
import subprocess

import pytest
from pytest import approx

from harness import REPO, TOOL, planted, reports, run
from harness.downloads import ARCHITECTURE, PCP_PACKAGES, debian_tree
from harness.planted import HOUR, MIDNIGHT, MINUTE, Fault, Job
from harness.reports import report, report_json
from harness.sandbox import Sandbox

RELEASE = REPO / "qa/compat/0.1/archive"


@pytest.fixture
def nodes(cluster, tmp_path):
    """A copy of the two nodes of job 100."""
    for node in "node1", "node2":
        shutil.copytree(cluster.dir / node, tmp_path / "nodes" / node)
    return tmp_path / "nodes"


def totals(*paths):
    result = report_json(100, *(word for path in paths for word in ("-a", path)))
    assert result["faults"] == []
    return result["totals"]


def test_every_way_to_name_the_archives_gives_the_same(cluster, nodes):
    expected, (one, two) = totals(cluster.dir), sorted(nodes.iterdir())
    assert totals(one, two) == expected
    assert totals(one / "20260301.0.xz", one / "20260302", two, two / "20260302.index") == expected
    assert totals(nodes, cluster.dir) == expected
    default = report("job_100", "--json", env=reports.ENV | {"PCP_ARCHIVE_DIR": str(nodes)})
    assert str(expected["cpu_seconds"]) in default.stdout
    # One node's days, in two directories.
    (nodes / "moved").mkdir()
    for file in one.glob("20260302.*"):
        file.rename(nodes / "moved" / file.name)
    assert totals(nodes) == expected


@pytest.mark.parametrize("form", ["plain", "gzip", "no index", "merged", "volumes", "version 3"])
def test_every_form_of_archive_gives_the_same(cluster, nodes, form):
    for node in nodes.iterdir():
        run("unxz", *node.glob("*.xz"))
        days = [node / "20260301", node / "20260302"]
        old = list(node.iterdir())
        if form == "gzip":
            run("gzip", *node.glob("*.0"), *node.glob("*.meta"))
        elif form == "no index":
            run("rm", *node.glob("*.index"))
        elif form != "plain":
            options = {"merged": [], "volumes": ["-v", 25], "version 3": ["-V", 3]}[form]
            run("pmlogextract", *options, *days, node / "all")
            run("rm", *old)
            run("xz", "--block-size=50KiB", *node.glob("*.[0-9]"), *node.glob("*.meta"))
    assert totals(nodes) == totals(cluster.dir)


def test_only_the_jobs_part_of_the_files_is_read(cluster, nodes):
    """Rubbish is in a day without the job, and in the packed blocks on either side of it."""
    job = Job("7", ["node9"], 6 * HOUR, 7 * HOUR)
    others = [Job(str(n), ["node9"], n * HOUR, (n + 1) * HOUR) for n in (-1, 1, 3, 7 + 1, 10)]
    planted.write(nodes, [job, *others], [], (-HOUR, 12 * HOUR))
    (nodes / "node9/20260301.0").write_text("rubbish")
    run("xz", "-0", "--block-size=20KiB", nodes / "node9/20260302.0")
    with (nodes / "node9/20260302.0.xz").open("r+b") as packed:
        size = packed.seek(0, os.SEEK_END)
        for share in 0.2, 0.85:
            packed.seek(int(size * share))
            packed.write(bytes(50))
    result = report_json(7, "-a", nodes)
    assert result["faults"] == [] and result["totals"]["flops"] == approx(job.done["cpu.flops"])
    assert len(report_json("--since", 0, "-a", nodes)["faults"]) == 2


@pytest.mark.parametrize(
    "file", ["20260301.meta.xz", "20260301.0.xz", "20260302.meta", "20260302.0"]
)
@pytest.mark.parametrize("harm", ["emptied", "halved", "overwritten", "removed"])
def test_a_damaged_archive_costs_only_its_node_and_is_named(cluster, nodes, file, harm):
    path = nodes / "node2" / file
    content = path.read_bytes()
    half = len(content) // 2 | 1
    rubbish = content[:half] + random.Random(417).randbytes(len(content) - half)
    path.write_bytes({"halved": content[:half], "overwritten": rubbish}.get(harm, b""))
    if harm == "removed":
        path.unlink()
    result, name = report_json(100, "-a", nodes), str(nodes / "node2" / file.split(".")[0])
    assert [fault["path"] for fault in result["faults"]] == [name]
    assert result["nodes"][0] == report_json(100, "-a", cluster.dir)["nodes"][0]
    assert name in report(100, "-a", nodes).stdout


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda packed: b"rubbish", "not in gzip format"),
        # Every record is whole, so only gzip knows that anything is wrong.
        (lambda packed: packed[:-8] + bytes(4) + packed[-4:], "crc error"),
    ],
    ids=["rubbish", "checksum"],
)
def test_an_unpacker_that_fails_is_quoted(nodes, harm, message):
    run("gzip", nodes / "node2/20260302.meta")
    packed = nodes / "node2/20260302.meta.gz"
    packed.write_bytes(harm(packed.read_bytes()))
    [fault] = report_json(100, "-a", nodes)["faults"]
    assert fault["path"] == str(nodes / "node2/20260302")
    assert re.fullmatch(f"gzip failed: .*{message}", fault["cause"])


@pytest.mark.parametrize(
    ("script", "cause"),
    [("kill -KILL $$", "gzip failed: signal: 9"), ("echo no room >&2; exit 1", "failed: no room")],
)
def test_an_unpacker_that_dies_in_a_volume_costs_only_that(nodes, tmp_path, script, cause):
    run("gzip", nodes / "node2/20260302.0")
    fake = tmp_path / "bin/gzip"
    fake.parent.mkdir()
    fake.write_text(f"#!/bin/sh\n{script}\n")
    fake.chmod(0o755)
    env = reports.ENV | {"PATH": f"{fake.parent}:{os.environ['PATH']}"}
    result = json.loads(report(100, "--json", "-a", nodes, env=env).stdout)
    assert [node["final_totals"] for node in result["nodes"]] == [True, False]
    [fault] = result["faults"]
    assert fault["path"] == str(nodes / "node2/20260302") and cause in fault["cause"]


def test_missing_nodes_and_tails_are_said(tmp_path):
    jobs = [Job("1", ["a", "b", "c"], 20, HOUR + 20), Job("2", ["d"], -HOUR, -HOUR + MINUTE)]
    # a's ended record goes with its agent. b's logger stops early, and d's before the job.
    faults = [Fault("restart", "a", HOUR + 30), Fault("logger_down", "b", HOUR // 2, 2 * HOUR)]
    faults += [Fault("logger_down", "d", -30 * MINUTE, 2 * HOUR)]
    planted.write(tmp_path, jobs, faults, (-HOUR, HOUR + 10 * MINUTE))
    result = report_json(1, "-a", tmp_path)
    assert [node["final_totals"] for node in result["nodes"]] == [False, False, True]
    assert result["nodes_not_logged"] == ["d"] and not result["job"]["running"]
    text = " ".join(report(1, "-a", tmp_path).stdout.split())
    assert "No final totals on a: up to the last 1m00s is missing" in text
    assert "in the last sample on b" in text and "Nothing of this time is archived for d" in text
    assert report_json(1, "-a", tmp_path, "--until", MIDNIGHT + HOUR // 4)["job"]["running"]


def test_archives_of_the_first_release(tmp_path):
    whole = report_json("-a", RELEASE)
    assert whole["job"] is None and whole["nodes"][0]["name"] == "node1"
    assert whole["totals"]["board_watts"] > 0 and whole["totals"]["flops"] is None

    # It had no CPU time, no final totals and no start, and nothing but the age shows a restart.
    names = {name.removeprefix("hwperf.") for name in run("pminfo", "-a", RELEASE).stdout.split()}
    assert "job.age" in names and "job.cpu.time" not in names
    job = Job("1", ["a"], -HOUR + 20, 2 * HOUR + 20)
    faults = [Fault("lock", "a", 10 * MINUTE, 30 * MINUTE), Fault("restart", "a", HOUR + 25)]

    def as_it_logged(_node, _now, sample):
        return {name: values for name, values in sample.items() if name in names}

    planted.write(tmp_path, [job], faults, (-HOUR, 3 * HOUR), as_it_logged)
    result = report_json(1, "-a", tmp_path)
    assert result["totals"]["flops"] == approx(job.done["cpu.flops"], rel=0.01)
    assert result["totals"]["lock_seconds"] == approx(20 * MINUTE)
    assert result["totals"]["cpu_seconds"] is None and result["findings"] == []
    assert result["job"]["start"] == approx(MIDNIGHT + job.start, abs=0.01)
    assert (result["nodes"][0]["restarts"], result["nodes"][0]["final_totals"]) == (1, False)


def test_errors_name_their_cause(cluster, tmp_path):
    for args, cause in [
        ([10, "-a", cluster.dir], "job 10 is not in the archives of 13 nodes; a new job appears"),
        ([100, "-a", cluster.dir, "--user", "bob"], "job 100 is not in"),
        (["-a", tmp_path], f"{tmp_path}: no PCP archive there"),
        (["-a", tmp_path / "none"], "No such file"),
        (["-a", REPO / "try"], "no PCP archive there"),
        (["-a", cluster.dir, "--until", "2020-01-01"], "no sample"),
        (["-a", cluster.dir, "--since", "1h", "--until", "2h"], "--since is later"),
        ([100, "-a", cluster.dir, "--html", tmp_path / "no/page"], "no/page: No such file"),
    ]:
        done = report(*args, check=False)
        assert (done.returncode, done.stdout) == (1, "") and cause in done.stderr
    assert "expected a time such as" in report("--since", "soon", check=False).stderr


def test_a_report_needs_no_libpcp_and_sample_says_that_it_does(root, cluster, tmp_path):
    assert "libpcp" not in run("ldd", TOOL).stdout
    libraries = re.findall(r"=> (.*/libpcp\.so\.\d)", run("/sbin/ldconfig", "-p").stdout)
    hide = "".join(f"mount --bind /etc/passwd {library}; " for library in libraries)
    command = f"{hide}{TOOL} report 104 -a {cluster.dir} && {TOOL} sample -H unix:{tmp_path}/none"
    done = run("unshare", "--mount", "sh", "-c", command, check=False)
    assert done.stdout.startswith("Job 104") and "PCP's library is needed" in done.stderr


def test_a_long_read_shows_a_progress_bar(nodes, tmp_path):
    """This gzip does not finish until the bar has been seen."""
    run("gzip", nodes / "node2/20260302.meta")
    slow, seen = tmp_path / "bin/gzip", tmp_path / "seen"
    slow.parent.mkdir()
    wait = f"for n in $(seq 600); do [ -e {seen} ] || sleep 0.1; done"
    slow.write_text(f'#!/bin/sh\n{wait}\nexec {shutil.which("gzip")} "$@"\n')
    slow.chmod(0o755)
    env = reports.ENV | {"PATH": f"{slow.parent}:{os.environ['PATH']}", "TERM": "xterm"}
    screen, terminal = pty.openpty()
    command, shown = [TOOL, "report", "100", "-a", nodes], b""
    with subprocess.Popen(command, env=env, stderr=terminal, stdout=subprocess.PIPE) as process:
        os.close(terminal)
        while b"3 of 4 archives" not in shown:
            shown += os.read(screen, 4096)
        seen.touch()
        assert process.communicate(timeout=120)[0].startswith(b"Job 100")
    os.close(screen)
    assert report(100, "-a", nodes).stderr == ""


@pytest.mark.packages
@pytest.mark.skipif(
    not os.environ.get("HWPERF_TEST_PCP_VERSIONS"), reason="set HWPERF_TEST_PCP_VERSIONS=1"
)
@pytest.mark.parametrize(
    ("suite", "options"), [("bullseye", ""), ("trixie", "-V 3"), ("sid", "-V 2"), ("sid", "-V 3")]
)
def test_archives_that_other_releases_of_pcp_have_written(root, nodes, suite, options):
    with Sandbox(nodes, base=debian_tree(suite, ARCHITECTURE, PCP_PACKAGES.split())) as system:
        system.run("ldconfig && mkdir /tmp/merged")
        for node in nodes.iterdir():
            days = f"{node}/20260301 {node}/20260302"
            system.run(f"pmlogextract {options} {days} /tmp/merged/{node.name}")
        for args in "100", "--since 0", "":
            result = system.output(f"TZ=UTC {TOOL} report -a /tmp/merged --json {args}")
            assert json.loads(result) == report_json("-a", nodes, *args.split())
