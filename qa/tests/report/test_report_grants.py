"""A job is judged against what it was granted, and a part of it never passes for the whole."""

import json

import pytest
from pytest import approx

from harness import planted
from harness.planted import HOUR, MINUTE, Fault, Job, Load
from harness.reports import HOSTILE, always, report, report_json

SECONDS = 20 * MINUTE
FACTS = {"name": HOSTILE, "account": "chem", "partition": "main", "cluster": "north"}
WATTS, BYTES_A_SECOND = 200, 5e9


def job(number, nodes=None, load=None, facts=None, **more):
    nodes = nodes or [f"n{number}"]
    return Job(
        str(number), nodes, 20, 20 + SECONDS, always(load or Load()), facts=facts or {}, **more
    )


def with_sockets(node, _now, sample):
    """A job has its sockets for all its time, but for half of it on `shared`, and not on `arm`."""
    for prefix in ("job.", "job.ended.") if node != "arm" else ():
        for instance, age in sample[f"{prefix}age"].items():
            alone = age / 2 if node == "shared" else age
            for leaf, value in {
                "energy.enabled": alone,
                "energy.package": WATTS * alone / 1e3,
                "memory.enabled": alone,
                "memory.total": BYTES_A_SECOND * alone / 1e9,
                "shared_time": age - alone,
            }.items():
                sample[f"{prefix}uncore.{leaf}"][instance] = value
    return sample


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    smt = {"cpu.cores": 8}
    jobs = [
        job(1, facts=FACTS | {"array_id": "1_3", "nodes": 1}),
        job(10, load=Load(cpu=0.5), facts=smt),
        job(11, load=Load(cpu=1), facts=smt),
        job(12, load=Load(cpu=0.125), facts=smt),
        job(13, load=Load(cpu=0.05), cpus=2, facts={"cpu.cores": 1}),
        job(14, load=Load(cpu=1 / 16), facts={"cpu.granted": None, "cpu.cores": None}),
        job(15, load=Load(cpu=1 / 16), facts={"cpu.cores": None}),
        job(16, load=Load(cpu=0.25), shares_cpus=True, facts={"cpu.count": 64}),
        job(20, load=Load(cpu=0.5, gpus=(0.1,) * 8), gpus=[0], facts={"gpu.granted": None}),
        job(30),
        job(31, gpus=[0, 1]),
        job(40, facts={"nodes": 4}),
        job(50, ["whole1", "whole2"]),
        job(51, ["whole3", "shared"]),
        job(52, ["whole4", "arm"]),
    ]
    faults = [Fault("suspend", node, 7 * MINUTE, 19 * MINUTE) for node in ("n30", "n31")]
    span = 0, SECONDS + 2 * MINUTE
    return planted.write(tmp_path_factory.mktemp("grants"), jobs, faults, span, with_sockets)


def text(archives, *args):
    return " ".join(report("-a", archives, *args).stdout.split())


def test_the_schedulers_facts_are_shown_as_text(archives):
    facts = report_json(1, "-a", archives)["job"]
    assert facts | FACTS | {"array_id": "1_3", "allocated_nodes": 1} == facts
    shown = text(archives, 1)
    assert r"\u{1b}[2J, account chem, partition main, cluster north" in shown
    page = report(1, "-a", archives, "--html", "-").stdout
    assert "account chem" in page and "<img" not in page and "img src=x" in page


def test_a_step_gives_its_job_and_an_arrays_number_points_to_its_tasks(archives):
    for name in "1.0", "1.batch", "1_3.extern":
        assert f"{name} is a step. This is its whole job" in text(archives, name)
    assert "only task 1_3. `hwperf report --array 1`" in text(archives, 1)
    assert report_json("-j", "1_3", "-a", archives)["notes"] == []


@pytest.mark.parametrize("number", [10, 11], ids=["a_rank_a_core", "a_rank_a_thread"])
def test_busy_cores_waste_nothing_however_many_threads_they_have(archives, number):
    result = report_json(number, "-a", archives)
    assert (result["findings"], result["wasted_core_seconds"]) == ([], 0)
    assert result["totals"]["cpu_percent"] == approx(100)
    assert result["totals"]["granted_core_seconds"] == approx(8 * SECONDS)
    assert "8 cores (16 threads)" in text(archives, number)


def test_idle_cores_are_counted_as_cores(archives):
    [finding] = report_json(12, "-a", archives)["findings"]
    assert finding["text"].startswith("2.00 of 8 cores busy")
    assert finding["wasted_core_seconds"] == approx(6 * SECONDS)


def test_a_job_of_one_core_is_not_told_to_ask_for_fewer(archives):
    [finding] = report_json(13, "-a", archives)["findings"]
    assert finding["wasted_core_seconds"] == approx(0.9 * SECONDS)
    assert finding["text"].startswith("Its one core") and "Ask for" not in finding["remedy"]


@pytest.mark.parametrize(("number", "why"), [(14, "CPUs granted"), (15, "how many cores")])
def test_a_job_whose_cores_are_not_known_is_not_judged_and_is_told_why(archives, number, why):
    result = report_json(number, "-a", archives)
    assert (result["findings"], result["wasted_core_seconds"]) == ([], None)
    assert result["totals"]["cpu_percent"] is None
    assert result["totals"]["cpu_seconds"] == approx(SECONDS)
    assert any("not judged" in caveat and why in caveat for caveat in result["caveats"])


def test_a_job_without_a_cpuset_is_judged_by_its_grant_beside_other_jobs(archives):
    result = report_json(16, "-a", archives)
    assert result["wasted_core_seconds"] == approx(12 * SECONDS)
    assert any("no cpuset of its own" in caveat for caveat in result["caveats"])


def test_gpus_that_are_not_known_to_be_granted_waste_nothing(archives):
    result = report_json(20, "-a", archives)
    [finding] = result["findings"]
    assert "with a process" in finding["text"] and finding["wasted_gpu_seconds"] == 0
    assert result["wasted_gpu_seconds"] is None and result["totals"]["idle_gpu_seconds"] is None
    assert "the time in which it had a process on them, 20m00s" in text(archives, 20)


@pytest.mark.parametrize("number", [30, 31], ids=["cores", "gpus"])
def test_a_suspended_job_wastes_nothing_meanwhile(archives, number):
    result = report_json(number, "-a", archives)
    totals = result["totals"]
    assert result["findings"] == [] and result["job"]["suspended_seconds"] == 12 * MINUTE
    assert totals["granted_core_seconds"] == approx(16 * 8 * MINUTE)
    assert (totals["cpu_percent"], totals["coverage_percent"]) == (approx(95), approx(100))
    assert totals["gpu_busy_percent"] == (approx(90) if number == 31 else None)
    assert "20m00s, suspended for 12m00s" in text(archives, number)


def test_one_node_of_four_is_not_the_job(archives):
    result = report_json(40, "-a", archives)
    known = {key for key, value in result["totals"].items() if value is not None}
    assert known == {"coverage_percent", "events"} and result["totals"]["coverage_percent"] == 25
    assert result["partial_totals"]["cpu_seconds"] == approx(0.95 * 16 * SECONDS)
    shown = text(archives, 40)
    assert "1 of 4 nodes (n40)" in shown and "most likely left the rest idle" in shown
    assert "These archives have no other node" in text(archives / "n40", 40)
    assert "Findings on 1 of 4 nodes: none" in shown
    assert "(1 of 4 nodes)" in text(archives / "n40", "--since", 0)
    assert "no final totals" in report(40, "-a", archives, "--ended", check=False).stderr


def test_a_part_of_the_energy_or_the_traffic_is_no_total(archives):
    keys = "cpu_energy_joules", "memory_traffic_bytes"
    whole = report_json(50, "-a", archives)["totals"]
    assert [whole[key] for key in keys] == approx(
        [2 * SECONDS * n for n in (WATTS, BYTES_A_SECOND)]
    )
    for number, cause in (51, "a socket was shared for 10m00s on shared"), (52, "measured on arm"):
        result = report_json(number, "-a", archives)
        assert [result["totals"][key] for key in keys] == [None, None]
        assert result["nodes"][1]["totals"]["cpu_energy_joules"] == approx(SECONDS * WATTS)
        assert cause in json.dumps(result["caveats"])


def test_time_that_no_archive_has_is_not_covered(tmp_path):
    """The logger of one node of two stops half way."""
    down = Fault("logger_down", "b", HOUR // 2 + 1, 2 * HOUR)
    planted.write(tmp_path, [Job("1", ["a", "b"], 0, HOUR)], [down], (0, HOUR + MINUTE))
    assert report_json(1, "-a", tmp_path)["totals"]["coverage_percent"] == approx(75)


def test_a_start_before_summer_time_has_its_own_offset(tmp_path):
    start = 7 * HOUR - 5 * MINUTE
    job = Job("1", ["a"], start, start + 10 * MINUTE)
    planted.write(tmp_path, [job], [], (start, job.end + MINUTE))
    shown = report(1, "-a", tmp_path, env={"TZ": "EST5EDT,M3.1.1,M11.1.0"}).stdout
    assert "2026-03-02 01:55:00 -05:00 to 03:05:00 -04:00, 10m00s" in shown
