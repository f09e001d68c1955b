"""An install of the first release is upgraded to this one."""

import os
import re
from pathlib import Path

import pytest

from harness import BIN, REPO, run
from harness.installed import CONFIG, PMDA, STATE, InstallHost, build_packages, drop_ins

FIRST = Path(os.environ.get("HWPERF_FIRST_RELEASE", ""))
# Two names that hash alike, so that the id map matters.
EVENTS = '[perf.events]\ne1207 = "context-switches"\ne150 = "cpu-clock"\n'
SWAPPED = '[perf.events]\ne150 = "cpu-clock"\n'

pytestmark = pytest.mark.skipif(
    not FIRST.name, reason="set HWPERF_FIRST_RELEASE to a clone of 0.1.0, built with --release"
)


def identifiers(node):
    """Each metric's PMID and descriptor, and each instance of the events' domain."""
    metrics = node.output("pminfo -md hwperf").split("\n\n")
    instances = re.findall(
        r'\[\d+ or ".*"\]', node.output("pminfo -f hwperf.event hwperf.lock.held")
    )
    return {*metrics, *instances}


def record(node, name):
    node.wait_for_values("hwperf.event.e1207.value")
    node.write("/tmp/logger.conf", "log mandatory on every 200 msec { hwperf }\n")
    node.run(f"pmlogger -s 3 -c /tmp/logger.conf -l /tmp/{name}.log /tmp/{name}")


def upgrade(node, install_first, install_this):
    node.start_pmcd()
    node.run(install_first)
    node.write(CONFIG, SWAPPED)
    node.wait_for_values("hwperf.event.e150.value")
    node.write(CONFIG, EVENTS)
    record(node, "before")
    node.wait_until(f"grep e1207 {STATE}/ids")
    known, inodes = identifiers(node), node.lock_inodes()
    old_agent = node.output("md5sum </proc/$(pgrep pmdahwperf)/exe")
    assert len(known) > 500

    node.run("hwperf lock -- sleep 900 & echo $! >/run/job")
    node.wait_until("pmprobe -v hwperf.lock.held | grep ' 1 1$'")
    assert "arning" not in node.output(install_this)
    assert node.output("md5sum </proc/$(pgrep pmdahwperf)/exe") != old_agent
    assert node.lock_inodes() == inodes
    assert node.output("pmprobe -v hwperf.lock.held") == "hwperf.lock.held 2 1 1"
    node.run("kill $(cat /run/job)")

    assert node.output(f"cat {CONFIG}") == EVENTS.strip()
    assert node.output("pmprobe -v hwperf.config.error") == 'hwperf.config.error 1 ""'
    record(node, "after")
    assert known - identifiers(node) == set()
    for place, file in drop_ins().items():
        assert node.output(f"cat {place}") == file.read_text().strip()
    assert node.output("find /etc/pcp /var/lib/pcp /usr/local -lname '*hwperf*' -xtype l") == ""

    remarks = node.output("cd /tmp; pmlogextract before after merged; pmlogcheck merged")
    # Reworded help is remarked on, with the old and the new text.
    assert re.sub(r'.*text changed.*|  ".*', "", remarks).strip() == ""
    samples = "pmdumplog /tmp/{} hwperf.event.e1207.value | grep -c '(hwperf.event.e1207.value)'"
    before, after, merged = (
        int(node.output(samples.format(n))) for n in ("before", "after", "merged")
    )
    assert merged == before + after and min(before, after) > 0


def test_by_install(root):
    with InstallHost(FIRST) as node:
        first = f"{FIRST}/Install --from {FIRST}/target/release"
        upgrade(node, first, f"{REPO}/Install --from {BIN}")


@pytest.mark.packages
def test_by_the_deb(root, tmp_path):
    first = ["--from", FIRST / "target/release", "--out", tmp_path / "first", "deb"]
    run(FIRST / "packaging/build", *first, timeout=900)
    build_packages(tmp_path / "this", "--from", BIN, "--release", 2, "deb")
    with InstallHost(tmp_path) as node:
        before = node.traces()
        # With no input, so that a question about the edited config would fail it.
        upgrade(node, f"dpkg -i {tmp_path}/first/*.deb", f"dpkg -i {tmp_path}/this/*.deb")
        assert node.output(f"readlink {PMDA}/pmdahwperf").startswith("/usr/lib/")
        node.run("dpkg -P hwperf")
        assert node.traces() == before
