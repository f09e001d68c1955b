"""Jobs under cgroup v2, charged with the cycles of the emulated Arm machine's PMU."""

import pytest

from harness import vm

pytestmark = pytest.mark.vm

SCRIPT = r"""
scope=/sys/fs/cgroup/system.slice/slurmstepd.scope
has_value() { [ -n "$(value "$1" "$2")" ]; }
# job NAME CPU: with a process of a user, which spins for as long as /tmp/NAME exists.
job() {
    mkdir -p "$scope/$1/step_0/user"
    echo "$2" >"$scope/$1/cpuset.cpus"
    mkfifo -m 666 "/tmp/$1.go"
    (
        echo "$BASHPID" >"$scope/$1/step_0/user/cgroup.procs"
        as_user bash -c "while read -r </tmp/$1.go; do while [ -e /tmp/$1 ]; do :; done; done"
    ) &
    disown
    wait_for has_value hwperf.job.cpu.cycles "$1"
    wait_for value_is hwperf.job.user "$1" user
}
spin() { touch "/tmp/$1"; echo >"/tmp/$1.go"; sleep 2; rm "/tmp/$1"; }
snapshot() { values hwperf.{,job.}cpu.{cycles,enabled} | sed "s/^/@$1 /"; }
stage() { snapshot "$1_before"; spin job_1; snapshot "$1_after"; }
# Whether the stage in this file gave job_1 more cycles than its CPU.
has_excess() {
    awk '$2 ~ /cycles$/ { grown[$3] += ($1 ~ /after$/ ? $4 : -$4) }
        END { exit !(grown["job_1"] > grown["cpu0"]) }' "$1"
}

start_agent <<<''
mkdir -p "$scope"
for directory in /sys/fs/cgroup "${scope%/*}" "$scope"; do
    echo +cpuset >"$directory/cgroup.subtree_control"
done
job job_1 0
job job_2 1
sleep 2
stage by_cpuset

printf '[jobs]\nexact = true\n' >"$CONFIG"
wait_for value_is hwperf.job.cpu.exact job_2 1
echo 0 >"$scope/job_2/cpuset.cpus"
wait_for value_is hwperf.job.cpu.shared job_2 1
wait_for has_value hwperf.job.cpu.cycles job_1
wait_for has_value hwperf.job.cpu.cycles job_2
sleep 2
stage exact | tee /tmp/exact
# QEMU can zero the running counters when one of them overflows during an exception return. Linux
# takes that for the end of a period, and adds up to 2^31 to the job's. That is rare, so an excess
# that comes twice is the agent's.
if has_excess /tmp/exact; then
    stage repeated
    report last_exact_stage repeated
else
    report last_exact_stage exact
fi

sleep 1
snapshot locked_before
export -f spin
hwperf lock -- bash -c 'spin job_1; sleep 0.5'
wait_for has_value hwperf.cpu.cycles cpu0
wait_for has_value hwperf.job.cpu.cycles job_1
snapshot locked_after
report reason "$(value hwperf.job.source.state)"
"""


@pytest.fixture(scope="module")
def guest():
    return vm.run(SCRIPT, cpus=2)


def growth(guest, stage):
    def snapshot(key):
        return {(name, of): int(n) for name, of, n in map(str.split, guest.all(f"{stage}_{key}"))}

    before, after = snapshot("before"), snapshot("after")
    return {(name.split(".")[-1], of): after[name, of] - before[name, of] for name, of in before}


def test_by_cpuset_a_job_gets_its_cpus_cycles_and_time(guest):
    grown = growth(guest, "by_cpuset")
    for name in "cycles", "enabled":
        assert grown[name, "job_1"] == grown[name, "cpu0"] > 0
        assert grown[name, "job_2"] == grown[name, "cpu1"] > 0


def test_exactly_only_the_job_that_ran_gets_cycles(guest):
    assert growth(guest, "exact")["cycles", "job_2"] == 0
    grown = growth(guest, guest["last_exact_stage"])
    assert grown["cycles", "job_2"] == 0
    assert grown["cycles", "cpu0"] / 4 < grown["cycles", "job_1"] <= grown["cycles", "cpu0"]
    assert grown["enabled", "job_2"] == pytest.approx(grown["enabled", "cpu0"], rel=0.2)


def test_the_lock_covers_a_jobs_own_counters(guest):
    assert growth(guest, "locked")["cycles", "job_1"] == 0
    assert guest["reason"] == "ok"
