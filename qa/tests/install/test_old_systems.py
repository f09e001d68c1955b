"""The portable .deb on the oldest system that can be had, with every PCP tool that it extends."""

import json
import os
import re
from pathlib import Path

import pytest

from harness import REPO, cross, tree
from harness.downloads import ARCHITECTURE, debian_system
from harness.installed import CONFIG, PMDA, SWITCHES, InstallHost, build_packages

OTHER_ROOT = os.environ.get("HWPERF_TEST_PCP_ROOT")
METRIC = "hwperf.event.switches.value"

pytestmark = [
    pytest.mark.packages,
    pytest.mark.xdist_group("old-systems"),
    pytest.mark.skipif(
        not (OTHER_ROOT or os.environ.get("HWPERF_TEST_PCP_VERSIONS")),
        reason="set HWPERF_TEST_PCP_VERSIONS=1",
    ),
]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Debian 11, with glibc 2.31 and PCP 5.2, as a Jetson."""
    if os.geteuid() != 0:
        pytest.skip("needs root")
    files = tmp_path_factory.mktemp("files")
    build_packages(files, "--arch", ARCHITECTURE, "--from", cross.build(ARCHITECTURE))
    tree.unpack(REPO / "qa/data/jetson/orin-nx-r36.tree", files / "board")
    for real in "/sys/bus/event_source", "/sys/devices/system":
        (files / "board" / real[1:]).symlink_to(real)
    base = Path(OTHER_ROOT) if OTHER_ROOT else debian_system("bullseye", ["pcp", "procps"])
    with InstallHost(files, base=base) as machine:
        print(machine.output("pminfo --version; getconf GNU_LIBC_VERSION"))
        machine.run('echo "127.0.0.1 localhost $(hostname)" >/etc/hosts')
        machine.start_pmcd()
        machine.write(CONFIG, SWITCHES)
        output = machine.output(f"dpkg -i {files}/*.deb")
        assert "hwperf is installed" in output
        assert "rror" not in output and "arning" not in output
        machine.wait_for_values(METRIC)
        option = f"s|pmdahwperf.*|& --sysroot {files}/board|"
        machine.run(f"sed -i '{option}' /etc/pcp/pmcd/pmcd.conf; {PMDA}/Install")
        machine.wait_for_values("hwperf.jetson.gpu.load")
        yield machine


def quietly(node, command):
    """Runs a command that must print nothing on standard error."""
    done = node.run(f"({command}) 2>/tmp/errors", check=False)
    assert (node.output("cat /tmp/errors"), done.returncode) == ("", 0)
    assert not re.findall(r".*(?:Error:|Warning|Traceback).*", done.stdout)
    return done.stdout.strip()


def test_values_labels_and_the_lock(node):
    assert "value 57.7" in quietly(node, "pminfo -f hwperf.jetson.gpu.load")
    assert '"soc":"tegra234"' in quietly(node, "pminfo -fl hwperf.jetson.gpu.load")
    assert quietly(node, "hwperf lock -- pmprobe -v hwperf.lock.held") == "hwperf.lock.held 2 1 1"
    node.wait_for_values(METRIC)
    assert "jetson" in quietly(node, "hwperf status")
    assert "not found" not in quietly(node, "ldd -r /usr/lib/libhwperf_cuda.so")


def test_pcps_clients_print_no_errors(node):
    for command in (
        "pminfo -f hinv.ncpu",
        "pminfo -dftT hwperf",
        "pminfo -d hwrate",
        "pmstat -s1 -t0.1",
    ):
        assert quietly(node, command)
    assert "57.7" in quietly(node, "pmval -s3 -t1.5 hwrate.jetson.gpu.load")


def test_the_views_load(node):
    assert "57.7" in quietly(node, "pmrep -c /etc/pcp/pmrep/hwperf.conf -s3 -t1.5 :hwperf-jetson")
    assert quietly(node, "pcp dstat --hwperf-lock 1 1")
    assert "load" in quietly(node, "pcp dstat --list; pcp dstat --load 1 1")


def test_the_default_logger_and_rules_take_ours_in(node):
    quietly(node, "/usr/lib/pcp/bin/pmlogconf -c -q /tmp/logger.conf </dev/null")
    quietly(node, "pmlogger -T6 -t1 -c /tmp/logger.conf -l /tmp/logger.log /tmp/archive")
    assert "hwperf" not in node.output("grep -i 'warning\\|error' /tmp/logger.log || true")
    assert "57.7" in quietly(node, "pmval -a /tmp/archive -t1 hwrate.jetson.gpu.load")
    report = json.loads(quietly(node, "hwperf report -a /tmp/archive --json"))
    assert report["totals"]["gpu_busy_percent"] == pytest.approx(57.7, abs=0.1)
    quietly(node, "pmieconf -F -f /tmp/rules </dev/null >/dev/null; pmie -C /tmp/rules")
    assert "hwperf.lock_held =" in node.output("cat /tmp/rules")


def test_purging_leaves_nothing(node):
    node.run("dpkg -P hwperf")
    assert node.traces() == set()
    assert not node.succeeds("pminfo hwperf")
    quietly(node, "pminfo -f hinv.ncpu")
