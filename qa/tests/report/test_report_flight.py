"""A robot's flight, from planted archives."""

import re

import pytest
from pytest import approx

from harness import flights, run
from harness.flights import Second, troubled
from harness.planted import DAY, GIB, HOUR, MIDNIGHT
from harness.reports import report, report_json

# What release 0.2 did not log.
NEW = "jetson.throttle", "kernel", "mem", "swap", "boot", "pid", "uptime", "cuda.thread.longest"


def findings(*args):
    return {finding["code"]: finding for finding in report_json(*args)["findings"]}


def text(*args):
    return " ".join(report(*args).stdout.split())


def test_heat_and_a_sag_are_found_with_their_figures(tmp_path):
    flights.write(tmp_path / "flight", 66, troubled)
    found = findings("-a", tmp_path)
    assert list(found) == ["thermal_throttled", "supply_sag"]
    assert all(one["machine_fault"] and one["places"] == ["robot"] for one in found.values())
    assert found["thermal_throttled"]["text"] == (
        "Slowed by heat for 30s, 45% of the time (threshold 0%), first at 00:00:21: "
        "devfreq-17000000.gpu. gpu-thermal reached 101 C."
    )
    assert found["supply_sag"]["text"] == (
        "The supply, VDD_IN, sagged by 32% (threshold 10%): from 12.0 V to 8.20 V at 00:00:41, "
        "for 3.00s."
    )
    (config := tmp_path / "c.toml").write_text("[report]\nthermal_throttled = 50\nsupply_sag = 35")
    assert findings("-a", tmp_path, "-c", config) == {}


def test_the_board_the_host_and_the_longest_kernel_are_shown(tmp_path):
    flights.write(tmp_path / "flight", 66, troubled)
    (node,) = report_json("-a", tmp_path)["nodes"]
    assert node["board"] == {
        "model": "NVIDIA Jetson Orin NX",
        "power_modes": [
            {"name": "25W", "since": MIDNIGHT},
            {"name": "15W", "since": MIDNIGHT + 50},
        ],
        "peak_watts": approx(30),
        "supply_rail": "VDD_IN",
        "supply_least_volts": approx(8.2),
        "supply_most_volts": approx(12),
        "throttled_seconds": approx(30),
    }
    assert node["host"] == approx(
        {
            "cpu_percent": 40,
            "busiest_cpu_percent": 90,
            "memory_peak_bytes": 15 * GIB,
            "memory_bytes": 16 * GIB,
            "swap_peak_bytes": GIB,
        }
    )
    assert node["threads"][0]["longest_kernel_seconds"] == approx(0.4)
    shown = text("-a", tmp_path)
    for words in (
        "Orin NX",
        "CPU 40% busy",
        "15.0 GiB peak",
        "30.0 W peak, mode 25W, 15W from 00:00:50",
        "8.20 V least",
        "400ms",
    ):
        assert words in shown


@pytest.mark.parametrize(
    "story",
    [
        lambda age: Second(),
        lambda age: Second(volts=16.8 - 3.6 * age / 600 - 0.5 * (age % 7 == 0), celsius=90),
        lambda age: Second(volts=19 if 100 < age < 110 else 14.8),
    ],
    ids=["steady", "a battery runs down under a changing load", "a charger is plugged in briefly"],
)
def test_a_healthy_flight_has_no_finding(tmp_path, story):
    flights.write(tmp_path / "flight", 600, story)
    assert findings("-a", tmp_path) == {}
    assert "Throttled never" in text("-a", tmp_path)


def test_a_supply_that_fails_in_the_last_second_is_found(tmp_path):
    flights.write(tmp_path / "flight", 66, lambda age: Second(volts=7 if age == 66 else 12))
    said = findings("-a", tmp_path)["supply_sag"]["text"]
    assert said.endswith("to 7.00 V at 00:01:06, and had not recovered when the records end.")


def test_a_flight_of_release_0_2_is_reported_without_what_it_lacks(tmp_path):
    flights.write(tmp_path / "flight", 66, troubled, without=NEW)
    assert list(findings("-a", tmp_path)) == ["supply_sag"]
    (node,) = report_json("-a", tmp_path)["nodes"]
    assert node["host"] is None and node["board"]["throttled_seconds"] is None
    assert node["threads"][0]["longest_kernel_seconds"] is None
    assert "Throttled" not in text("-a", tmp_path)


@pytest.mark.parametrize(
    ("later", "options"),
    [(3 * DAY, {"without": NEW}), (3 * DAY, {"boot": "one"}), (90, {}), (0, {}), (-DAY, {})],
    ids=["as of 0.2", "of one boot", "after a reboot", "with no clock", "with a clock set back"],
)
def test_recordings_are_listed_and_the_last_is_reported(tmp_path, later, options):
    flights.write(tmp_path / "hwperf-00000001", 66, troubled, **options)
    flights.write(tmp_path / "hwperf-00000002", 120, start=MIDNIGHT + later, **options)
    last = report_json("-a", tmp_path)
    assert [
        (one["start"] - MIDNIGHT, one["end"] - one["start"], "supply_sag" in one["codes"])
        for one in last["recordings"]
    ] == [(0, 66, True), (later, 120, False)]
    assert [one["reported"] for one in last["recordings"]] == [False, True]
    assert last["findings"] == [] and last["node_names"] == ["robot"]
    assert last["totals"]["coverage_percent"] == approx(100)
    assert last["totals"]["board_energy_joules"] == approx(15 * 120)
    assert re.search(
        r"Recording 2 of 2;.* 1 2026-03-02 00:00:00 1m06s .*> 2 ", text("-a", tmp_path)
    )
    assert "supply_sag" in findings("-a", tmp_path, "--recording", 1)
    both = report_json("-a", tmp_path, "--recording", "all")
    assert both["recordings"] == [] and both["totals"]["board_energy_joules"] >= 15 * 180


def test_the_reboot_before_a_recording_is_no_restart_within_it(tmp_path):
    flights.write(tmp_path / "hwperf-00000001", 30, slow_groups_from=1)
    flights.write(tmp_path / "hwperf-00000002", 30, start=MIDNIGHT + 60, slow_groups_from=1)
    assert "restarted" not in text("-a", tmp_path)
    assert "The agent restarted" in text("-a", tmp_path, "--recording", "all")


def test_a_change_of_archives_or_a_copy_begins_no_recording(tmp_path):
    whole = flights.write(tmp_path / "whole", 120, troubled)
    parts = tmp_path / "parts"
    parts.mkdir()
    run("pmlogextract", "-T", "+59.5", whole, parts / "hwperf-00000001")
    run("pmlogextract", "-S", "+60", whole, parts / "hwperf-00000002")
    expected = report_json("-a", whole)
    for archives in parts, tmp_path:
        result = report_json("-a", archives)
        assert result["recordings"] == [] and result["findings"] == expected["findings"]
        assert result["nodes"][0]["host"] == approx(expected["nodes"][0]["host"])


def test_flights_stay_apart_in_a_merged_archive_beside_its_originals(tmp_path):
    first = flights.write(tmp_path / "first", 66, troubled)
    second = flights.write(tmp_path / "second", 30, start=MIDNIGHT + 90)
    run("pmlogextract", first, second, tmp_path / "merged")
    for archives in tmp_path / "merged", tmp_path:
        listed = report_json("-a", archives)["recordings"]
        spans = [(one["start"] - MIDNIGHT, one["end"] - MIDNIGHT) for one in listed]
        assert spans == [(0, 66), (90, 120)]


def test_a_period_chooses_among_recordings_and_a_wrong_number_is_named(tmp_path):
    flights.write(tmp_path / "first", 66, troubled)
    flights.write(tmp_path / "second", 66, start=MIDNIGHT + DAY)
    assert "supply_sag" in findings("-a", tmp_path, "--since", 0, "--until", MIDNIGHT + HOUR)
    assert text("-a", tmp_path, "--since", MIDNIGHT + HOUR).startswith("What robot did")
    for wrong, said in (3, "no recording 3: the archives have 2"), (0, "a number from 1, or all"):
        result = report("-a", tmp_path, "--recording", wrong, check=False)
        assert result.returncode != 0 and said in result.stderr
