"""An install of each earlier release is upgraded to this one."""

import json
import os
import re
from pathlib import Path

import pytest

from harness import BIN, REPO, run
from harness.installed import (
    CONFIG,
    PMDA,
    QUICK_PACKAGES,
    STATE,
    InstallHost,
    build_packages,
    drop_ins,
)

RELEASES = [Path(clone) for clone in os.environ.get("HWPERF_TEST_RELEASES", "").split(":") if clone]
# One is edited where it lies, which in those releases is through a link, and one by replacing it.
EDITED = {
    "/etc/pcp/pmrep/hwperf.conf": "echo '# mine' >>",
    "/etc/pcp/dstat/hwperf": "sed -i '$a # mine'",
}
# Two names that hash alike, so that the id map matters.
EVENTS = '[perf.events]\ne1207 = "context-switches"\ne150 = "cpu-clock"\n'
SWAPPED = '[perf.events]\ne150 = "cpu-clock"\n'

UNSET = pytest.mark.skip(reason="set HWPERF_TEST_RELEASES=A:B, built clones of 0.1 and 0.2")


@pytest.fixture(params=RELEASES or [pytest.param(Path(), marks=UNSET)], ids=lambda path: path.name)
def earlier(request, root):
    return request.param


def programs(clone):
    builds = (clone / "target" / profile for profile in ("release", "debug"))
    return next(build for build in builds if (build / "hwperf").exists())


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


def upgrade(node, install_earlier, install_this):
    node.start_pmcd()
    node.run(install_earlier)
    node.run("; ".join(f"{edit} {place}" for place, edit in EDITED.items()))
    edits = {place: node.output(f"cat {place}") for place in EDITED}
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
        assert node.output(f"cat {place}") == edits.get(place, file.read_text().strip())
    assert node.output("find /etc/pcp /var/lib/pcp /usr/local -lname '*hwperf*' -xtype l") == ""

    remarks = node.output("cd /tmp; pmlogextract before after merged; pmlogcheck merged")
    # Reworded help is remarked on, with the old and the new text.
    assert re.sub(r'.*text changed.*|  ".*', "", remarks).strip() == ""
    samples = "pmdumplog /tmp/{} hwperf.event.e1207.value | grep -c '(hwperf.event.e1207.value)'"
    before, after, merged = (
        int(node.output(samples.format(n))) for n in ("before", "after", "merged")
    )
    assert merged == before + after and min(before, after) > 0
    reports = {
        name: json.loads(node.output(f"hwperf report --json -a /tmp/{name}"))
        for name in ("before", "after", "merged")
    }
    assert reports["merged"]["start"] == reports["before"]["start"]
    assert reports["merged"]["end"] == reports["after"]["end"]
    assert all(report["totals"]["events"]["e150"] > 0 for report in reports.values())
    return edits


def test_by_install(earlier):
    with InstallHost(earlier) as node:
        install_earlier = f"{earlier}/Install --from {programs(earlier)}"
        edits = upgrade(node, install_earlier, f"{REPO}/Install --from {BIN}")
        node.run(f"{PMDA}/Remove")
        assert {place: node.output(f"cat {place}") for place in EDITED} == edits


@pytest.mark.packages
def test_by_the_deb(earlier, tmp_path):
    options = ["--from", programs(earlier), "--out", tmp_path / "earlier", "deb"]
    run(earlier / "packaging/build", *options, env=QUICK_PACKAGES, timeout=900)
    build_packages(tmp_path / "this", "--from", BIN, "deb")
    with InstallHost(tmp_path) as node:
        before = node.traces()
        # With no input, so that a question about the edited config would fail it.
        edits = upgrade(node, f"dpkg -i {tmp_path}/earlier/*.deb", f"dpkg -i {tmp_path}/this/*.deb")
        assert node.output(f"readlink {PMDA}/pmdahwperf").startswith("/usr/lib/")
        node.run("dpkg -P hwperf")
        assert node.traces() == before | EDITED.keys()
        assert {place: node.output(f"cat {place}") for place in EDITED} == edits
