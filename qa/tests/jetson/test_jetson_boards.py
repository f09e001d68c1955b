"""Every board's readings, through a real pmcd."""

import json
import re
from pathlib import Path

import pytest

from harness import jetson_expect, kernel, tree, wait_for
from harness.jetson import BOARDS, Board, config
from harness.pmcd import Pmcd

ORIN = "orin-nx-r36"
GPU = "/sys/devices/platform/gpu.0"


@pytest.fixture(scope="module")
def shared_orin():
    """A running board for the cases that only read."""
    with Pmcd() as pmcd:
        yield Board(pmcd, ORIN).start()


def threads(pmcd):
    names = kernel.of_threads(pmcd.agent_pid(), "Name").values()
    return [name for name in names if name.startswith("jetson")]


@pytest.mark.parametrize("name", BOARDS)
def test_every_expectation_holds_by_default(pmcd, name):
    board = Board(pmcd, name).start("")
    labels = pmcd.pminfo("-fl", "hwperf.jetson.dla.powered", "hwperf.jetson.engine.powered")
    devices = jetson_expect.devices_in(labels)
    assert jetson_expect.mismatches(board.tree, board.fetch(), devices) == []
    if name != "thor-r38":
        assert pmcd.value("hwperf.source.state", "jetson") == "ok", board.reason()


@pytest.mark.xdist_group("shared-orin")
def test_the_board_is_named_in_labels(shared_orin):
    pmcd = shared_orin.pmcd
    for metric in "gpu.load", "dla.load", "power.rail", "temperature":
        line = re.search(r"inst .* labels (.*)", pmcd.pminfo("-fl", f"hwperf.jetson.{metric}"))
        labels = json.loads(line[1])
        assert (labels["soc"], labels["l4t"]) == ("tegra234", "36.4.3")
        assert labels["model"].startswith("NVIDIA Jetson Orin NX")


@pytest.mark.xdist_group("shared-orin")
def test_instance_ids_are_the_same_on_every_board_and_release(shared_orin):
    pmcd = shared_orin.pmcd
    listing = pmcd.pminfo("-f", "hwperf.jetson")
    ids = {name: int(number) for number, name in re.findall(r'inst \[(\d+) or "(.*?)"', listing)}
    fixed = {
        "gpu0": 0,
        "nvdla1": 1,
        "oc3": 3,
        "VDD_IN": 1827187550,
        "cpu-thermal": 486775943,
        "vic": 642947520,
    }
    assert {name: ids[name] for name in fixed} == fixed


@pytest.mark.xdist_group("shared-orin")
def test_counters_are_their_gauges_summed_over_time(shared_orin):
    shared_orin.let_pass(1.5)
    now = shared_orin.fetch()
    for counter, clock, instance, rate in [
        ("gpu.busy_time", "gpu.enabled", "gpu0", 0.577),
        ("dla.busy_time", "dla.enabled", "nvdla0", 0.630417),
        ("dla.busy_time", "dla.enabled", "nvdla1", 0),
        ("engine.busy_time", "engine.enabled", "nvenc", 0.375),
        ("energy.rail", "energy.rail_enabled", "VDD_SOC", 5248.384e-6),
        ("energy.total", "energy.total_enabled", "", 16211.712e-6),
    ]:
        assert now[counter][instance] / now[clock][instance] == pytest.approx(rate, rel=1e-3)


def test_powered_time_is_not_served_as_load(pmcd):
    now = Board(pmcd, "xavier-nx-r32").start().fetch()
    assert now["dla.powered_time"] == {"nvdla0": 95_000_000, "nvdla1": 120_000}
    assert now["dla.load"] == now["dla.busy_time"] == {}


def test_the_total_is_never_a_guess(pmcd):
    board = Board(pmcd, "agx-xavier-r35")
    board.path("/sys/class/hwmon/hwmon4").unlink()
    board.start()
    assert board.value("power.total") is None
    assert "set jetson.total_rails" in board.reason()

    pmcd.write_config(config('total_rails = ["GPU", "CPU"]'))
    board.wait_for_value("power.total", "", 9120 + 2280)
    assert board.value("power.total_rails") == "GPU+CPU"


def test_without_root_it_serves_the_rest_and_says_what_is_missing(pmcd, root):
    board = Board(pmcd, "agx-xavier-r35")
    tree.restrict(board.tree, board.root)
    now = board.start(args=["-U", "nobody"]).fetch()
    assert now["gpu.load"] == {"gpu0": 64.2}
    assert now["dla.powered"] == {"nvdla0": 1, "nvdla1": 0}
    assert now["power.voltage"]["GPU"] == 19000
    assert len(now["temperature"]) == 6
    for needs_root in "dla.load", "emc.load", "power.rail", "power.total", "proc.memory":
        assert now[needs_root] == {}
    assert re.match("root is needed for DLA load, .*power rails, process memory", board.reason())


def test_counters_carry_on_after_being_switched_off_and_on(pmcd):
    board = Board(pmcd, ORIN).start()
    board.let_pass(0.5)
    before = board.value("energy.total")
    pmcd.write_config(config("enabled = false"))
    pmcd.wait_for_state("jetson", "off")
    assert not any(board.fetch().values())
    descriptors = Path(f"/proc/{pmcd.agent_pid()}/fd")
    wait_for(
        lambda: str(board.root) not in pmcd.run("ls", "-l", descriptors).stdout, "no open file"
    )
    pmcd.write_config(config(""))
    assert wait_for(lambda: board.value("energy.total"), "energy") >= before
    assert len(board.values("proc.memory")) == 2


def test_readings_go_on_under_the_lock_and_make_a_sound_archive(pmcd):
    board = Board(pmcd, ORIN).start()
    late = '"77 late"] value 1'

    def logged(check):
        return pmcd.run("pmdumplog", archive, "hwperf.jetson.proc", check=check).stdout

    with pmcd.logger("hwperf.jetson") as archive, pmcd.locked():
        board.write(f"{GPU}/load", 123)
        board.wait_for_value("gpu.load", "gpu0", 12.3)
        board.set_clients((b"late", 77, 1))
        wait_for(lambda: late in logged(check=False), "pmlogger to record the new process")
    assert pmcd.run("pmlogcheck", "-w", archive).stderr == ""
    assert late in logged(check=True)


def test_another_machine_gets_no_thread(pmcd):
    (pmcd.dir / "empty").mkdir()
    pmcd.start(config(""), ["--sysroot", pmcd.dir / "empty"])
    pmcd.wait_for_state("jetson", "absent")
    assert threads(pmcd) == []
    assert not any(pmcd.fetch("hwperf.jetson").values())


def test_check_lists_the_board(pmcd):
    board = Board(pmcd, "agx-orin-r39")
    pmcd.write_config("")
    report = pmcd.tool("check", "-c", pmcd.config, "--sysroot", board.root, "--json").stdout
    jetson = json.loads(report)["jetson"]
    assert jetson["engines"] == ["pva0", "nvjpg", "nvjpg1"]
    assert jetson["total_rails"] == "VDD_GPU_SOC+VDD_CPU_CV+VIN_SYS_5V0"
    assert jetson["missing"] == []


def test_check_has_a_heading_of_its_own(pmcd):
    board = Board(pmcd, ORIN)
    (pmcd.dir / "empty").mkdir()

    def section(root, settings):
        pmcd.write_config(config(settings))
        report = pmcd.tool("check", "-c", pmcd.config, "--sysroot", root).stdout
        return re.search(r"^jetson: .*(\n  .*)*", report, re.MULTILINE)[0].splitlines()

    assert section(pmcd.dir / "empty", "") == ["jetson: this machine is not a Jetson"]
    assert section(board.root, "enabled = false") == ["jetson: jetson.enabled is false"]
    found = section(board.root, 'total_rails = ["NONE"]')
    assert found[0] == "jetson: found" and "  gpus: gpu0" in found
    assert found[-1].startswith("  skipped: jetson.total_rails names")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('interval = "0s"', "must be from 20ms to 1m"),
        ('total_rails = ["A", "A"]', "counted twice"),
        ("context_trac = true", "context_trace"),
    ],
)
def test_bad_settings_are_refused_with_line_and_cause(pmcd, line, cause):
    pmcd.write_config(f"[jetson]\n{line}\n")
    done = pmcd.tool("check", "-c", pmcd.config, check=False)
    assert done.returncode != 0
    assert f"{pmcd.config}:2" in done.stderr and cause in done.stderr


def test_throttled_time_is_unknown_unless_the_cooling_devices_tell(pmcd):
    board = Board(pmcd, ORIN).start()
    cpu, gpu = (f"/sys/class/thermal/cooling_device{number}/cur_state" for number in (0, 2))
    board.let_pass(0.2)
    assert board.value("throttle.time") == 0 < board.value("throttle.enabled")
    board.write(cpu, "junk")
    board.wait_for_value("throttle.time", "", None)
    board.write(gpu, 3)
    board.wait_for_value("throttle.state", "devfreq-17000000.gpu", 3)
    before = board.fetch()
    board.let_pass(0.2)
    after = board.fetch()
    throttled, enabled = (
        after[n][""] - before[n][""] for n in ("throttle.time", "throttle.enabled")
    )
    assert throttled == pytest.approx(enabled, abs=2) and enabled > 0
