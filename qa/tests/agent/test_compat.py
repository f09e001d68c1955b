"""What earlier releases promised, and what they left on users' disks."""

import json
import os
import re
import shutil

import pytest

from harness import BIN, REPO, TOOL, compat, golden, run, wait_for
from harness.reports import report_json

RELEASES = compat.releases()
WITH_JOBS = [release for release in RELEASES if (release / "jobs").exists()]
releases = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def test_metrics_are_only_ever_added():
    recorded, current = golden.recorded(), golden.current()
    assert sorted(recorded - current) == [], "these were changed or removed"
    assert sorted(current - recorded) == [], "these are new: run qa/generate"


@releases
def test_an_earlier_config_is_accepted(release, pmcd):
    conf = pmcd.dir / "perfevent/perfevent.conf"
    conf.parent.mkdir()
    conf.write_text((release / "perfevent.conf").read_text())
    done = run(TOOL, "check", "-c", release / "hwperf.toml", env={"PCP_PMDAS_DIR": str(pmcd.dir)})
    assert done.stderr == ""


def instance_ids(archive):
    listing = run("pmdumplog", "-i", archive).stdout
    return {
        (indom, name): number
        for indom, members in re.findall(r"(?s)InDom: (417\.\d+)\n(.*?)(?=InDom:|\Z)", listing)
        for number, name in re.findall(r'(\d+) or "(.*)"', members)
    }


@releases
def test_an_earlier_archive_merges_with_a_new_one(release, pmcd, root):
    compat.start(pmcd, release)
    old, new, merged = release / "archive", compat.archive_everything(pmcd), pmcd.dir / "merged"
    run("pmlogextract", "-z", old, new, merged)
    assert run("pmlogcheck", merged).stdout == ""
    assert [node["name"] for node in report_json("-a", merged)["nodes"]] == ["node1"]

    def described(archive):
        return set(run("pminfo", "-m", "-a", archive).stdout.splitlines())

    # The software events in place of cycles are there only on a machine without a PMU.
    always = {
        line
        for line in described(old)
        if not re.match(r"hwperf\.(job\.(ended\.)?)?event\.[^e]", line)
    }
    assert len(always) > 500
    assert always <= described(new) <= described(merged)
    before, after = instance_ids(old), instance_ids(new)
    common = before.keys() & after.keys()
    assert {"gpu0", "cpu0", "VDD_IN"} <= {name for _, name in common}
    assert all(before[key] == after[key] for key in common)
    assert set(release.joinpath("ids").read_text().splitlines()) <= set(
        pmcd.state_dir.joinpath("ids").read_text().splitlines()
    )


def test_this_release_has_a_record():
    assert run(TOOL, "--version").stdout.split()[-1].startswith(f"{WITH_JOBS[-1].name}.")


def assert_jobs_open_whole(release, pmcd):
    saved = json.loads((release / "ranking.json").read_text())["jobs"]
    for source in "ranking.json", "archive":
        jobs = report_json("-a", release / source, "--since", 0)["jobs"]
        assert {job["job"]["id"]: job["totals"]["cpu_seconds"] for job in jobs} == compat.JOBS
        assert {job["job"]["account"] for job in jobs} == {"chem"}
    for before, now in zip(saved, report_json("-a", release / "ranking.json")["jobs"], strict=True):
        assert all(before[part].items() <= now[part].items() for part in ("job", "totals"))

    # The node has been rebooted since, so the job that was running has ended too.
    pmcd.state_dir.mkdir(parents=True)
    shutil.copy(release / "jobs", pmcd.state_dir / f"jobs.{os.uname().nodename}")
    compat.start(pmcd, release)
    wait_for(lambda: pmcd.value("hwperf.job.ended.count") == len(compat.JOBS), "the ended jobs")
    ended = pmcd.fetch("hwperf.job.ended")
    times = ended["hwperf.job.ended.cpu.time"]
    assert {
        job: times[run] / 1e9 for run, job in ended["hwperf.job.ended.id"].items()
    } == compat.JOBS
    assert set(ended["hwperf.job.ended.name"].values()) == {"fold"}


@pytest.mark.parametrize("release", WITH_JOBS, ids=lambda path: path.name)
def test_an_earlier_state_file_and_ranking_open_whole(release, pmcd, root):
    assert_jobs_open_whole(release, pmcd)


def test_a_release_is_recorded_by_one_command(tmp_path, pmcd, root):
    run(REPO / "qa/record-release", tmp_path, env=os.environ | {"HWPERF_BIN": str(BIN)})
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(WITH_JOBS[-1]))
    assert_jobs_open_whole(tmp_path, pmcd)
