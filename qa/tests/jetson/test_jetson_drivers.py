"""Devices that have no driver, have another source's, or are between two power states."""

import json
import re
import shutil
from pathlib import Path

import pytest

from harness import outside_file, tree, wait_for
from harness.gpu import World
from harness.jetson import Board, config

DEVICES = "/sys/bus/platform/devices"
GPU, DLA = f"{DEVICES}/17000000.gpu", f"{DEVICES}/15880000.nvdla0"
GPU_LINKS = "/sys/devices/platform/gpu.0", "/sys/devices/platform/bus@0/gpu.0"


@pytest.fixture
def orin(pmcd):
    return Board(pmcd, "orin-nx-r36")


def unbind(board, device, driver=None):
    """Leaves what Linux shows of any device, and gives a function that brings the rest back."""
    directory, spare = board.path(device).resolve(), board.root / device.replace("/", "_")
    for link in GPU_LINKS if device == GPU else ():
        board.path(link).unlink()
    directory.rename(spare)
    directory.mkdir()
    status = "active" if driver else "unsupported"
    for name, content in ("status", status), ("active_time", 0):
        board.write(f"{device}/power/runtime_{name}", content)
    if driver:
        board.path(f"{device}/driver").symlink_to(f"../../../bus/platform/drivers/{driver}")

    def bind():
        shutil.rmtree(directory)
        spare.rename(directory)

    return bind


def instances(board):
    return {instance for values in board.fetch().values() for instance in values}


@pytest.mark.parametrize("driver", [None, "vfio-platform"])
@pytest.mark.parametrize(("device", "name"), [(GPU, "gpu0"), (DLA, "nvdla0")])
def test_a_device_without_its_driver_is_absent_until_that_is_loaded(orin, device, name, driver):
    bind = unbind(orin, device, driver)
    served = instances(orin.start())
    assert name not in served and {"nvdla1", "cpu-thermal"} <= served
    assert orin.pmcd.value("hwperf.source.state", "jetson") == "ok", orin.reason()
    bind()
    wait_for(lambda: name in instances(orin), "the device")


def test_a_gpu_goes_when_its_driver_is_unloaded(orin):
    assert "gpu0" in instances(orin.start())
    unbind(orin, GPU)
    wait_for(lambda: "gpu0" not in instances(orin), "the GPU to go")
    orin.pmcd.wait_for_state("jetson", "ok")


def test_a_driver_that_lacks_its_load_file_is_a_fault(orin):
    unbind(orin, GPU, "gk20a")
    orin.start().pmcd.wait_for_state("jetson", "degraded")
    # The file is read far less often than there are passes, and each of them must name it.
    passes = set()

    def check_a_pass():
        assert "17000000.gpu/load: No such file" in orin.reason()
        passes.add(orin.value("energy.total_enabled"))
        return len(passes) >= 5

    wait_for(check_a_pass, "five passes")


def test_a_xavier_that_is_switched_over_to_a_plug_in_gpu(pmcd):
    case = outside_file("cases/unbound-gpu.tree") or pytest.skip("needs HWPERF_TEST_DATA")
    tree.unpack(case, root := pmcd.dir / "root")
    pmcd.start(config('[gpu]\nengine = "off"'), ["--sysroot", root])
    pmcd.wait_for_state("jetson", "ok")
    assert pmcd.values("hwperf.jetson.temperature") == {"CPU-therm": 47.5, "AO-therm": 45}
    assert not any(pmcd.fetch("hwperf.jetson.gpu").values())
    report = json.loads(pmcd.tool("check", "-c", pmcd.config, "--sysroot", root, "--json").stdout)
    assert (report["jetson"]["gpus"], report["jetson"]["missing"]) == ([], [])


@pytest.mark.parametrize(
    ("file", "state", "settled", "family", "name"),
    [
        (f"{GPU}/power/runtime_status", "resuming", "active", "gpu", "gpu0"),
        (f"{GPU}/power/runtime_status", "suspending", "active", "gpu", "gpu0"),
        (f"{GPU}/gpu_powered_on", "powering on", "on", "gpu", "gpu0"),
        (f"{DLA}/power/runtime_status", "resuming", "active", "dla", "nvdla0"),
    ],
)
def test_a_changing_power_state_is_unmeasured_time(orin, file, state, settled, family, name):
    load = orin.start().value(f"{family}.load", name)
    assert load > 0
    orin.write(file, state)
    orin.wait_for_value(f"{family}.load", name, None)
    before = orin.fetch()
    later = before["energy.total_enabled"][""] + 200_000
    wait_for(lambda: orin.value("energy.total_enabled") > later, "more passes")
    assert orin.value(f"{family}.enabled", name) == before[f"{family}.enabled"][name]
    assert orin.pmcd.value("hwperf.source.state", "jetson") == "ok"
    orin.write(file, settled)
    orin.wait_for_value(f"{family}.load", name, load)


def test_powered_time_that_the_kernel_does_not_keep_is_no_value(orin):
    orin.write(f"{GPU}/power/runtime_status", "unsupported")
    now = orin.start().fetch()
    assert (now["gpu.load"], now["gpu.powered_time"]) == ({"gpu0": 57.7}, {})


@pytest.mark.parametrize("name", ["orin-nx-r36", "agx-orin-r39", "thor-r38"])
def test_a_board_with_pcie_is_left_to_this_source_and_keeps_no_more_privilege(pmcd, root, name):
    def capabilities():
        status = Path(f"/proc/{pmcd.agent_pid()}/status").read_text()
        return re.findall(r"Cap(?:Prm|Bnd):.*", status)

    (pmcd.dir / "empty").mkdir()
    pmcd.start(config(""), ["--sysroot", pmcd.dir / "empty"])
    without_devices = capabilities()
    pmcd.halt()
    with World(pmcd.dir, gpus=1) as world:
        board = Board(pmcd, name).start(env={"LD_LIBRARY_PATH": str(world.dir)})
        vendors = board.path("/sys/bus/pci/devices").glob("*/vendor")
        assert {file.read_text() for file in vendors} == {"0x10de\n"}
        wait_for(lambda: board.values("gpu.load"), "the GPU's load")
        pmcd.wait_for_state("gpu", "absent")
        assert pmcd.values("hwperf.gpu.utilization") == {}
        assert capabilities() == without_devices
