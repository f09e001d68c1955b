"""The examples of docs/jetson.md, run as that page says."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from pytest import approx

from harness import REPO, compile_c, cuda, wait_for
from harness.downloads import Unavailable
from harness.jetson import Board

EXAMPLES = REPO / "examples/robot"


def robot(pmcd):
    pmcd.add_linux_agent()
    return Board(pmcd, "orin-nx-r36").start()


@contextmanager
def recording(pmcd, limit_kb):
    """Runs `record` with its own config, made a hundred times as fast."""
    config = pmcd.dir / "fast.conf"
    shipped = (EXAMPLES / "pmlogger.conf").read_text()
    config.write_text(re.sub(r"every (\d+) seconds?", r"every \g<1>0 msec", shipped))
    command = [EXAMPLES / "record", pmcd.dir / "flight", str(limit_kb), config]
    with subprocess.Popen(command, env=pmcd.env, start_new_session=True) as recorder:
        try:
            yield recorder
        finally:
            recorder.terminate()


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("orin-nx-r36", ["gpu0 57.7%", "nvdla0 63.0%", "nvdla1 0.0%"]),
        ("xavier-nx-r32", ["gpu0 2.9%"]),
    ],
)
def test_the_c_example_prints_the_loads_that_are_known(pmcd, name, lines):
    Board(pmcd, name).start()
    program = compile_c(EXAMPLES / "load.c", "-lpcp")
    assert pmcd.run(program, 2).stdout.splitlines() == lines * 2


def test_recording_stays_within_its_limit_and_spares_other_files(pmcd):
    robot(pmcd)
    flight = pmcd.dir / "flight"
    flight.mkdir()
    (flight / "0-notes.txt").write_text("mine")
    with recording(pmcd, 200):
        wait_for(lambda: list(flight.glob("hwperf-*15.0")), "fifteen archives", timeout=120)
    archives = sorted(flight.glob("*.meta"))
    assert 3 < len(archives) < 15 and archives[0].name > "hwperf-00000001.meta"
    assert sum(file.stat().st_size for file in flight.glob("hwperf-*")) <= 200 * 1024
    assert (flight / "0-notes.txt").read_text() == "mine"
    assert "Warning" not in (flight / "pmlogger.log").read_text()
    assert pmcd.run("pmlogcheck", "-w", archives[1]).stderr == ""


def test_a_power_cut_loses_only_the_last_record(pmcd):
    robot(pmcd)
    first, second = (pmcd.dir / f"flight/hwperf-0000000{number}.0" for number in (1, 2))

    def loads(archive):
        dump = pmcd.run("pmdumplog", archive, "hwperf.jetson.gpu.load", check=False)
        return dump.stdout.count("value 57.7")

    with recording(pmcd, 200_000) as recorder:
        wait_for(lambda: first.exists() and loads(first) > 30, "some records")
        os.killpg(recorder.pid, signal.SIGKILL)
    written = loads(first)
    os.truncate(first, first.stat().st_size - 10)
    assert pmcd.run("pmlogcheck", first, check=False).returncode != 0

    with recording(pmcd, 200_000):
        wait_for(lambda: second.exists() and loads(second) > 30, "recording to resume")
    assert pmcd.run("pmlogcheck", first, check=False).returncode == 0
    assert loads(first) >= written - 1
    replay = pmcd.run("pmval", "-U", first.parent, "hwperf.jetson.gpu.load").stdout
    assert replay.count("57.70") == loads(first) + loads(second), "the directory replays as one"


def test_a_flights_report_has_the_board_and_each_thread(pmcd):
    try:
        cuda.toolkit(cuda.RECORDED_RELEASE)
    except Unavailable as error:
        pytest.skip(f"needs NVIDIA's headers, from PyPI: {error}")
    robot(pmcd)
    flight, run = pmcd.dir / "flight", cuda.RecordedRun.load("cb,graph")
    archive = flight / "hwperf-00000001"
    with recording(pmcd, 200_000):
        cuda.wait_until_logged(pmcd, archive, "hwperf.jetson.gpu.enabled", "value")
        with cuda.program(pmcd) as traced:
            run.replay(traced)
            traced.finish()
        cuda.wait_until_logged(pmcd, archive, "hwperf.cuda.proc.running", "value 0", times=3)
    [node] = json.loads(pmcd.tool("report", "-a", flight, "--json").stdout)["nodes"]
    seconds = {thread["name"]: thread["kernel_seconds"] for thread in node["threads"]}
    assert {name: seconds[name] for name in run.true_seconds} == approx(run.true_seconds, rel=0.01)
    assert node["rails"] and node["zones"]
    assert all(0 < it["longest_kernel_seconds"] <= it["kernel_seconds"] for it in node["threads"])


def test_the_recorder_catches_heat_and_a_sag_and_a_healthy_flight_has_neither(pmcd):
    board, flight = robot(pmcd), pmcd.dir / "flight"
    supply = "/sys/class/hwmon/hwmon1/in1_input"
    gpu_throttle = "/sys/class/thermal/cooling_device2/cur_state"

    def report_when(is_ready):
        def ready():
            result = pmcd.tool("report", "-a", flight, "--json", check=False)
            report = result.returncode == 0 and json.loads(result.stdout)
            return report and is_ready(report["nodes"][0]) and report

        return wait_for(ready, "the records")

    with recording(pmcd, 200_000):
        healthy = report_when(lambda node: node["end"] - node["start"] > 1)
        board.write(gpu_throttle, 4)
        board.write(supply, 4100)
        report_when(
            lambda node: (
                node["board"]["throttled_seconds"] and node["board"]["supply_least_volts"] < 5
            )
        )
    (node,) = healthy["nodes"]
    assert healthy["findings"] == [] and node["board"]["throttled_seconds"] == 0
    assert [mode["name"] for mode in node["board"]["power_modes"]] == ["40W"]
    assert node["board"]["peak_watts"] == approx(16.211712)
    kib = int(re.search(r"MemTotal: +(\d+)", Path("/proc/meminfo").read_text())[1])
    assert 0 < node["host"]["memory_peak_bytes"] < node["host"]["memory_bytes"] == kib * 1024
    assert 0 < node["host"]["cpu_percent"] <= 100 and node["host"]["swap_peak_bytes"] >= 0

    found = json.loads(pmcd.tool("report", "-a", flight, "--json").stdout)["findings"]
    heat, sag = found
    assert heat["code"] == "thermal_throttled" and ": devfreq-17000000.gpu." in heat["text"]
    assert sag["code"] == "supply_sag" and "from 5.02 V to 4.10 V" in sag["text"]
