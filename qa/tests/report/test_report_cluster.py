"""Findings, totals and rankings on a simulated cluster whose work and faults are planted."""

import re

import pytest
from pytest import approx

from harness import planted, reports, run
from harness.planted import GIB, HOUR, MIDNIGHT, MINUTE, Fault, Job, Load
from harness.reports import always, report, report_json

NAMES = [name for name in reports.jobs() if name != "first_run"]
CODES = {name: [name] for name in NAMES if int(reports.jobs()[name].id) // 100 in (2, 3)}
CODES["training"] = ["gpu_unused", "gpu_throttled"]


def of(cluster, name, *args):
    return report_json(cluster.jobs[name].id, "-a", cluster.dir, *args)


def codes(result):
    return [finding["code"] for finding in result["findings"]]


def test_pcp_accepts_the_simulated_archives(cluster):
    for index in cluster.dir.glob("*/*.index"):
        done = run("pmlogcheck", "-w", index.with_suffix(""))
        assert done.stdout + done.stderr == ""


@pytest.mark.parametrize("name", NAMES)
def test_a_job_has_its_planted_findings_and_totals(cluster, name):
    job, result = cluster.jobs[name], of(cluster, name)
    assert codes(result) == CODES.get(name, [])
    assert result["version"] == 1 and result["faults"] == []
    assert result["job"]["user"] == job.user
    assert (result["job"]["start"], result["job"]["end"]) == (
        MIDNIGHT + job.start,
        MIDNIGHT + job.end,
    )
    assert [node["name"] for node in result["nodes"]] == list(job.nodes)

    def done(metric, factor=1):
        return approx(job.done[metric] * factor, rel=0.01) if metric in job.done else None

    totals = result["totals"]
    assert totals["cpu_seconds"] == done("cpu.time", 1e-9)
    assert totals["flops"] == done("cpu.flops")
    assert totals["instructions"] == done("cpu.instructions")
    assert totals["events"] == {"switches": done("event.switches.value")}
    assert totals["gpu_busy_seconds"] == done("gpu.busy_time", 1e-6)
    assert totals["gpu_energy_joules"] == done("gpu.energy", 1e-3)
    assert totals["coverage_percent"] == approx(
        100 * job.done["cpu.enabled"] / job.done["age"], abs=0.5
    )
    assert totals["cpu_energy_joules"] is None


def test_findings_name_their_place_figure_and_waste(cluster):
    def only(name):
        (finding,) = of(cluster, name)["findings"]
        assert finding["remedy"] and finding["machine_fault"] == cluster.jobs[name].id.startswith(
            "3"
        )
        return finding

    unused = only("gpu_unused")
    assert (unused["places"], unused["figure"], unused["threshold"]) == (["dgx1 gpu3"], 0, 1)
    assert unused["wasted_gpu_seconds"] == approx(2 * HOUR, rel=0.02)
    assert only("gpu_low")["figure"] == approx(15)
    assert only("cpu_serial")["wasted_core_seconds"] == approx(15 * 2 * HOUR, rel=0.01)
    assert (only("imbalance")["places"], only("imbalance")["figure"]) == (
        ["node2"],
        approx(50, abs=0.1),
    )
    assert re.search(r"by 2026-03-02 00:0[0-4]", only("collapse")["text"])
    assert only("memory_unused")["figure"] == approx(100 * 4 / 64)
    assert only("gpu_throttled")["figure"] == approx(100 / 3, abs=1)
    assert "1 XID error, code 79, on dgx2 gpu3" in only("gpu_xid")["text"]
    assert of(cluster, "imbalance")["node_outlier"]["place"] == "node2"
    assert of(cluster, "training")["gpu_outlier"]["place"] == "dgx3 gpu2"
    assert of(cluster, "healthy")["node_outlier"] is None


def test_a_lock_and_a_restart_are_stated_and_dilute_no_rate(cluster):
    result = of(cluster, "healthy_locked_and_restarted")
    locked, restarted = result["nodes"]
    assert locked["totals"]["lock_seconds"] == approx(30 * MINUTE)
    assert locked["totals"]["coverage_percent"] == approx(75, abs=0.1)
    assert (locked["restarts"], restarted["restarts"]) == (0, 1)
    for node in locked, restarted:
        assert node["totals"]["flops_per_second"] == approx(16 * 0.95 * 8e9)
        assert node["totals"]["ipc"] == approx(1.5)
    assert re.search(
        "counters for 30m00s on node3.*restarted on node10", " ".join(result["caveats"])
    )
    assert of(cluster, "healthy_gpus")["totals"]["gpu_sm_percent"] == approx(90 * 0.85)


def test_totals_agree_with_pmlogsummary(cluster):
    """It gives a counter's mean rate between its first value and its last."""
    for node in "dgx4", "dgx5":
        names = "hwperf.gpu.energy", "hwperf.gpu.time.busy", "hwperf.job.cpu.flops"
        summary = run("pmlogsummary", "-p", 9, cluster.dir / node / "20260302", *names).stdout
        rates = [sum(map(float, re.findall(rf"{name} +\[.*\] (\S+)", summary))) for name in names]
        whole = report_json("-a", cluster.dir / node / "20260302")
        seconds = whole["end"] - whole["start"]
        assert whole["totals"]["gpu_energy_joules"] == approx(rates[0] * seconds / 1e3, rel=0.01)
        assert whole["totals"]["gpu_busy_seconds"] == approx(rates[1] * seconds, rel=0.01)
    # And over the change of archive, on a node that had no lock.
    summary = run("pmlogsummary", cluster.dir / "node2", "hwperf.job.cpu.flops").stdout
    flops = float(re.search(r'"job_100"\] (\S+)', summary)[1])
    assert of(cluster, "healthy")["nodes"][1]["totals"]["flops_per_second"] == approx(
        flops, rel=0.01
    )


def test_a_requeued_job_is_two_runs(cluster):
    first, last = of(cluster, "first_run", "--run", 1), of(cluster, "second_run")
    assert first["runs"] == last["runs"] and len(last["runs"]) == 2
    assert first["totals"]["flops"] == approx(cluster.jobs["first_run"].done["cpu.flops"])
    assert "Run 2 of 2" in report(400, "-a", cluster.dir).stdout
    assert "has no run 3" in report(400, "-a", cluster.dir, "--run", 3, check=False).stderr


def test_the_ranking_has_the_worst_first_and_the_same_findings(cluster):
    result = report_json("-a", cluster.dir, "--since", "2026-03-01")
    by_run = {(job.id, MIDNIGHT + job.start): name for name, job in cluster.jobs.items()}
    ranked = {by_run[one["job"]["id"], one["job"]["start"]]: one for one in result["jobs"]}
    assert {name: codes(one) for name, one in ranked.items()} == {
        n: CODES.get(n, []) for n in cluster.jobs
    }
    wasteful = ["gpu_low", "training", "gpu_unused", "collapse", "cpu_serial", "cpu_idle"]
    assert set(list(ranked)[:7]) == {*wasteful, "imbalance"}
    assert [name for name in ranked if name in ("gpu_low", "cpu_serial", "imbalance")] == [
        "gpu_low",
        "cpu_serial",
        "imbalance",
    ]
    for name in "training", "collapse", "healthy_gpus":
        own = of(cluster, name)
        for key in "wasted_core_seconds", "wasted_gpu_seconds":
            assert ranked[name][key] == own[key]
            assert (own[key] or 0) == sum(finding[key] for finding in own["findings"])
    assert ranked["collapse"]["wasted_core_seconds"] == approx(32 * HOUR, rel=0.02)
    assert ranked["cpu_idle"]["totals"]["idle_core_seconds"] == approx(
        0.6 * 16 * 2 * HOUR, rel=0.01
    )
    assert ranked["healthy_on_shared_cpus"]["totals"]["idle_core_seconds"] is None
    users = {user["user"]: user for user in result["users"]}
    assert list(users)[:3] == ["bob", "ada", "lin"]
    assert {key: value for key, value in users["kim"].items() if value is not None} == {
        "user": "kim",
        "jobs": 1,
    }
    seconds = 2 * HOUR + 15
    assert users["lin"]["granted_core_seconds"] == approx(2 * 16 * seconds)
    assert users["lin"]["cpu_percent"] == approx((10 + 40) / 2)
    # The cores of a job with GPUs may be idle without a finding.
    assert users["lin"]["findings_core_seconds"] == approx(0.6 * 16 * seconds)
    assert users["lin"]["wasted_core_seconds"] == approx((0.9 + 0.6) * 16 * seconds)
    assert "By user" not in report("-a", cluster.dir, "--user", "kim").stdout

    def ids(*args):
        return sorted(one["job"]["id"] for one in report_json("-a", cluster.dir, *args)["jobs"])

    assert ids("--since", 0, "--user", "bob") == ids("--user", "bob") == ["200", "201", "202"]
    assert ids("--user", "bob,kim") == ["106", "200", "201", "202"]
    assert ids("--since", MIDNIGHT + HOUR + 50) == ["104"]
    assert "104" not in ids("--since", 0, "--until", "2026-03-02 00:30")
    assert ids("--since", "2026-03-03") == ids("--since", 20260303) == []
    text = report("-a", cluster.dir, "--since", 0, "--top", 3).stdout
    assert f"the first 3 of {len(cluster.jobs)}" in text
    assert re.search(r"(?m)^  201 +bob .* 32\.1 +50% +0 +4\.01 +15% +3\.37 +gpu_low$", text)


def test_the_summary_fits_one_screen_and_keeps_the_machine_apart(cluster):
    summary, tables = report(4711, "-a", cluster.dir).stdout.split("\nNodes\n")
    assert len(summary.splitlines()) <= 24
    assert max(map(len, (summary + tables).splitlines())) <= 80
    assert re.search(
        r"(?s)^Job 4711 of ada.*Findings.*unused.*of the machine.*by heat.*Trust", summary
    )
    assert len(re.findall(r"(?m)^[ >] dgx\d +gpu\d  ", tables)) == 16
    assert re.findall(r"(?m)^> (dgx\d) +(\S+)", tables) == [("dgx3", "32"), ("dgx3", "gpu2")]


def test_a_report_of_nodes_can_be_of_some_and_have_few_rows(cluster):
    some = report_json("-a", cluster.dir, "--since", 0, "--node", "DGX[2,7]", "--node", "node1.lan")
    assert some["job"] is None and some["node_names"] == ["dgx2", "dgx7", "node1"]
    for names, cause in ("dgx[7-9]", "no archive of dgx8, dgx9"), ("dgx[2", "as Slurm writes"):
        done = report("-a", cluster.dir, "--node", names, check=False)
        assert done.returncode != 0 and cause in done.stderr

    text = report("-a", cluster.dir, "--node", "dgx[2,7]", "--top", 5).stdout
    assert "GPUs: 5 of 16" in text
    rows = {" ".join(row) for row in re.findall(r"(?m)^[ >] (dgx\d) +(gpu\d)  ", text)}
    assert len(rows) == 5 and rows > {"dgx2 gpu2", "dgx2 gpu3", "dgx7 gpu0", "dgx7 gpu1"}


def test_names_stay_text_in_the_terminal(cluster):
    for args in [206], ["--since", 0]:
        text = report("-a", cluster.dir, *args).stdout
        assert "\x1b" not in text and r"\u{1b}[2J" in text


def test_a_site_sets_thresholds_and_remedies(cluster, tmp_path):
    config = tmp_path / "hwperf.toml"
    config.write_text(
        '[report]\ngpu_low = 10\ncpu_idle = 99.5\nremedies.cpu_idle = "See the wiki."\n'
    )
    assert codes(of(cluster, "gpu_low", "-c", config)) == []
    (finding,) = of(cluster, "healthy", "-c", config)["findings"]
    assert (finding["threshold"], finding["remedy"]) == (99.5, "See the wiki.")
    for bad, cause in ("gpu_low = 101", "from 0 to 100"), ('remedies.gpu_lo = ""', "gpu_low"):
        config.write_text(f"[report]\n{bad}\n")
        done = report(100, "-a", cluster.dir, "-c", config, check=False)
        assert done.returncode == 1 and f"{config}:2:" in done.stderr and cause in done.stderr


def test_no_finding_rests_on_time_that_was_not_measured(tmp_path):
    """Every node does the same, in two phases. Locks and a stopped logger hide different parts."""

    def phases(_, age):
        return Load(flops_a_core=8e9 if age // (20 * MINUTE) % 2 else 2e9)

    jobs = [Job("1", ["a", "b", "c"], 20, 2 * HOUR, phases), Job("2", ["d"], 20, 2 * HOUR)]
    faults = [Fault("lock", "a", (20 + 40 * n) * MINUTE, (40 + 40 * n) * MINUTE) for n in range(3)]
    faults += [
        Fault("logger_down", "b", 15 * MINUTE, 45 * MINUTE),
        Fault("lock", "d", HOUR, 3 * HOUR),
    ]
    planted.write(tmp_path, jobs, faults, (0, 2 * HOUR + MINUTE))
    for job in jobs:
        result = report_json(job.id, "-a", tmp_path)
        assert codes(result) == []
        assert result["totals"]["flops"] == approx(job.done["cpu.flops"])


def test_what_a_lock_hid_wholly_is_null(tmp_path):
    job = Job("1", ["a"], 20, HOUR, always(Load(memory=40 * GIB)))
    planted.write(tmp_path, [job], [Fault("lock", "a", 0, 2 * HOUR)], (0, HOUR + MINUTE))
    totals = report_json(1, "-a", tmp_path)["totals"]
    assert (totals["flops"], totals["ipc"], totals["events"]) == (None, None, {"switches": None})
    assert (totals["coverage_percent"], totals["memory_peak_bytes"]) == (0, 40 * GIB)
    assert totals["cpu_percent"] == approx(95)
    assert "Events    not measured" in report(1, "-a", tmp_path).stdout
