"""The agent leaves the hardware alone. Opens are seen by the kernel's inotify."""

import ctypes
import itertools
import os
import signal
import struct
from pathlib import Path

import pytest

from harness import wait_for
from harness.jetson import Board

GPU = "/sys/devices/platform/gpu.0"
DEBUGFS = "/sys/kernel/debug"
DLA1 = "/sys/bus/platform/devices/158c0000.nvdla1"
DLA1_LOAD = f"{DEBUGFS}/nvdla1/firmware/utilization_rate"
IN_OPEN = 0x20


class Opens:
    """Counts the opens of some files."""

    def __init__(self, board, paths):
        libc = ctypes.CDLL(None)
        self.fd = libc.inotify_init1(os.O_NONBLOCK)
        self.paths = {
            libc.inotify_add_watch(self.fd, bytes(board.path(p)), IN_OPEN): p for p in paths
        }
        assert len(self.paths) == len(paths) and -1 not in self.paths

    def take(self):
        try:
            events = os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return []
        return [self.paths[watch] for watch, *_ in struct.iter_unpack("iIII", events)]


def gaps(calls):
    times = [time for time, call in calls if call == "pread 0"]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.mark.parametrize(
    ("name", "suspended"),
    [
        ("agx-xavier-r35", "/sys/bus/platform/devices/15340000.vic/load"),
        ("orin-nx-r36", f"{DEBUGFS}/tegra-host1x/actmon/nvdec/module0/usage"),
    ],
)
def test_forbidden_files_are_never_opened(pmcd, name, suspended):
    board = Board(pmcd, name)
    forbidden = [
        f"{GPU}/counters_reset",
        f"{DEBUGFS}/gpu.0/status",
        f"{DEBUGFS}/nvdla0/firmware/stat_window_size",
        f"{DEBUGFS}/nvmap/iovmm/maps",
        f"{DEBUGFS}/pva0/vpu_stats",
        "/dev/nvhost-ctxsw-gpu",
        DLA1_LOAD,
        suspended,
    ]
    for path in forbidden:
        board.write(path, 1)
    opens = Opens(board, [*forbidden, f"{GPU}/load"])
    pmcd.write_config("")
    pmcd.tool("check", "-c", pmcd.config, "--sysroot", board.root)
    assert opens.take() == []
    board.start().let_pass(3.5)
    board.fetch()
    assert set(opens.take()) == {f"{GPU}/load"}, "through three searches"

    board.write(f"{DLA1}/power/runtime_status", "active")
    opened = wait_for(lambda: set(opens.take()) - {f"{GPU}/load"}, "a read of the DLA once awake")
    assert opened == {DLA1_LOAD}


def test_the_channel_table_is_left_alone_while_the_gpu_is_off(pmcd):
    board = Board(pmcd, "orin-nano-r36-boot")
    board.set_owners(7)
    opens = Opens(board, [f"{DEBUGFS}/gpu.0/fifo/sched"])
    board.start().let_pass(0.5)
    assert opens.take() == []
    board.write(f"{GPU}/gpu_powered_on", "on")
    board.wait_for_value("proc.channels", "7", 1)


@pytest.mark.parametrize("delay", [500, 1000])
def test_an_idle_gpu_and_an_active_dla_get_time_to_power_off(pmcd, delay):
    board = Board(pmcd, "orin-nx-r36")
    board.write(f"{GPU}/load", 0)
    board.write(f"{GPU}/railgate_delay", delay)
    board.write(f"{DLA1}/power/autosuspend_delay_ms", delay)
    board.write(f"{DLA1}/power/runtime_status", "active")
    files = f"{GPU}/load", f"{GPU}/counters", DLA1_LOAD
    for file in files:
        board.control(file, "calls").touch()
    board.start()
    for file in files:
        wait_for(lambda file=file: len(gaps(board.calls(file))) >= 2, "three reads")
        assert min(gaps(board.calls(file))) > 1.2 * delay / 1000
    board.wait_for_value("gpu.load", "gpu0", 0)


def test_a_busy_gpu_alone_is_sampled_between_passes(pmcd):
    board = Board(pmcd, "orin-nx-r36")
    load, rail = f"{GPU}/load", "/sys/class/hwmon/hwmon1/curr1_input"
    for file in load, rail:
        board.control(file, "calls").touch()
    board.start('interval = "60s"\nbusy_interval = "20ms"')
    wait_for(lambda: len(gaps(board.calls(load))) > 10, "samples of the load")
    assert [call for _, call in board.calls(rail)].count("pread 0") == 1


def test_a_reload_that_changes_nothing_here_reads_nothing(pmcd):
    board = Board(pmcd, "orin-nx-r36")
    board.control(f"{GPU}/load", "calls").touch()
    board.start('interval = "60s"\nbusy_interval = "60s"')
    calls, loads = board.calls(f"{GPU}/load"), pmcd.value("hwperf.config.loads")
    for count in 1, 2:
        os.kill(pmcd.agent_pid(), signal.SIGHUP)
        wait_for(lambda n=count: pmcd.value("hwperf.config.loads") >= loads + n, "the reload")
    assert board.calls(f"{GPU}/load") == calls


def test_nothing_is_spawned_or_written(pmcd):
    board = Board(pmcd, "orin-nx-r36")
    trace = pmcd.dir / "strace"
    calls = "execve,fork,vfork,clone,clone3,openat,mkdir"
    board.start(launcher=f"/usr/bin/strace -f -qq -o {trace} -e trace={calls}").let_pass(1.5)
    lines = trace.read_text().splitlines()
    sampler = next(line.split()[0] for line in lines if "gpu.0/load" in line)
    own = [line for line in lines if line.split()[0] == sampler and "resumed>" not in line]
    assert len(own) > 50
    assert [line for line in own if "O_RDONLY" not in line] == []
    assert Path(f"/proc/{sampler}/task/{sampler}/children").read_text() == ""
