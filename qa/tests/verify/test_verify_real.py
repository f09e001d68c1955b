"""`hwperf verify` on real kernels: this machine's, and that of the emulated Arm machine."""

import os
import subprocess

import pytest

from harness import NOBODY, TOOL, run, vm, wait_for
from harness.verify import BUSY, checks_of, judged, verify

SOFTWARE = ("page_faults", "cpu_time", "hand_over")


def results(checks):
    return {name: check["result"] for name, check in checks.items()}


@pytest.mark.serial
def test_this_machine_passes_and_what_it_lacks_has_a_reason(root, pmcd):
    def attempt():
        """Some hardware checks need a CPU for longer than a busy machine ever leaves one alone."""
        checks = verify(pmcd)
        return not any(BUSY in checks[name].get("reason", "") for name in SOFTWARE) and checks

    checks = wait_for(attempt, "a quiet moment", timeout=180)
    assert "fail" not in results(checks).values(), checks
    assert all(checks[name]["result"] == "pass" for name in SOFTWARE), checks
    assert all(check["reason"] for check in checks.values() if check["result"] == "skipped")
    faults = checks["page_faults"]
    assert faults["measured"] == faults["expected"] > 0 < faults["tolerance_percent"]


def test_the_table_has_each_figure(root, pmcd):
    lines = run(TOOL, "verify", "--only", "page_faults", env=pmcd.env).stdout.splitlines()
    assert lines[0].split() == ["check", "result", "expected", "measured", "unit", "tolerance"]
    assert lines[1].split() == ["page_faults", "pass", "400", "400", "faults", "5%"] or (
        BUSY in lines[1]
    )


def test_it_borrows_the_counters_from_a_running_agent_and_gives_them_back(root, pmcd):
    pmcd.start('[perf]\npresets = []\n[perf.events]\nclock = "cpu-clock"')
    pid = pmcd.agent_pid()
    assert results(judged(pmcd, "--only", "hand_over")) == {"hand_over": "pass"}
    assert pmcd.value("hwperf.lock.count", "cpu") >= 1
    wait_for(lambda: pmcd.values("hwperf.event.clock.value"), "the agent to count again")
    assert pmcd.agent_pid() == pid


def test_it_counts_nothing_while_a_user_holds_the_lock(root, pmcd):
    pmcd.start("")

    def reason():
        return verify(pmcd, "--only", "page_faults")["page_faults"].get("reason", "")

    with pmcd.locked("cpu"):
        wait_for(lambda: "holds the lock" in reason(), "the holder to be seen")


@pytest.mark.serial
def test_a_cpu_that_is_never_left_alone_is_not_judged(root, pmcd):
    """A real-time thread takes it for a fifth of each half millisecond."""
    cpu = min(os.sched_getaffinity(0))
    rival = (
        "import os, time\n"
        "os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))\n"
        "print(flush=True)\n"
        "while True:\n"
        "    time.sleep(0.0002)\n"
        "    until = time.monotonic() + 0.0001\n"
        "    while time.monotonic() < until: pass"
    )
    command = ["taskset", "-c", str(cpu), "/usr/bin/python3", "-c", rival]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            if not process.stdout.readline():
                pytest.skip("needs real-time scheduling")
            checks = verify(pmcd, "--only", "cpu_time", "--cpu", cpu)
        finally:
            process.kill()
    assert BUSY in checks["cpu_time"]["reason"]


def test_a_user_who_may_not_count_is_told_why(root, pmcd):
    with open("/proc/sys/kernel/perf_event_paranoid") as setting:
        if int(setting.read()) < 1:
            pytest.skip("any user may count here")
    with open(TOOL) as program:
        command = [f"/proc/self/fd/{program.fileno()}", "verify", "--json", "--only=page_faults"]
        done = subprocess.run(
            [*command, "-c", "/dev/null"],
            user=NOBODY,
            env={"PCP_PMDAS_DIR": "/nonexistent"},
            pass_fds=[program.fileno()],
            capture_output=True,
            text=True,
            check=False,
        )
    assert "permission denied" in checks_of(done.stdout, done.returncode)["page_faults"]["reason"]


def test_a_cpu_that_is_not_there_is_an_error(pmcd):
    done = run(TOOL, "verify", "--cpu", "1000", env=pmcd.env, check=False)
    assert done.returncode == 1 and "CPU 1000" in done.stderr


@pytest.mark.vm
@pytest.mark.parametrize("metered", [False, True])
def test_the_emulated_arm_pmu_passes(metered):
    """Only with -icount does the emulator count instructions, and take a cycle for each."""
    script = """
        start_agent <<<''
        status=0
        hwperf verify --json >/tmp/checks || status=$?
        report status "$status"
        report checks "$(jq -c . /tmp/checks)"
        wait_for has_values hwperf.cpu.cycles
    """
    guest = vm.run(script, cpus=1, qemu_args=["-icount", "shift=0,sleep=off"] if metered else [])
    checks = checks_of(guest["checks"], int(guest["status"]))
    assert "fail" not in results(checks).values(), checks
    if metered:
        passed = {name for name, result in results(checks).items() if result == "pass"}
        assert passed == {*SOFTWARE, "instructions", "cycles"}, checks
