"""The README's commands, as written, on a machine with PCP's stock pmlogger and a job 4711."""

import os
import re
from pathlib import Path

import pytest

from harness import BIN, REPO, cgroups, manual, sandbox
from harness.installed import CONFIG, PMDA, InstallHost

# What each command must print. Those of `hwperf sample` go on until they are stopped.
EXPECTED = {
    "hwperf status": r"(?m)^perf +ok",
    "hwperf report 4711": r"Job 4711 of nobody",
    "hwperf report --since 7d -a /var/log/pcp/pmlogger": r"4711 +nobody",
    "hwperf sample --job 4711": r"4711",
    "hwperf lock -- perf stat ./a.out": r"Performance counter stats for './a.out'",
    "hwperf trace -- ./robot": r"the program ran",
    "hwperf sample cuda.thread": r"(?i)no value|nothing|lock free",
    "sudo hwperf verify": r"\d+ passed",
}
# The tests that run these.
ELSEWHERE = {
    "./try": "test_try.py",
    "sudo ./Install": "test_install_builds_a_clean_clone_as_its_owner",
    "qa/check": "all",
}


def commands():
    text = (REPO / "README.md").read_text()
    cells = re.findall(r"(?m)^\| [^|]*\? \|(.*)\|$", text)
    lines = "".join(manual.blocks("README.md", "sh")).splitlines()
    in_table = [command for cell in cells for command in re.findall(r"`([^`]+)`", cell)]
    return {*in_table, *(line.partition(" #")[0].strip() for line in lines)} - {""}


def test_each_command_of_the_readme_has_a_test():
    assert commands() == EXPECTED.keys() | ELSEWHERE.keys()


@pytest.mark.packages
@pytest.mark.skipif(
    not sandbox.available() or Path(PMDA).exists() or not cgroups.cpuset_hierarchy(),
    reason="needs root, namespaces, cpusets, and a machine on which hwperf is not installed",
)
def test_the_readmes_commands():
    with cgroups.Batch() as batch, InstallHost() as node:
        node.write(CONFIG, batch.config())
        node.write("/tmp/robot", "#!/bin/sh\necho the program ran\n")
        # The tests are root already, and a user's commands are run as nobody.
        node.write("/usr/local/bin/sudo", '#!/bin/sh\nexec "$@"\n')
        node.run("cp /tmp/robot /tmp/a.out; chmod +x /tmp/{robot,a.out} /usr/local/bin/sudo")
        node.run(f"{REPO}/Install --from {BIN}")
        batch.add("job_4711", min(os.sched_getaffinity(0)))
        enter = "".join(f"echo $$ >{top}/job_4711/cgroup.procs; " for top in batch.tops)
        node.run(f"bash -c '{enter} exec setpriv --reuid 65534 sleep 600' &")
        node.wait_for_values("hwperf.job.user")
        node.run("/etc/init.d/pmlogger restart")
        node.wait_until("hwperf report --since 7d | grep nobody")
        for command in sorted(commands() - ELSEWHERE.keys()):
            user = "" if command.startswith("sudo") else "setpriv --reuid 65534 "
            if command.startswith("hwperf sample"):
                node.run(f"cd /tmp; {user}{command} >/run/sample 2>&1 & echo $! >/run/sample.pid")
                node.wait_until(f"grep -P '{EXPECTED[command]}' /run/sample")
                node.run("kill $(cat /run/sample.pid) || true")
            else:
                assert re.search(EXPECTED[command], node.output(f"cd /tmp; {user}{command}"))
