"""GPU memory and time per process, from the driver's tables and from NVML."""

import itertools
import json
import re
import threading

import pytest

from harness import wait_for
from harness.gpu import MIB, World
from harness.jetson import Board

PERCEPTION, PLANNER = "3335 perception", "3390 planner"
THOR_STATE = "/sys/bus/pci/devices/0000:01:00.0/power/runtime_status"


@pytest.fixture
def orin(pmcd):
    return Board(pmcd, "orin-nx-r36")


@pytest.fixture
def world(pmcd):
    with World(pmcd.dir, gpus=1) as simulated:
        yield simulated


def start_thor(pmcd, world):
    return Board(pmcd, "thor-r38").start(env={"LD_LIBRARY_PATH": str(world.dir)})


def test_a_sole_owner_gets_the_busy_time_and_sharers_get_none(orin):
    orin.start().let_pass(0.3)
    shared = orin.fetch()
    assert shared["proc.busy_time"] == shared["proc.busy_estimate"] == {}
    assert shared["proc.unattributed_time"][""] == shared["gpu.busy_time"]["gpu0"] > 0

    orin.set_owners(3335)
    orin.wait_for_value("proc.channels", PLANNER, 0)
    before = orin.fetch()
    orin.let_pass(0.5)
    after = orin.fetch()

    def gain(metric, instance):
        return after[metric][instance] - before[metric][instance]

    assert gain("proc.busy_time", PERCEPTION) == pytest.approx(gain("gpu.busy_time", "gpu0"), abs=2)
    assert gain("proc.busy_time", PERCEPTION) > 250_000
    assert gain("proc.busy_time", PLANNER) == gain("proc.unattributed_time", "") == 0


def test_without_the_channel_table_memory_is_charged_no_time(pmcd):
    board = Board(pmcd, "agx-xavier-r35").start()
    board.let_pass(0.3)
    assert list(board.values("proc.memory")) == ["2300 perception"]
    assert board.values("proc.busy_time") == {}


def test_a_reused_pid_starts_from_nothing(orin):
    orin.set_owners(3335)
    orin.set_process(3335, b"perception", 1000)
    orin.start().let_pass(1)
    old = orin.fetch()
    orin.set_process(3335, b"perception", 5000)
    new = wait_for(lambda: (n := orin.fetch())["proc.start_time"][PERCEPTION] == 50_000 and n, "it")
    since = new["gpu.busy_time"]["gpu0"] - old["gpu.busy_time"]["gpu0"]
    assert new["proc.busy_time"][PERCEPTION] <= since
    assert old["proc.busy_time"][PERCEPTION] > 500_000


def test_a_process_keeps_its_time_while_the_gpu_is_gated(orin):
    orin.set_owners(3335)
    orin.start().let_pass(0.5)
    orin.write("/sys/devices/platform/gpu.0/load", 0)
    orin.write("/sys/devices/platform/gpu.0/gpu_powered_on", "off")
    orin.wait_for_value("proc.channels", PERCEPTION, None)
    assert orin.value("proc.busy_time", PERCEPTION) > 250_000


def test_any_command_stays_text(orin):
    commands = [b"Web Content", b'say "hi" \\', b"\x1b[2J\xff\xfe", b"x 1 99K\ny", b"a) S (b"]
    orin.set_owners()
    orin.set_clients(*((command, pid, pid) for pid, command in enumerate(commands, 10)))
    orin.set_process(14, commands[4], 7)
    memory = orin.start().values("proc.memory")
    assert sorted(memory.values()) == [10, 11, 12, 13, 14]
    assert (memory["10 Web Content"], memory["14 a) S (b"]) == (10, 14)
    listing = orin.pmcd.pminfo("-fl", "hwperf.jetson.proc.memory")
    assert "\x1b" not in listing
    labels = [json.loads(text) for text in re.findall(r"inst .*\] labels (.*)", listing)]
    assert [label["pid"] for label in labels] == [10, 11, 12, 13, 14]
    assert labels[0]["command"] == "Web Content"


def test_the_list_is_bounded_and_follows_the_table(orin):
    orin.set_owners(1)
    orin.set_clients(*((b"app", pid, pid) for pid in range(1, 1001)))
    memory = orin.start().values("proc.memory")
    assert sorted(memory.values()) == [1, *range(746, 1001)]
    assert orin.value("proc.omitted") == 744
    orin.set_clients((b"app", 1, 5))
    wait_for(lambda: orin.values("proc.memory") == {"1 app": 5}, "the others to go")


def test_thor_without_nvml_says_so(pmcd):
    board = Board(pmcd, "thor-r38").start()
    wait_for(lambda: "GPU load needs NVML" in board.reason(), "the reason")
    assert board.values("gpu.load") == {}


def test_thor_is_read_through_nvml(pmcd, world):
    world.set(0, utilization=80)
    world.processes(0, (4242, 300 * MIB, 60))
    board = start_thor(pmcd, world)
    board.set_process(4242, b"llm server", 9)
    board.wait_for_value("gpu.load", "gpu0", 80)
    board.wait_for_value("proc.memory", "4242 llm server", 300 * 1024)
    board.wait_for_value("proc.load", "4242 llm server", 60)
    wait_for(lambda: board.value("proc.busy_time", "4242 llm server"), "the sole user's time")
    assert board.values("proc.channels") == {}
    pmcd.wait_for_state("jetson", "ok")

    world.processes(0, (4242, 300 * MIB, 60), (4243, MIB, 20))
    wait_for(lambda: len(board.values("proc.memory")) == 2, "the second process")
    assert board.values("proc.load") == {}


def test_a_frozen_nvml_loses_only_the_load(pmcd, world):
    board = start_thor(pmcd, world)
    board.wait_for_value("gpu.load", "gpu0", 75)
    world.script({"nvml.frozen": 60000})
    board.wait_for_value("gpu.load", "gpu0", None)
    board.write("/sys/class/thermal/thermal_zone0/temp", 70000)
    board.wait_for_value("temperature", "tj-thermal", 70)
    wait_for(lambda: "NVML is not responding" in board.reason(), "the reason")


def test_thor_is_left_asleep_once_a_call_is_seen_to_wake_it(pmcd, world):
    world.set(0, utilization=0)
    world.script({"nvml.frozen": 300})
    board, done = Board(pmcd, "thor-r38"), threading.Event()

    def gain_powered_time():
        """The GPU is suspended whenever it is looked at, but is powered during every call."""
        for milliseconds in itertools.count():
            board.write(THOR_STATE.replace("status", "active_time"), milliseconds)
            if done.wait(0.02):
                return

    driver = threading.Thread(target=gain_powered_time)
    driver.start()
    try:
        board.start(env={"LD_LIBRARY_PATH": str(world.dir)})
        wait_for(lambda: board.value("gpu.enabled", "gpu0"), "the first call to end")
    finally:
        done.set()
        driver.join()
    world.script({"nvml.frozen": None})
    world.set(0, utilization=50)
    board.let_pass(1.5)
    assert board.value("gpu.load", "gpu0") == 0
    board.write(THOR_STATE, "active")
    board.wait_for_value("gpu.load", "gpu0", 50)


def test_orin_does_not_load_nvml(orin, world):
    orin.start(env={"LD_LIBRARY_PATH": str(world.dir)}).let_pass(0.3)
    assert orin.value("gpu.load", "gpu0") == 57.7
    assert world.calls() == []


def test_thor_has_no_load_while_it_changes_its_power_state(pmcd, world):
    world.set(0, utilization=0)
    world.processes(0, (4242, 300 * MIB, 0))
    board = start_thor(pmcd, world)
    board.wait_for_value("gpu.load", "gpu0", 0)
    board.write(THOR_STATE, "resuming")
    board.wait_for_value("gpu.load", "gpu0", None)
    assert list(board.values("proc.memory").values()) == [300 * 1024]
    assert pmcd.value("hwperf.source.state", "jetson") == "ok"
    world.set(0, utilization=50)
    board.write(THOR_STATE, "active")
    board.wait_for_value("gpu.load", "gpu0", 50)
