"""The day of the switch from PCP's perfevent agent, through PCP's own nightly merge."""

import re
from pathlib import Path

import pytest

from harness import BIN, REPO, sandbox
from harness.installed import PMDA, InstallHost

C_AGENT = "/var/lib/pcp/pmdas/perfevent"
CONF = "/etc/pcp/perfevent/perfevent.conf"
RULES = "/var/lib/pcp/config/pmlogrewrite/hwperf-perfevent.conf"
# The C agent gives the last CPU's event the instance 0, and hwperf the CPU's number.
EVENTS = """[perf]
perf::PAGE-FAULTS {last_cpu}
perf::CPU-CLOCK node
perf::TASK-CLOCK
perf::CPU-MIGRATIONS
[sum:derived]
perf::TASK-CLOCK
perf::CPU-MIGRATIONS
"""
DYNAMIC = "[dynamic]\nsoftware.context-switches\n"

pytestmark = pytest.mark.skipif(
    not sandbox.available() or Path(PMDA).exists() or not Path(C_AGENT, "Install").exists(),
    reason="needs root, namespaces, PCP's perfevent, and a machine without hwperf",
)


def samples(node, archive):
    """Each value with its time, metric and instance's name, so whatever its identifiers are."""
    found, time, metric = [], "", ""
    for line in node.output(f"pmdumplog {archive} perfevent").splitlines():
        time = line.split()[0] if re.match(r"\d\d:", line) else time
        metric = next(iter(re.findall(r"\((perfevent[\w.]+)\)", line)), metric)
        values = re.findall(r"(?:inst \[\d+ or (.*)\] )?value (.+)", line)
        found += [(time, metric, *value) for value in values]
    return found


@pytest.mark.parametrize(
    "known_from", ["its archive", pytest.param("the agent", marks=pytest.mark.packages)]
)
def test_every_sample_outlasts_the_nightly_merge(known_from):
    with InstallHost() as node:
        events = EVENTS.format(last_cpu=int(node.output("nproc --all")) - 1)
        is_local = known_from == "its archive"
        directory = f"/var/log/pcp/pmlogger/{node.output('hostname') if is_local else 'elsewhere'}"
        day = node.output("date -d yesterday +%Y%m%d")
        node.write("/tmp/logger.conf", "log mandatory on every 100 msec { perfevent }\n")

        def log(archive):
            node.wait_for_values("perfevent.hwcounters.perf__PAGE_FAULTS.value")
            node.run(
                f"mkdir -p {directory}; pmlogger -s 3 -c /tmp/logger.conf -l /tmp/log {archive}"
            )
            return samples(node, archive)

        node.start_pmcd()
        if not is_local:
            node.write(CONF, f"{events}{DYNAMIC}software.minor-faults\n")
            node.run(f"cd {C_AGENT}; ./Install")
            last_year = log("/tmp/last-year")
        node.write(CONF, events + DYNAMIC)
        node.run(f"cd {C_AGENT}; ./Install")
        before = log(f"{directory}/{day}.01.00")
        node.run(f"cd {C_AGENT}; ./Remove")
        if is_local:
            # The agent itself would now number the events differently.
            node.write(CONF, events.replace("[sum", "perf::CS\n[sum") + DYNAMIC)
        assert RULES in node.output(f"{REPO}/Install --from {BIN} --perfevent")
        after = log(f"{directory}/{day}.02.00")

        node.write("/tmp/control", f"$version=1.1\nLOCALHOSTNAME n n {directory} -c /dev/null\n")
        # It merges, and then fails because no pmlogger is running.
        daily = "/usr/lib/pcp/bin/pmlogger_daily -c /tmp/control -x never"
        node.run(f"chown -R pcp {directory}; {daily}", check=False)
        names = [f"{day}.{suffix}" for suffix in ("0", "index", "meta")]
        log_of_merge = node.output("cat /var/log/pcp/pmlogger/pmlogger_daily.log")
        assert node.output(f"cd {directory}; ls {day}*").split() == names, log_of_merge
        merged = f"{directory}/{day}"
        assert len(before) > 30 and sorted(samples(node, merged)) == sorted(before + after)
        # The two agents mark their values as allocated differently, which no reader heeds.
        remarks = node.output(f"pmlogcheck {merged}").splitlines()
        assert [remark for remark in remarks if "valfmt" not in remark] == []
        faults = node.output(f"pmdumplog {merged} perfevent.hwcounters.perf__PAGE_FAULTS.value")
        assert len(set(re.findall(r"inst \[.*?\]", faults))) == 1

        if not is_local:
            # An upgrade of PCP may apply the rules to archives of an earlier perfevent.conf too.
            node.run(f"/usr/lib/pcp/bin/pmlogrewrite -i -c {RULES} /tmp/last-year", check=False)
            assert any("minor_faults" in metric for _, metric, *_ in last_year)
            assert samples(node, "/tmp/last-year") == last_year
        node.run(f"{PMDA}/Remove; test ! -e {RULES}")
