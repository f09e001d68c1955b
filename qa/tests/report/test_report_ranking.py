"""Rankings: their periods, their folded rows, CSV, and those that are saved."""

import csv
import json
import os
import re
import shutil
import time

import pytest
from pytest import approx

from harness import REPO, TOOL, planted, reports, run
from harness.planted import DAY, HOUR, MIDNIGHT, MINUTE, Job, Load
from harness.reports import always, report, report_json

# Of `--since 0 --json` by release 0.2, on the first two jobs below.
RELEASE_0_2 = REPO / "qa/data/report/ranking-0.2.json"
FORMULA = '=HYPERLINK("http://example.org","x")'
START, END = -40 * MINUTE, 40 * MINUTE


def jobs():
    def facts(account, **more):
        return {"account": account, "cluster": "north", "nodes": 1, **more}

    def task(index):
        start, known = -10 * MINUTE + 200 * index, facts("bio", array_id=f"300_{index}")
        load = always(Load(cpu=1 / 16))
        return Job(str(300 + index), ["c"], start, start + 160, load, "lin", facts=known)

    def like(index):
        start, known = START + 6 * MINUTE * index, facts("bio", name=f"dock_{index}")
        load = always(Load(cpu=0.5))
        return Job(str(400 + index), ["d"], start, start + 5 * MINUTE, load, "kim", facts=known)

    idle = always(Load(cpu=0.002))
    # A task submitted it, and it inherited that task's environment.
    heir = facts("bio", array_id="300_2")
    return [
        Job("100", ["a"], START, END, always(Load(cpu=0.96)), cpus=1536, facts=facts("chem")),
        Job("200", ["b"], START, 0, idle, "bob", 32, facts=facts("chem", name=FORMULA)),
        *map(task, range(6)),
        Job("350", ["c"], 30 * MINUTE, 31 * MINUTE, user="lin", facts=heir),
        *map(like, range(5)),
    ]


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    span = START - MINUTE, END + 2 * MINUTE
    return planted.write(tmp_path_factory.mktemp("ranking"), jobs(), [], span)


@pytest.fixture(scope="module")
def whole(archives):
    return report_json("-a", archives, "--since", 0)


@pytest.fixture(scope="module")
def days(archives, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved") / "days"
    report("-a", archives, "--save", directory)
    return directory


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def sums(ranking):
    return {key: ranking[key] for key in ("jobs", "groups", "users", "accounts")}


def test_waste_ranks_and_not_size(whole):
    assert whole["jobs"][0]["job"]["id"] == "200"
    assert [user["user"] for user in whole["users"]] == ["bob", "lin", "kim", "ada"]
    chem, bio = whole["accounts"]
    assert (chem["account"], chem["jobs"], bio["jobs"]) == ("chem", 2, 12)
    assert chem["granted_core_seconds"] == approx((1536 * 80 + 32 * 40) * MINUTE)
    assert chem["findings_core_seconds"] == approx(0.998 * 32 * 40 * MINUTE)


def test_arrays_and_like_jobs_fold_and_are_judged_by_their_sum(archives, whole):
    shown = rows(report("-a", archives, "--since", 0).stdout)
    assert "6 of 300_* lin - 4.27 6.2% 4.00 cpu_serial" in shown
    assert "5 like 400 kim dock_* 6.67 50% 3.33 cpu_idle" in shown
    assert not any(row.startswith(("300_1", "401")) for row in shown)
    assert len(whole["jobs"]) == len(jobs())
    array = whole["groups"][0]
    assert (array["array"], array["wasted_core_seconds"]) == ("300", approx(6 * 15 * 160))


def test_an_array_lists_its_own_tasks(archives):
    listed = rows(report("-a", archives, "--array", 300).stdout)
    assert [row.split()[0] for row in listed if row.startswith("300_")] == [
        f"300_{n}" for n in range(6)
    ]
    assert any(row.startswith("6 of 300_*") and row.endswith("cpu_serial") for row in listed)
    assert report_json("300_2", "-a", archives)["job"]["id"] == "302"
    missing = report("-a", archives, "--array", 30, check=False)
    assert missing.returncode == 1 and "array 30 is not in" in missing.stderr


@pytest.mark.parametrize("source", ["archives", "days"])
@pytest.mark.parametrize("cut", [-7 * MINUTE, 0, 1, 35 * MINUTE])
def test_periods_add_up(request, whole, source, cut):
    source = request.getfixturevalue(source)
    before = report_json("-a", source, "--since", 0, "--until", MIDNIGHT + cut)
    after = report_json("-a", source, "--since", MIDNIGHT + cut)
    running = {one["job"]["id"] for one in before["jobs"] if one["job"]["running"]}
    assert running == {job.id for job in jobs() if job.start < cut <= job.end}
    for user in whole["users"]:
        parts = [
            one for half in (before, after) for one in half["users"] if one["user"] == user["user"]
        ]
        for key in "jobs", "granted_core_seconds", "wasted_core_seconds":
            assert sum(part[key] for part in parts) == approx(user[key])


def test_an_empty_period_is_refused(archives):
    for period in ["2026-03-02", "--until", "2026-03-02"], ["7d", "--until", "7d"], ["2100-01-01"]:
        done = report("-a", archives, "--since", *period, check=False)
        assert (done.returncode, done.stdout) == (1, "") and "period is empty" in done.stderr


def test_csv_has_every_job_and_no_formula(archives, whole):
    table = list(csv.DictReader(report("-a", archives, "--csv").stdout.splitlines()))
    assert [row["id"] for row in table] == [one["job"]["id"] for one in whole["jobs"]]
    worst = table[0]
    assert (worst["name"], worst["end"], worst["gpu_busy_percent"]) == (
        f"'{FORMULA}",
        "2026-03-02 00:00:00",
        "",
    )
    assert float(worst["wasted_core_hours"]) == approx(0.998 * 32 * 40 / 60)
    assert list(csv.DictReader(report(200, "-a", archives, "--csv").stdout.splitlines())) == [worst]


def test_saved_days_rank_as_the_archives_do_and_each_job_counts_once(
    archives, whole, days, tmp_path
):
    assert sorted(file.name for file in days.iterdir()) == ["2026-03-01.json", "2026-03-02.json"]
    # As another program writes it again, among JSON that is no ranking.
    (tmp_path / "all.json").write_text("\ufeff" + json.dumps(whole, indent=1, sort_keys=True))
    run("gzip", tmp_path / "all.json")
    (tmp_path / "job.json").write_text(report(200, "-a", archives, "--json").stdout)
    (tmp_path / "other.json").write_text("[1, 2]")
    for paths in [days], [tmp_path], [days, archives, tmp_path], [archives / "b", days]:
        result = report_json(*(word for path in paths for word in ("-a", path)), "--since", 0)
        assert sums(result) == sums(whole) and result["faults"] == []
    assert report("-a", days).stdout == report("-a", archives, "--since", 0).stdout


def test_a_job_is_reported_from_a_saved_ranking(archives, days):
    archived, saved = (report_json(200, "-a", source) for source in (archives, days))
    for key in "job", "totals", "findings", "caveats", "node_names", "runs":
        assert saved[key] == archived[key]
    assert "from a saved ranking" in report("300_1.batch", "-a", days).stdout
    assert "<svg" not in report(100, "-a", days, "--html", "-").stdout
    assert "<svg" in report(100, "-a", days, "-a", archives, "--html", "-").stdout
    assert "not in 2 saved rankings" in report(999, "-a", days, check=False).stderr


def test_a_saved_job_is_preferred_to_archives_that_have_lost_its_first_day(
    archives, days, tmp_path
):
    for file in archives.glob("a/20260302.*"):
        shutil.copy(file, tmp_path)
    assert "Nothing was logged" in report(100, "-a", tmp_path).stdout
    assert report_json(100, "-a", tmp_path, "-a", days)["caveats"] == []


def test_a_ranking_of_release_0_2_is_read(archives, whole):
    old = report_json("-a", RELEASE_0_2)
    assert [one["job"]["id"] for one in json.loads(RELEASE_0_2.read_text())["jobs"]] == [
        "100",
        "200",
    ]
    assert [(one["job"]["id"], one["wasted_core_seconds"]) for one in old["jobs"]] == [
        ("200", approx(0.998 * 32 * 40 * MINUTE)),
        ("100", 0),
    ]
    assert old["users"][1]["granted_core_seconds"] == approx(1536 * 80 * MINUTE)
    assert "1 node, 32 cores" in report(200, "-a", RELEASE_0_2).stdout
    assert sums(report_json("-a", RELEASE_0_2, "-a", archives, "--since", 0)) == sums(whole)


def test_a_damaged_ranking_is_named_and_gives_what_came_before(days, tmp_path):
    lines = (days / "2026-03-02.json").read_text().splitlines(keepends=True)
    first_job = next(index for index, line in enumerate(lines) if '"job"' in line)
    (file := tmp_path / "cut.json").write_text("".join(lines[: first_job + 3])[:-100])
    result = report_json("-a", tmp_path)
    assert len(result["jobs"]) == 2
    assert [fault["path"] for fault in result["faults"]] == [str(file)]
    assert "cut short" in result["faults"][0]["cause"]
    file.write_text('{"version": 2, "jobs": []}')
    assert "of version 2" in report("-a", file).stdout + report("-a", file, "--json").stderr
    file.write_text("{}")
    assert "no ranking" in report("-a", file, check=False).stderr


def test_a_day_that_was_never_saved_is_said(days, tmp_path):
    shutil.copy(days / "2026-03-01.json", tmp_path)
    later = {"version": 1, "since": MIDNIGHT + DAY, "until": MIDNIGHT + 2 * DAY, "jobs": []}
    (tmp_path / "2026-03-03.json").write_text(json.dumps(later))
    said = "Nothing is saved or archived from 2026-03-02 00:00 to 2026-03-03 00:00."
    assert report_json("-a", tmp_path)["caveats"] == [said]
    assert report_json("-a", tmp_path, "--since", "2026-03-03")["caveats"] == []


def test_saving_catches_up_and_loses_nothing(archives, whole, days, tmp_path):
    first, second = sorted(shutil.copytree(days, tmp_path / "days").iterdir())
    assert report("-a", archives, "--save", first.parent).stdout == ""
    first.unlink()
    # It was saved too soon to be final, and the archives of three nodes have gone since.
    os.utime(second, (time.time(), MIDNIGHT + DAY + 4 * HOUR))
    assert report(
        "-a", archives, "--save", first.parent, "--until", "2026-03-02"
    ).stdout.startswith(str(first))
    assert report("-a", archives / "b", "--save", first.parent).stdout.startswith(str(second))
    assert sums(report_json("-a", first.parent)) == sums(whole)


def test_the_timers_command_saves_where_reports_look(archives, whole, tmp_path):
    units = sorted((REPO / "config/systemd").iterdir())
    [command] = re.findall("(?m)^ExecStart=(.*)", units[0].read_text())
    top = shutil.copytree(archives, tmp_path / "pmlogger")
    env = reports.ENV | {"PCP_ARCHIVE_DIR": str(top), "PATH": f"{TOOL.parent}:{os.defpath}"}
    run("sh", "-c", command, env=env)
    for node in archives.iterdir():
        shutil.rmtree(top / node.name)
    assert sums(json.loads(report("--since", 0, "--json", env=env).stdout)) == sums(whole)
    if shutil.which("systemd-analyze"):
        for unit in units:
            (tmp_path / unit.name).write_text(unit.read_text().replace("=hwperf ", f"={TOOL} "))
        done = run("systemd-analyze", "verify", "--man=no", *tmp_path.glob("hwperf-*"))
        assert "hwperf-" not in done.stdout + done.stderr


def test_the_config_says_where_to_read(days, tmp_path):
    config = tmp_path / "hwperf.toml"
    for paths in f'"{days}"', f'["{days}/2026-03-01.json", "{days}/2026-03-02.json"]':
        config.write_text(f"[report]\narchives = {paths}")
        assert report_json(100, "-c", config)["job"]["running"] is False
    assert "not in" in report(301, "-c", config, "-a", RELEASE_0_2, check=False).stderr
    config.write_text('[report]\narchives = ["days"]')
    assert "absolute path" in report(100, "-c", config, check=False).stderr


def test_since_on_archives_without_jobs_reports_the_machine(tmp_path):
    def without_jobs(_node, _now, sample):
        return {name: values for name, values in sample.items() if not name.startswith("job.")}

    job = Job("1", ["robot"], 0, 10 * MINUTE, gpus=[0])
    planted.write(tmp_path, [job], [], (0, job.end), without_jobs)
    result = report_json("-a", tmp_path, "--since", MIDNIGHT + 5 * MINUTE)
    assert result["job"] is None and result["start"] == approx(MIDNIGHT + 5 * MINUTE, abs=MINUTE)
