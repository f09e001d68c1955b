"""Files that come late, fail, move or hang."""

import errno
import os
import shutil

import pytest

from harness import kernel, wait_for
from harness.jetson import Board

GPU = "/sys/devices/platform/gpu.0"
CURRENT = "/sys/class/hwmon/hwmon1/curr1_input"
LOST_WITH_CURRENT = {
    *((metric, "VDD_IN") for metric in ("power.rail", "power.current", "energy.rail")),
    *((metric, "") for metric in ("power.total", "energy.total")),
}


@pytest.fixture
def orin(pmcd):
    return Board(pmcd, "orin-nx-r36")


def served(board):
    return {(metric, instance) for metric, values in board.fetch().items() for instance in values}


def wait_for_loss(board, whole, lost):
    try:
        wait_for(lambda: served(board) == whole - lost, "the loss of just these")
    except TimeoutError:
        assert whole - served(board) == lost
        raise


def test_nodes_that_appear_late_are_found(pmcd):
    board = Board(pmcd, "orin-nano-r36-boot").start()
    assert board.value("gpu.frequency", "gpu0") is None
    board.write(f"{GPU}/devfreq/17000000.gpu/cur_freq", 624_750_000)
    board.write(f"{GPU}/gpu_powered_on", "on")
    board.write(f"{GPU}/load", 400)
    board.write("/sys/bus/platform/devices/15880000.nvdla0/power/runtime_status", "active")
    board.write("/sys/kernel/debug/nvdla0/firmware/utilization_rate", "12.5000")
    board.write("/sys/class/thermal/thermal_zone9/type", "camera thermal")
    board.write("/sys/class/thermal/thermal_zone9/temp", 30500)
    board.wait_for_value("gpu.frequency", "gpu0", 624_750_000)
    board.wait_for_value("gpu.load", "gpu0", 40)
    board.wait_for_value("dla.load", "nvdla0", 12.5)
    board.wait_for_value("temperature", "camera_thermal", 30.5)


def test_a_gpu_driver_that_loads_late_is_found(orin):
    links = [
        "devices/platform/gpu.0",
        "devices/platform/bus@0/gpu.0",
        "bus/platform/devices/17000000.gpu",
    ]
    for link in links:
        orin.path(f"/sys/{link}").unlink()
    assert orin.start().values("gpu.load") == {}
    orin.path(GPU).symlink_to("bus@0/17000000.gpu")
    orin.wait_for_value("gpu.load", "gpu0", 57.7)


def break_by_error(board):
    board.control(CURRENT, "errno").write_text(str(errno.EIO))
    return board.control(CURRENT, "errno").unlink, "Input/output error"


def break_by_hanging(board):
    board.control(CURRENT, "hang").touch()
    return board.control(CURRENT, "hang").unlink, "the read hangs"


def break_by_garbage(board):
    board.write(CURRENT, b"12 monkeys\xff")
    return lambda: board.write(CURRENT, 3232), "unexpected content"


def break_by_fifo(board):
    os.mkfifo(board.root / "fifo")
    (board.root / "fifo").replace(board.path(CURRENT))
    return lambda: board.write(CURRENT, 3232), "not a regular file"


def break_by_moving(board):
    board.path(CURRENT).rename(board.root / "moved")
    return lambda: (board.root / "moved").rename(board.path(CURRENT)), "No such file"


@pytest.mark.parametrize(
    "damage", [break_by_error, break_by_hanging, break_by_garbage, break_by_fifo, break_by_moving]
)
def test_a_bad_file_loses_only_its_own_metrics_until_it_is_repaired(orin, damage):
    whole = served(orin.start())
    energy = orin.value("energy.total")
    repair, cause = damage(orin)
    wait_for_loss(orin, whole, LOST_WITH_CURRENT)
    wait_for(lambda: "curr1_input" in (r := orin.reason()) and cause in r, "the cause to be named")

    covered = orin.value("energy.total_enabled")
    orin.write(f"{GPU}/load", 999)
    orin.wait_for_value("gpu.load", "gpu0", 99.9)
    orin.let_pass(0.3)
    assert orin.value("energy.total_enabled") == covered

    repair()
    wait_for_loss(orin, whole, set())
    assert orin.value("energy.total") >= energy
    orin.pmcd.wait_for_state("jetson", "ok")


def test_files_that_hang_from_the_start_cost_one_thread_each(orin):
    zone = "/sys/class/thermal/thermal_zone{}/{}".format
    hanging = [f"{GPU}/load", zone(0, "temp"), zone(1, "type"), CURRENT]
    for path in hanging:
        orin.control(path, "hang").touch()
    orin.start()
    pid = orin.pmcd.agent_pid()

    def samplers():
        return sum("jetson" in name for name in kernel.of_threads(pid, "Name").values())

    wait_for(lambda: orin.value("dla.enabled", "nvdla0") > 3e6, "three searches")
    now = orin.fetch()
    assert now["gpu.load"] == {} and now["gpu.frequency"] == {"gpu0": 918_000_000}
    assert len(now["temperature"]) == 7 and len(now["power.rail"]) == 2
    wait_for(lambda: samplers() == 2 + len(hanging), "no more threads than hanging files")

    for path in hanging:
        orin.control(path, "hang").unlink()
    wait_for(lambda: len(orin.values("temperature")) == 9 and samplers() == 2, "recovery")


def test_files_that_are_always_slow_are_tried_ever_less_often_and_stop_no_others(orin):
    """The zone's name is read by each search, with which every new sampler begins."""
    slow = CURRENT, "/sys/class/thermal/thermal_zone1/type"
    for path in slow:
        orin.control(path, "slow").touch()
        orin.control(path, "calls").touch()
    orin.start()

    def reads():
        return [time for time, call in orin.calls(CURRENT) if call == "pread 0"]

    wait_for(lambda: len(reads()) >= 3, "two more tries")
    first, second, third = reads()[:3]
    assert second - first > 1 and third - second > 2
    orin.write(f"{GPU}/load", 999)
    orin.wait_for_value("gpu.load", "gpu0", 99.9)
    assert orin.value("power.current", "VDD_IN") is None
    assert "curr1_input: the read hangs" in orin.reason()


def test_a_sensor_that_is_off_is_not_retried_and_is_no_fault(orin):
    off, on = (f"/sys/class/thermal/thermal_zone{zone}/temp" for zone in (1, 2))
    orin.control(off, "errno").write_text(str(errno.EAGAIN))
    for path in off, on:
        orin.control(path, "calls").touch()
    orin.start().let_pass(0.5)
    assert orin.value("temperature", "gpu-thermal") is None
    assert orin.pmcd.value("hwperf.source.state", "jetson") == "ok"
    assert len(orin.calls(off)) <= len(orin.calls(on)) + 1


def test_a_renumbered_monitor_keeps_its_rails_and_counters(orin):
    orin.start().let_pass(0.3)
    before = orin.value("energy.rail", "VDD_IN")
    old = orin.path("/sys/class/hwmon/hwmon1")
    shutil.copytree(old, orin.root / "hwmon", symlinks=True)
    (orin.root / "hwmon/curr1_input").write_text("1000\n")
    old.unlink()
    (orin.root / "hwmon").rename(old.with_name("hwmon12"))
    orin.wait_for_value("power.total", "", 5016)
    assert orin.value("energy.rail", "VDD_IN") >= before > 0


def test_a_file_that_cannot_be_rewound_is_opened_again(orin):
    activity = "/sys/kernel/debug/cactmon/mc_all"
    orin.control(activity, "oneshot").touch()
    assert orin.start().value("emc.load") == 22
    orin.path(activity).write_text("1599500\n")
    orin.wait_for_value("emc.load", "", 50)


def test_impossible_readings_are_no_value(orin):
    orin.write(f"{GPU}/load", 1001)
    orin.write("/sys/kernel/debug/nvdla0/firmware/utilization_rate", "nan")
    orin.write("/sys/kernel/debug/bpmp/debug/clk/emc/rate", 0)
    now = orin.start().fetch()
    assert now["gpu.load"] == now["gpu.busy_time"] == now["emc.load"] == {}
    assert now["dla.load"] == {"nvdla1": 0}
