"""Why a job was slow or died: each planted cause gets its finding or verdict, and only its own."""

import csv
import json
import re
from dataclasses import dataclass, field, replace

import pytest
from pytest import approx

from harness import REPO, planted
from harness.planted import GIB, MIDNIGHT, MINUTE, Fault, Job, Load
from harness.reports import always, report, report_json

# One worker writes the archives, and runs all the cases.
pytestmark = pytest.mark.xdist_group("report-verdict")

START, SECONDS, MIB = 20, 30 * MINUTE, 1 << 20
END, BYTES_A_SECOND = START + SECONDS, 50e9
ADDED_AFTER_0_2 = re.compile(r"job\..*(resident|oom_kills|wait\.|topdown|scalar_flops|gpu\.mig)")


def slots(backend, frontend, bad_speculation, memory=None):
    shares = {
        "retiring": 1 - backend - frontend - bad_speculation,
        "backend_bound": backend,
        "frontend_bound": frontend,
        "bad_speculation": bad_speculation,
    }
    return Load(topdown=shares | ({} if memory is None else {"memory_bound": memory}))


def on_gpus(*busy, **more):
    return Load(**{"cpu": 0.3, "gpus": busy + (0,) * (8 - len(busy)), **more})


def between(first, last, then, otherwise):
    """`then` from one minute of the job to another."""
    return lambda _, age: then if first * MINUTE <= age < last * MINUTE else otherwise


@dataclass
class Case:
    load: object
    findings: str = ""
    bottleneck: str | None = None
    # Of the job.
    more: dict = field(default_factory=dict)
    # The arguments of each but its node, which is the job's first.
    faults: tuple = ()
    nodes: int = 1


ONE_GPU, FOUR_GPUS, MIG = {"gpus": [0]}, {"gpus": range(4)}, {"gpus": [0], "mig": 2}
SLIGHT_WAITS = {"cpu": 0.05, "io": 0.05, "memory": 0.01}
MEMORY_BOUND = replace(slots(0.6, 0.1, 0.05, memory=0.45), vector_share=0.8)
XID = {"kind": "xid", "start": END - 10, "xid": 31}
LATE_LOCK = {"kind": "lock", "start": 10 * MINUTE, "end": 2 * END}
CASES = {
    "healthy": Case(replace(slots(0.18, 0.1, 0.05, memory=0.1), waits=SLIGHT_WAITS)),
    "healthy_gpus": Case(on_gpus(0.95, 0.9, 0.85, 0.8, cpu=1), more=FOUR_GPUS),
    "healthy_mig": Case(on_gpus(0.95), more=MIG),
    "reads_while_it_computes": Case(Load(waits={"io": 0.6})),
    "loaders_wait_behind_a_busy_gpu": Case(
        on_gpus(0.95, cpu=1, waits={"cpu": 0.8, "io": 0.5}), more=ONE_GPU
    ),
    "brief_pause": Case(between(10, 14, on_gpus(0), on_gpus(0.9)), more=ONE_GPU),
    "two_stalls_alike": Case(slots(0.3, 0.28, 0.05)),
    "memory_bound": Case(MEMORY_BOUND, "", "memory_bound"),
    "core_bound": Case(slots(0.5, 0.1, 0.05, memory=0.1), "", "core_bound"),
    "without_level_2": Case(slots(0.6, 0.1, 0.05), "", "backend_bound"),
    "memory_and_core_alike": Case(slots(0.6, 0.1, 0.05, memory=0.31), "", "backend_bound"),
    "frontend_bound": Case(slots(0.15, 0.4, 0.1, memory=0.1), "", "frontend_bound"),
    "bad_speculation": Case(slots(0.1, 0.15, 0.35), "", "bad_speculation"),
    "mostly_asleep": Case(replace(MEMORY_BOUND, cpu=0.2), "cpu_idle"),
    "gpu_memory_bound": Case(on_gpus(0.9, intensity=-1), "", "gpu_memory_bound", ONE_GPU),
    "gpu_compute_bound": Case(
        on_gpus(0.9, intensity=1),
        "",
        "gpu_compute_bound",
        ONE_GPU,
        ({"kind": "capped", "start": 0, "end": END},),
    ),
    "oom_killed": Case(
        between(0, 29, Load(cpu=0.2, memory=GIB), Load(memory=64 * GIB)),
        "oom_killed cpu_idle",
        faults=({"kind": "oom", "start": END - 5}, {"kind": "restart", "start": 15 * MINUTE}),
    ),
    "killed_within_its_limit": Case(
        Load(memory=GIB), "oom_killed", faults=({"kind": "oom", "start": MINUTE},)
    ),
    "page_cache": Case(Load(memory=MIB, cache=63 * GIB), "memory_unused"),
    "one_full_node": Case(
        lambda node, _: Load(memory=63 * GIB if node.endswith("b") else 2 * GIB, cache=GIB), nodes=2
    ),
    "cpu_wait": Case(Load(cpu=1, waits={"cpu": 0.9}), "cpu_wait", "cpu_wait"),
    "bound_to_one_core": Case(Load(cpu=1 / 16, waits={"cpu": 0.9}), "cpu_wait", "cpu_wait"),
    "io_wait": Case(replace(MEMORY_BOUND, cpu=0.25, waits={"io": 0.7}), "io_wait", "io_wait"),
    "memory_wait": Case(
        Load(cpu=0.5, memory=GIB, cache=63 * GIB, waits={"memory": 0.4}),
        "memory_wait",
        "memory_wait",
    ),
    "gpu_sm_low": Case(on_gpus(1, filled=0.06 / 0.85), "gpu_sm_low", more=ONE_GPU),
    "gpu_starved": Case(on_gpus(0.35, cpu=1), "gpu_starved", "cpu_bound", ONE_GPU | {"cpus": 1}),
    "one_gpu_of_four": Case(on_gpus(0.9, cpu=1), "gpu_unused", more=FOUR_GPUS),
    "gpu_imbalance": Case(on_gpus(0.95, 0.3, 0.3, 0.3), "gpu_imbalance", more=FOUR_GPUS),
    "idle_at_first": Case(
        between(0, 20, on_gpus(0, cpu=1), on_gpus(0.9, cpu=1)), "idle_stretch", more=ONE_GPU
    ),
    "idle_midway": Case(between(10, 19, Load(cpu=0), Load()), "idle_stretch", nodes=2),
    "idle_at_last": Case(between(20, 30, Load(cpu=0), Load()), "collapse"),
    "idle_mig": Case(on_gpus(0), "gpu_unused", more=MIG),
    "little_used_mig": Case(on_gpus(0.1), "gpu_low", more=MIG),
    "empty_mig": Case(on_gpus(1, filled=0.1), "gpu_sm_low", more=MIG),
    "gpu_app_xid": Case(on_gpus(0.9), "gpu_app_xid", more=ONE_GPU, faults=(XID,)),
    "xid_of_a_failing_gpu": Case(
        on_gpus(0.9), "gpu_xid", more=ONE_GPU, faults=(XID | {"xid": 45}, XID | {"xid": 48})
    ),
    "xid_beside_mig": Case(on_gpus(0.9), more=MIG, faults=(XID,)),
    "failing_gpu_under_mig": Case(on_gpus(0.9), "gpu_xid", more=MIG, faults=(XID | {"xid": 79},)),
    # What the counters saw before the lock says nothing of the time after it.
    "locked_top_down": Case(MEMORY_BOUND, faults=(LATE_LOCK,)),
    "locked_while_busy": Case(
        between(0, 10, on_gpus(0.2), on_gpus(1, intensity=1)), more=ONE_GPU, faults=(LATE_LOCK,)
    ),
    "locked_mig": Case(on_gpus(0.9), more=MIG, faults=(LATE_LOCK,)),
    "suspended": Case(
        Load(), faults=({"kind": "suspend", "start": 8 * MINUTE, "end": 20 * MINUTE},)
    ),
    "idle_while_the_other_node_is_not_logged": Case(
        lambda node, age: Load(cpu=0 if node.endswith("b") and 10 <= age / MINUTE < 17 else 0.95),
        faults=({"kind": "logger_down", "start": 9 * MINUTE, "end": 19 * MINUTE},),
        nodes=2,
    ),
    "brief_wait": Case(Load(cpu=0.1, waits={"io": 0.9}), more={"end": START + 2 * MINUTE}),
}
IDS = {name: str(number) for number, name in enumerate(CASES, 1)}


def write(directory, names, edit):
    jobs, faults = [], []
    for name in names:
        case = CASES[name]
        nodes = [f"n{IDS[name]}{letter}" for letter in "ab"[: case.nodes]]
        load = always(case.load) if isinstance(case.load, Load) else case.load
        jobs.append(Job(IDS[name], nodes, load=load, **{"start": START, "end": END, **case.more}))
        faults += [Fault(node=nodes[0], **fault) for fault in case.faults]
    return planted.write(directory, jobs, faults, (0, END + 2 * MINUTE), edit)


def with_traffic(_node, _now, sample):
    for prefix in "job.", "job.ended.":
        for instance, time in sample[f"{prefix}cpu.enabled"].items():
            sample[f"{prefix}uncore.memory.enabled"][instance] = time
            sample[f"{prefix}uncore.memory.total"][instance] = BYTES_A_SECOND * time / 1e9
    return sample


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    return write(tmp_path_factory.mktemp("verdict"), CASES, with_traffic)


@pytest.fixture(scope="module")
def ranked(archives):
    by_id = {one["job"]["id"]: one for one in report_json("-a", archives, "--since", 0)["jobs"]}
    return {name: by_id[number] for name, number in IDS.items()}


def outcome(result):
    codes = " ".join(finding["code"] for finding in result["findings"])
    return codes, result["bottleneck"] and result["bottleneck"]["code"]


def text(archives, name):
    return " ".join(report(IDS[name], "-a", archives).stdout.split())


@pytest.mark.parametrize("name", CASES)
def test_a_job_has_its_own_findings_and_verdict_in_the_ranking_too(archives, ranked, name):
    result = report_json(IDS[name], "-a", archives)
    assert outcome(result) == (CASES[name].findings, CASES[name].bottleneck)
    for key in "findings", "bottleneck", "totals":
        assert ranked[name][key] == result[key]


def test_the_verdict_follows_the_findings_with_the_figures_beside_it(archives, ranked):
    totals = ranked["memory_bound"]["totals"]
    shares = {name: value for name, value in totals["topdown"].items() if value is not None}
    planted_shares = MEMORY_BOUND.topdown | {"core_bound": 0.15}
    assert shares == approx({f"{name}_percent": 100 * it for name, it in planted_shares.items()})
    assert totals["clock_hertz"] == approx(planted.HERTZ)
    assert totals["vector_flops_percent"] == approx(80)
    assert totals["flops_per_byte"] == approx(16 * 0.95 * 8e9 / BYTES_A_SECOND)
    assert re.search(
        r"Findings: none Limited by memory: .* 45% .*80% vector, 2.43 FLOP/B, 1.50 IPC, 3.00 GHz"
        r".* 25% retiring, 60% back end \(45% memory, 15% core\), 10% front end",
        text(archives, "memory_bound"),
    )
    assert "Limited" not in text(archives, "healthy")


def test_a_lock_dilutes_no_share_and_leaves_no_clock(ranked):
    totals = ranked["locked_top_down"]["totals"]
    assert totals["topdown"]["memory_bound_percent"] == approx(45)
    assert totals["vector_flops_percent"] == approx(80)
    assert (totals["clock_hertz"], totals["flops_per_byte"]) == (None, None)


def test_memory_is_what_is_resident_on_the_fullest_node(archives, ranked):
    assert "Memory 1.00 MiB resident, 64.0 GiB granted, 63.0 GiB peak with page cache" in text(
        archives, "page_cache"
    )
    node = f"n{IDS['one_full_node']}b"
    assert f"Memory 63.0 GiB resident on {node}, 64.0 GiB granted" in text(
        archives, "one_full_node"
    )
    totals = ranked["one_full_node"]["totals"]
    assert (totals["memory_resident_peak_bytes"], totals["memory_peak_bytes"]) == (
        65 * GIB,
        67 * GIB,
    )
    assert totals["fullest_node"]["name"] == node


@pytest.mark.parametrize(
    ("name", "figure", "places", "wasted"),
    [
        ("oom_killed", 1, [""], (0, 0)),
        ("io_wait", 70, [""], (0.75 * 16, 0)),
        ("cpu_wait", 90, [""], (0, 0)),
        ("gpu_sm_low", 6, [" gpu0"], (0, 0.94)),
        ("gpu_starved", 35, [""], (0, 0.65)),
        ("gpu_imbalance", 100 * 65 / 95, [" gpu1", " gpu2", " gpu3"], (0, 3 * 0.65)),
        ("idle_at_first", 100 * 20 / 30, [], (0, 20 / 30)),
        ("idle_mig", 0, [" gpu0.gi2"], (0, 1)),
    ],
)
def test_a_finding_has_its_figure_places_and_waste(ranked, name, figure, places, wasted):
    finding = ranked[name]["findings"][0]
    # A GPU's own figures lack the job's first and last intervals. A stretch lacks a 64 s bin too.
    tolerance = (40 + 64) / (20 * MINUTE) if name == "idle_at_first" else MINUTE / SECONDS + 1e-3
    assert finding["figure"] == approx(figure, rel=tolerance)
    assert finding["places"] == [f"n{IDS[name]}a{place}" for place in places]
    shares = [finding[f"wasted_{kind}_seconds"] / SECONDS for kind in ("core", "gpu")]
    assert shares == approx(wasted, rel=tolerance)
    assert not finding["machine_fault"]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("io_wait", "fewer cores"),
        ("memory_wait", "fewer cores|less memory"),
        ("bound_to_one_core", "one core|fewer cores|no more threads"),
        ("killed_within_its_limit", "more memory|less memory"),
        ("idle_mig", "fewer GPUs"),
        ("little_used_mig", "MIG slice"),
        ("empty_mig", "MIG slice"),
        ("gpu_app_xid", "Report the node|of the machine"),
    ],
)
def test_no_advice_that_is_wrong_or_already_followed(archives, name, advice):
    shown = text(archives, name)
    assert "Findings * " in shown and not re.search(advice, shown)


def test_mig_jobs_on_one_board_have_their_own_figures(tmp_path):
    jobs = [
        Job(str(mig), ["a"], START, END, always(on_gpus(0, 0, 0, busy)), gpus=[3], mig=mig)
        for mig, busy in [(1, 0), (2, 0.8 / 0.85)]
    ]

    def without_load(_node, _now, sample):
        return {name: values for name, values in sample.items() if "gr_engine" not in name}

    span = 0, END + MINUTE
    whole = planted.write(tmp_path / "whole", jobs, [], span)
    for top in whole, planted.write(tmp_path / "sms", jobs, [], span, without_load):
        idle, busy = (report_json(job.id, "-a", top) for job in jobs)
        assert (outcome(idle), outcome(busy)) == (("gpu_unused", None), ("", None))
        [gpu] = busy["nodes"][0]["gpus"]
        assert (gpu["name"], gpu["sm_percent"], gpu["watts"]) == ("gpu3.gi2", approx(80), None)
        assert (busy["job"]["gpus"], busy["totals"]["gpu_sm_percent"]) == (1, approx(80))
        assert not any("shared" in caveat for caveat in busy["caveats"])
    assert re.search(r"gpu3\.gi2 +94% +80%", report(2, "-a", whole).stdout)


def test_an_xid_on_a_shared_gpu_is_said_but_blamed_on_nobody(archives):
    assert "XID error on a shared GPU" in text(archives, "xid_beside_mig")
    assert "2 XID errors, code 45, 48, on" in text(archives, "xid_of_a_failing_gpu")


def test_the_time_at_the_power_cap_has_a_column(archives):
    assert re.search(r"Capped gpu0 .* 100%$", text(archives, "gpu_compute_bound"))


def test_csv_and_saved_rankings_carry_the_verdict(archives, ranked, tmp_path):
    report("-a", archives, "--save", tmp_path)
    expected = {IDS[name]: (case.findings, case.bottleneck or "") for name, case in CASES.items()}
    for source in archives, tmp_path:
        rows = csv.DictReader(report("-a", source, "--csv").stdout.splitlines())
        assert {row["id"]: (row["findings"], row["bottleneck"]) for row in rows} == expected
        page = report("-a", source, "--since", 0, "--top", 99, "--html", "-").stdout
        assert ">cpu_bound<" in page
    assert (
        report_json(IDS["io_wait"], "-a", tmp_path)["bottleneck"] == ranked["io_wait"]["bottleneck"]
    )
    assert "Limited by waiting for I/O" in text(tmp_path, "io_wait")


def test_archives_and_rankings_of_release_0_2_report_without_what_they_lack(tmp_path):
    def as_0_2(_node, _now, sample):
        return {name: values for name, values in sample.items() if not ADDED_AFTER_0_2.match(name)}

    expected = {
        "memory_bound": "",
        "page_cache": "",
        "io_wait": "cpu_idle",
        "killed_within_its_limit": "memory_unused",
        "gpu_sm_low": "gpu_sm_low",
    }
    write(tmp_path, expected, as_0_2)
    results = [report_json(IDS[name], "-a", tmp_path) for name in expected]
    assert list(map(outcome, results)) == [(codes, None) for codes in expected.values()]
    assert "Memory 63.0 GiB peak, 64.0 GiB granted" in text(tmp_path, "page_cache")

    saved = REPO / "qa/data/report/ranking-0.2.json"
    assert "bottleneck" not in json.loads(saved.read_text())["jobs"][0]
    for result in *results, *report_json("-a", saved, "--until", MIDNIGHT * 2)["jobs"]:
        lacking = "memory_resident_peak_bytes", "oom_kills", "io_wait_percent", "topdown"
        assert [result["bottleneck"], *map(result["totals"].get, lacking)] == [None] * 5
