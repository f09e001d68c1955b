"""A board under the arm64 package's agent, and the reader on a real sysfs and debugfs."""

import pytest

from harness import cross, jetson_expect, run, tree, vm
from harness.installed import build_packages
from harness.jetson import TREES
from harness.pmcd import parse_value

# The cases share one boot of the emulator.
pytestmark = [pytest.mark.vm, pytest.mark.xdist_group("jetson-guest")]

BOARD = TREES / "orin-nx-r36.tree"
SCRIPT = """
    start_agent --sysroot /board <<< '[perf]'
    wait_for value_is hwperf.source.state jetson ok
    values hwperf.jetson | while read -r line; do report value "$line"; done
    pminfo -fl hwperf.jetson.dla.powered hwperf.jetson.engine.powered

    # Like the drivers' own, this debugfs file holds one number and refuses pread.
    mountpoint -q /sys/kernel/debug || mount -t debugfs debugfs /sys/kernel/debug
    mkdir /board/real
    mount --rbind /sys /board/real
    ln -sf /real/kernel/debug/fault_around_bytes /board/sys/kernel/debug/bpmp/debug/clk/emc/rate
    ln -sf /real/class/net/lo/mtu /board/sys/devices/platform/gpu.0/devfreq_dev/cur_freq
    for number in 8192 16384; do
        echo "$number" | tee /sys/kernel/debug/fault_around_bytes >/sys/class/net/lo/mtu
        wait_for value_is hwperf.jetson.emc.frequency - "$number"
        wait_for value_is hwperf.jetson.gpu.frequency gpu0 "$number"
        report followed "$number"
    done
"""


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    root = tmp_path_factory.mktemp("board")
    tree.unpack(BOARD, root)
    package = tmp_path_factory.mktemp("package")
    build_packages(package, "--arch", "arm64", "--from", cross.build())
    deb = next(package.glob("*_arm64.deb"))
    assert "libc6 (>= 2.31)" in run("dpkg-deb", "--field", deb, "Depends").stdout
    run("dpkg-deb", "--extract", deb, package)
    agent = package / "usr/lib/pcp/pmdas/hwperf/pmdahwperf"
    return vm.run(SCRIPT, files={"/board": root, "/usr/local/bin/pmdahwperf": agent})


def test_every_expectation_holds_on_aarch64(guest):
    served = {}
    for line in guest.all("value"):
        metric, instance, value = line.removeprefix("hwperf.jetson.").split(" ", 2)
        if metric.startswith("proc."):
            value = value.split()[-1]
        is_text = metric.startswith("board.") or metric.endswith((".name", ".total_rails"))
        served.setdefault(metric, {})[instance.strip("-")] = (
            value if is_text else parse_value(value)
        )
    assert jetson_expect.mismatches(BOARD, served, jetson_expect.devices_in(guest.stdout)) == []


def test_real_sysfs_and_debugfs_files_are_read_afresh(guest):
    assert guest.all("followed") == ["8192", "16384"]
